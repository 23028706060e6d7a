import { afterAll, beforeAll, expect, it } from "vitest";
import { Keyed, type Step, until } from "../../src/testing/conformance/rig.ts";
import { postgres } from "../../src/transports/postgres/index.ts";
import { PostgresServer, postgresPath, sql } from "../support/postgres-server.ts";
import { describeWith } from "../support/requires.ts";
import { clientOn, rigOn } from "./helpers.ts";
import { SupavisorErrors } from "./supavisor.ts";

describeWith("postgres", postgresPath, "the limits of hosted PostgreSQL", () => {
  let server: PostgresServer;
  beforeAll(async () => {
    server = await PostgresServer.launch();
  });
  afterAll(() => server.dispose());

  async function listenOn(url: string) {
    const rig = rigOn(postgres(url));
    const handled: number[] = [];
    const bus = await rig.instance((bus) => bus.group("g").on(Keyed, ({ n }: Step) => void handled.push(n)));
    return { bus, handled, namespace: rig.namespace };
  }

  it("a publish that transaction_timeout ends is sent again", async ({ skip }) => {
    const known = await server.admin("SELECT FROM pg_settings WHERE name = 'transaction_timeout'");
    skip(known.length === 0, "PostgreSQL has transaction_timeout from 17 on");
    const url = await server.createDatabase("hasty");
    const blocker = await clientOn(url);
    await rigOn(postgres(url)).instance(() => {});
    await server.admin("ALTER DATABASE hasty SET transaction_timeout = 500");
    const { bus, handled, namespace } = await listenOn(url);
    await blocker.query("BEGIN");
    await blocker.query("SELECT lanebus.begin_append($1, '{0}')", [namespace]);
    const published = bus.publish(Keyed, { key: "k", n: 1 });
    const blocked = new Set<number>();
    const triedAgain = until(async () => {
      const rows = await server.admin("SELECT pid FROM pg_locks WHERE NOT granted AND locktype = 'advisory'");
      for (const { pid } of rows) blocked.add(pid);
      return blocked.size > 1;
    });
    await Promise.race([published, triedAgain]);
    await blocker.query("COMMIT");
    await published;
    await bus.publish(Keyed, { key: "k", n: 2 });
    await until(() => handled.includes(2));
    expect(handled).toEqual([1, 2]);
  });

  it.each([
    ["(ECHECKOUTTIMEOUT) unable to check out connection from the pool after 60000ms in Transaction mode", false],
    ["(EDBHANDLEREXITED) DbHandler exited. Check logs for more information", true],
  ])("a publish that Supavisor answers with %s is stored once", async (message, stored) => {
    await using pooler = await SupavisorErrors.before(server);
    const { bus, handled } = await listenOn(pooler.url);
    pooler.failures.push({ message, stored });
    for (const n of [1, 2]) await bus.publish(Keyed, { key: "k", n });
    await until(() => handled.includes(2));
    expect([handled, pooler.failures]).toEqual([[1, 2], []]);
    await bus.stop();
  });

  it.each([
    ["(EMAXCONN) max client connections reached, limit: 200", "UNAVAILABLE"],
    ["(ENOTFOUND) tenant/user app.nowhere not found", "ACCESS_DENIED"],
    ["(ESSLREQUIRED) SSL connection is required for user: app", "ACCESS_DENIED"],
    ["(EADDRNOTALLOWED) address not in tenant allow_list: {127, 0, 0, 1}", "ACCESS_DENIED"],
  ])("start fails with Supavisor's %s as %s", async (refusal, code) => {
    await using pooler = await SupavisorErrors.before(server);
    pooler.refusal = refusal;
    const starting = rigOn(postgres(pooler.url)).bus().start();
    await expect(starting).rejects.toMatchObject({ code, message: expect.stringContaining(refusal) });
  });

  it("the server's own internal error is still a refusal", async () => {
    const url = await server.createDatabase();
    const { bus } = await listenOn(url);
    await sql(
      url,
      `CREATE FUNCTION broken() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE internal_error; END $$;
      CREATE TRIGGER broken BEFORE INSERT ON lanebus.events EXECUTE FUNCTION broken()`,
    );
    await expect(bus.publish(Keyed, { key: "k", n: 1 })).rejects.toMatchObject({ code: "BROKER_REFUSED" });
  });
});
