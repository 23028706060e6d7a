import pg from "pg";
import { describe, expect, it, onTestFinished, vi } from "vitest";
import { postgres } from "../../src/transports/postgres/index.ts";

describe("the options of postgres()", () => {
  const url = "postgres://user:s3cret@db.invalid/app";
  it.each([
    ["mysql://user:s3cret@db.invalid/app", /URL is not valid/],
    ["postgres://user:12/s3cret@db.invalid/app", /percent-encode/],
    ["postgres://user:12#s3cret@db.invalid/app", /percent-encode/],
    ["postgres://user:12?s3cret@db.invalid/app", /percent-encode/],
    [{ url, schema: 'x"; DROP TABLE y' }, /lower-case letters/],
    [`${url}?lanebus_schema=x"`, /"lanebus_schema" in the PostgreSQL URL/],
    [{ url: `${url}?lanebus_schema=one`, schema: "two" }, /Remove one/],
    [{ url, password: () => "s3cret" }, /must be a string/],
    [{ url, ssl: true }, /no option "ssl"/],
    [{ url: `${url}?sslmode=disable`, tls: true }, /"tls" or "sslmode"/],
    [{ url, pool: new pg.Pool() }, /a pool or "url"/],
    [{ pool: new pg.Client(url) }, /must be a pg.Pool/],
    [new pg.Pool({ connectionString: url }), /postgres\(\{ pool \}\)/],
    ["", /"url"/],
  ])("are refused at once, with no password shown (%#)", (options, message) => {
    const build = () => postgres(options as never);
    expect(build).toThrow(expect.objectContaining({ code: "INVALID_OPTION", message: expect.stringMatching(message) }));
    expect(build).not.toThrow(/s3cret/);
  });

  it("take a socket's URL, and need an address from somewhere", () => {
    expect(postgres("postgres://user@/app?host=/nowhere").name).toBe("PostgreSQL");
    vi.stubEnv("DATABASE_URL", undefined);
    onTestFinished(() => void vi.unstubAllEnvs());
    expect(() => postgres()).toThrow(/set DATABASE_URL/);
  });
});
