import { inspect } from "node:util";
import { afterEach, describe, expect, it, vi } from "vitest";
import { checkVersion } from "../../src/transports/nats/compat.ts";
import { nats } from "../../src/transports/nats/index.ts";

afterEach(() => vi.unstubAllEnvs());

describe("nats() refuses at once, and shows no secret", () => {
  const url = "nats://127.0.0.1:1";
  const connection = { subscribe() {} };

  it.each<[string, unknown, RegExp]>([
    ["another scheme", "amqp://me:hunter2@127.0.0.1", /"amqp:\/\/" is not valid/],
    ["a bad port", "nats://me:hunter2@127.0.0.1:port", /not valid/],
    ["a slash in the password", "nats://me:12/hunter2@127.0.0.1", /percent-encode/],
    ["a comma in the password", "nats://me:12,hunter2@127.0.0.1", /percent-encode/],
    ["a stray percent sign", "nats://me:hunter2%@127.0.0.1", /percent-encode/],
    ["an empty URL", "", /"url"/],
    ["a URL object", new URL("nats://me:hunter2@127.0.0.1"), /string/],
    ["the client's name for an option", { servers: "nats://me:hunter2@127.0.0.1" }, /no option "servers"/],
    ["a password that is no string", { url, user: "me", password: ["hunter2"] }, /"password"/],
    ["a password with no user", { url, password: "hunter2" }, /needs a user/],
    ["a token beside a user", { url, user: "me", token: "hunter2" }, /not both/],
    ["a key in place of the TLS options", { url, tls: "hunter2" }, /"tls"/],
    ["a seed in place of an authenticator", { url, authenticator: "hunter2" }, /"authenticator"/],
    ["a path in place of the credentials", { url, credentials: "/etc/hunter2.creds" }, /contents of a \.creds file/],
    ["too many replicas", { url, replicas: 6 }, /from 1 to 5/],
    ["a connection that is still a promise", { connection: Promise.resolve(connection) }, /NATS connection/],
    ["a connection beside a URL", { connection, url }, /not both/],
  ])("%s", (_, argument, message) => {
    vi.stubEnv("NATS_URL", url);
    let thrown: unknown;
    try {
      nats(argument as string);
    } catch (error) {
      thrown = error;
    }
    expect(thrown).toMatchObject({ code: "INVALID_OPTION", message: expect.stringMatching(message) });
    expect(inspect(thrown, { depth: Infinity, showHidden: true })).not.toContain("hunter2");
  });

  it("no address at all", () => {
    vi.stubEnv("NATS_URL", undefined);
    expect(() => nats()).toThrow(/set NATS_URL/);
  });
});

it("refuses the servers that cannot be used, and no others", () => {
  const check = (version: string) => () => checkVersion({ nc: { info: { version } } } as never);
  for (const version of ["2.8.4", "2.10.17"]) expect(check(version)).toThrow(version);
  for (const version of ["2.9.0", "2.10.16", "2.10.18", "2.11.17"]) expect(check(version)).not.toThrow();
});
