import { readFileSync } from "node:fs";
import { inspect } from "node:util";
import { afterAll, beforeAll, expect, it, onTestFinished, vi } from "vitest";
import { Keyed, Loose, range, until, untilBalanced, untilCount } from "../../src/testing/conformance/rig.ts";
import { migrationSql, postgres } from "../../src/transports/postgres/index.ts";
import { fromUrl } from "../../src/url.ts";
import { makeCertificates, opensslPath } from "../support/certificates.ts";
import { APP, PostgresServer, postgresPath, sql } from "../support/postgres-server.ts";
import { freePort } from "../support/programs.ts";
import { describeWith } from "../support/requires.ts";
import { expectWorks, poolOn, rigOn } from "./helpers.ts";

const startFailure = (transport: Parameters<typeof rigOn>[0]) =>
  rigOn(transport)
    .bus()
    .start()
    .then(
      () => expect.unreachable(),
      (error) => error,
    );

describeWith("postgres and openssl", postgresPath && opensslPath, "connecting to PostgreSQL", () => {
  let server: PostgresServer;
  let ca: string;
  beforeAll(async () => {
    const { read, remove } = makeCertificates();
    ca = read("ca.pem");
    server = await PostgresServer.launch("ssl = on", {
      "server.key": read("server.key"),
      "server.crt": read("server.pem"),
    });
    remove();
  });
  afterAll(() => server.dispose());

  it("reads DATABASE_URL, and fromUrl knows both schemes", async () => {
    vi.stubEnv("DATABASE_URL", server.url);
    onTestFinished(() => void vi.unstubAllEnvs());
    await expectWorks(postgres());
    await expectWorks(fromUrl(server.url.replace("postgres:", "postgresql:")));
  });

  it("takes a user and a password with symbols as options", async () => {
    const password = "p@ss /?#&=%41+é";
    await server.admin(`CREATE ROLE symbols LOGIN PASSWORD '${password}' IN ROLE ${APP.user}`);
    await expectWorks(postgres({ url: server.url, user: "symbols", password, schema: "symbols" }));
    const owners = await sql(server.url, "SELECT DISTINCT tableowner FROM pg_tables WHERE schemaname = 'symbols'");
    expect(owners).toEqual([{ tableowner: "symbols" }]);
  });

  it("fails start with the cause, and no password", async () => {
    const port = await freePort();
    const cases = [
      [server.urlOf("app", { user: "app", password: "wrong-s3cret" }), "ACCESS_DENIED", /password authentication/],
      [server.urlOf("app", { user: "app", password: "" }), "ACCESS_DENIED", /password/],
      [server.urlOf("absent"), "BROKER_REFUSED", /"absent" does not exist.*Create the database/],
      [server.url.replace(`:${server.port}`, `:${port}`), "UNAVAILABLE", new RegExp(`ECONNREFUSED 127.0.0.1:${port}`)],
    ] as const;
    for (const [url, code, message] of cases) {
      const error = await startFailure(postgres(url));
      expect(error).toMatchObject({ code, message: expect.stringMatching(message) });
      expect(inspect(error, { depth: 10, showHidden: true })).not.toContain("s3cret");
    }
  });

  it("uses TLS on every connection, and refuses a certificate that it does not trust", async () => {
    const url = await server.createDatabase("secure");
    const bus = await rigOn(postgres({ url, tls: { ca } })).instance((bus) => bus.group("g").on(Keyed, () => {}));
    await bus.publish(Keyed, { key: "k", n: 1 });
    const rows = await server.admin(
      "SELECT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE datname = 'secure'",
    );
    expect(rows.length).toBeGreaterThan(1);
    expect(rows.filter(({ ssl }) => !ssl)).toEqual([]);
    for (const options of [{ url, tls: true as const }, `${url}?sslmode=verify-full`]) {
      const error = await startFailure(postgres(options));
      expect(error).toMatchObject({ code: "ACCESS_DENIED", message: expect.stringMatching(/certificate/) });
    }
  });

  it("waits out a changed password, says why, and shows no secret", async () => {
    await server.admin(`CREATE ROLE rotated LOGIN PASSWORD 'old-s3cret' IN ROLE ${APP.user}`);
    const rig = rigOn(postgres({ url: server.url, user: "rotated", password: "old-s3cret", schema: "rotated" }));
    const bus = await rig.instance(() => {});
    await server.admin("ALTER ROLE rotated PASSWORD 'new-s3cret'");
    await server.admin("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'rotated'");
    await until(() => bus.health().problems.join().includes("password authentication failed"));
    const published = bus.publish(Keyed, { key: "k", n: 1 });
    await server.admin("ALTER ROLE rotated PASSWORD 'old-s3cret'");
    await published;
    expect(inspect(rig.errors, { depth: 10, showHidden: true })).not.toContain("s3cret");
  });

  it("runs as a user with only the documented rights, once the printed SQL is applied", async () => {
    await server.admin("CREATE ROLE worker LOGIN PASSWORD 'worker'");
    const transport = postgres({ url: server.url, user: "worker", password: "worker", schema: "locked" });
    expect(await startFailure(transport)).toMatchObject({ code: "ACCESS_DENIED" });
    await sql(server.url, migrationSql({ schema: "locked" }));
    await sql(server.url, "REVOKE EXECUTE ON ALL FUNCTIONS IN SCHEMA locked FROM PUBLIC");
    const page = readFileSync(new URL("../../docs/postgres.md", import.meta.url), "utf8");
    for (const [grant] of page.matchAll(/^GRANT .*/gm)) {
      await sql(server.url, grant.replace("lanebus TO app", "locked TO worker"));
    }
    await expectWorks(transport);
  });

  it("works under unusual database settings", async () => {
    const url = await server.createDatabase("unusual");
    const settings = [
      "default_transaction_isolation = serializable",
      "bytea_output = escape",
      "DateStyle = German",
      "TimeZone = 'Asia/Kathmandu'",
      "search_path = ''",
      "extra_float_digits = 0",
    ];
    for (const setting of settings) await server.admin(`ALTER DATABASE unusual SET ${setting}`);
    await expectWorks(postgres(url));
  });

  it("works on the user's pool of one, whatever its type parsers, and leaves it open", async () => {
    const pool = poolOn({ connectionString: server.url, max: 1, types: { getTypeParser: () => () => "mangled" } });
    await expectWorks(postgres({ pool }));
    expect((await pool.query("SELECT 1 AS one")).rows).toEqual([{ one: "mangled" }]);
  });

  it("keeps its leases while handlers hold all of the user's pool", async () => {
    const pool = poolOn({ host: "127.0.0.1", port: server.port, database: "app", ...APP, max: 2 });
    const rig = rigOn(postgres({ pool }));
    let handled = 0;
    const bus = await rig.instance((bus) =>
      bus.group("g").on("step.*", async () => {
        await pool.query("SELECT pg_sleep(7)");
        handled++;
      }),
    );
    await untilBalanced([bus]);
    await Promise.all([bus.publish(Keyed, { key: "k", n: 1 }), bus.publish(Loose, { key: "k", n: 1 })]);
    await until(() => handled === 2);
    expect(rig.errors).toEqual([]);
  });

  it("fails health() when the user's pool is ended", async () => {
    const pool = poolOn({ connectionString: server.url });
    const bus = await rigOn(postgres({ pool })).instance((bus) => bus.group("g").on(Keyed, () => {}));
    await pool.end();
    expect(bus.health()).toMatchObject({ ok: false });
    expect(bus.health().problems.join()).toContain("was ended");
  });

  it.each([
    [true, 6],
    [false, 8],
  ])("sends a few queries a second when idle, with listen: %s", async (listen, most) => {
    const pool = poolOn({ connectionString: server.url });
    let queries = 0;
    pool.on("connect", (client) => {
      const query = client.query.bind(client) as (...args: unknown[]) => never;
      client.query = (...args: unknown[]) => {
        queries++;
        return query(...args);
      };
    });
    const bus = await rigOn(postgres({ pool, listen })).instance((bus) =>
      range(5).map((n) => bus.group(`g${n}`).on("*", () => {})),
    );
    await until(() => bus.health().groups.every(({ partitions }) => partitions.length === 16));
    // The polls slow down after the start, so take the rate over each 20 queries until it is low.
    let perSecond = Infinity;
    await until(
      async () => {
        const [before, start] = [queries, performance.now()];
        await untilCount(before + 20, () => queries);
        perSecond = ((queries - before) / (performance.now() - start)) * 1000;
        return perSecond < most;
      },
      () => perSecond,
    );
  });
});
