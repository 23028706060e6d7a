import { join } from "node:path";
import pg from "pg";
import { afterAll, beforeAll, expect, it, onTestFinished } from "vitest";
import { type Bus, defineEvent, PermanentError } from "../../src/index.ts";
import { History } from "../../src/testing/conformance/history.ts";
import {
  Keyed,
  keysNamed,
  Loose,
  latch,
  publishSteps,
  Rig,
  range,
  type Step,
  statsOf,
  until,
  untilSettled,
} from "../../src/testing/conformance/rig.ts";
import { postgres } from "../../src/transports/postgres/index.ts";
import { expectDemoPasses } from "../demo/run-demo.ts";
import { PostgresServer, postgresPath, runTool, sql } from "../support/postgres-server.ts";
import { TcpProxy } from "../support/proxy.ts";
import { describeWith } from "../support/requires.ts";
import { clientOn, expectWorks, rigOn } from "./helpers.ts";

const Text = defineEvent<string>("text");

const recordInto = (history: History) => (bus: Bus) => bus.group("g").on("step.*", (step) => history.run(step as Step));

describeWith("postgres", postgresPath, "events in PostgreSQL", () => {
  let server: PostgresServer;
  beforeAll(async () => {
    server = await PostgresServer.launch("autovacuum_naptime = 1s");
  });
  afterAll(() => server.dispose());

  it("flow while a transaction that has written, and read the events, stays open", async () => {
    await rigOn(postgres(server.url)).bus().setup();
    const idler = await clientOn(server.url);
    await idler.query(
      "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pg_current_xact_id(), count(*) FROM lanebus.events",
    );
    await expectWorks(postgres(server.url));
  });

  it("wake no bus that only publishes, until it consumes too", async () => {
    let notifications = 0;
    const pool = new pg.Pool({ connectionString: server.url });
    pool.on("connect", (client) => client.on("notification", () => notifications++));
    onTestFinished(() => pool.end());
    const rig = rigOn(postgres(server.url));
    const history = new History();
    await rig.instance(recordInto(history));
    const leaders = () =>
      sql(server.url, "SELECT FROM lanebus.ledger WHERE namespace = $1 AND key = 'keeper'", [rig.namespace]);
    await until(async () => (await leaders()).length > 0);
    const bus = rig.bus({ transport: postgres({ pool }) });
    bus.group("other").on(Keyed, () => {});
    for (const n of range(20, 1)) await bus.publish(Keyed, { key: "k", n });
    await until(() => history.count === 20);
    expect(notifications).toBe(0);
    await bus.start();
    await bus.publish(Keyed, { key: "k", n: 21 });
    await until(() => notifications > 0);
  });

  it("are not skipped when an earlier append is slow to commit", async () => {
    const rig = rigOn(postgres(server.url));
    const history = new History();
    const bus = await rig.instance(recordInto(history), { partitions: 1 });
    const slow = await clientOn(server.url);
    const body = JSON.stringify({
      specversion: "1.0",
      id: "1",
      source: "sql",
      type: Keyed.type,
      partitionkey: "k",
      data: { key: "k", n: 1 },
    });
    await slow.query("BEGIN");
    const append = "SELECT lanebus.append($1, '{1}', ARRAY[$2], ARRAY[length($3::bytea)], $3)";
    await slow.query(append, [rig.namespace, Keyed.type, Buffer.from(body)]);
    const later = bus.publish(Keyed, { key: "k", n: 2 });
    const waiting = () => sql(server.url, "SELECT FROM pg_locks WHERE locktype = 'advisory' AND NOT granted");
    await until(async () => history.count > 0 || (await waiting()).length > 0);
    await slow.query("COMMIT");
    await later;
    await until(() => history.steps.get("k")?.includes(2));
    history.assertExact(["k"], 2);
  });

  it.concurrent.for(["answer", "request"])("are stored once when the %s of their append is lost", async (lost) => {
    const url = await server.createDatabase();
    await using proxy = await TcpProxy.to({ url, port: server.port });
    await using rig = new Rig(postgres(proxy.url));
    const bus = rig.bus();
    bus.group("g").on(Text, () => {});
    await bus.setup();
    await bus.publish(Text, "connected");
    const blocker = new pg.Client(url);
    await blocker.connect();
    await blocker.query("BEGIN");
    await blocker.query("SELECT lanebus.begin_append($1, '{0}')", [rig.namespace]);
    const published = Promise.all([
      bus.publish(Text, "keyed", { key: "k" }),
      bus.publish(Text, "delayed", { delay: 3_600_000 }),
      bus.publish(Text, "soon due", { delay: 1 }),
      bus.send("g", Text, "sent"),
    ]);
    const appends = "FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'";
    await until(async () => (await sql(url, `SELECT ${appends}`)).length > 0);
    proxy.swallow();
    if (lost === "request") await sql(url, `SELECT pg_terminate_backend(pid, 10000) ${appends}`);
    await blocker.end();
    await until(async () => (await sql(url, `SELECT ${appends}`)).length === 0);
    proxy.cut();
    await published;
    const rows = await sql(url, "SELECT body FROM lanebus.events UNION ALL SELECT body FROM lanebus.delayed");
    const stored = rows.map(({ body }) => JSON.parse(body).data);
    expect(stored.sort()).toEqual(["connected", "delayed", "keyed", "sent", "soon due"]);
  });

  it("are refused when their append arrives after the client has given up", async () => {
    await rigOn(postgres(server.url)).bus().setup();
    const late = sql(server.url, "SELECT lanebus.append('n', '{0}', '{t}', '{1}', 'x', _deadline => $1)", [
      Date.now() - 1000,
    ]);
    await expect(late).rejects.toThrow(/too late/);
  });

  it("reach running consumers after a failover has lost the last of them", async () => {
    const rig = rigOn(postgres(server.url));
    const history = new History();
    const bus = await rig.instance(recordInto(history));
    const publish = (n: number) =>
      Promise.all([bus.publish(Keyed, { key: "k", n }), bus.publish(Loose, { key: "loose", n })]);
    await publish(1);
    await until(() => history.count === 2);
    await sql(server.url, "DELETE FROM lanebus.events WHERE namespace = $1", [rig.namespace]);
    await publish(2);
    await until(() => history.count === 4);
    history.assertExact(["k", "loose"], 2);
  });

  it("follow those that retention has deleted, though the clock has gone back", async () => {
    const rig = rigOn(postgres(server.url));
    const history = new History();
    const early = rig.bus({ partitions: 1 });
    await early.setup();
    const nextYear = (Date.now() + 365 * 86_400_000) * 1000;
    await sql(server.url, "INSERT INTO lanebus.trims VALUES ($1, 0, $2), ($1, 1, $2)", [rig.namespace, nextYear]);
    const bus = await rig.instance(recordInto(history));
    await Promise.all([publishSteps(bus, ["k"], 3), publishSteps(bus, ["loose"], 1, Loose)]);
    await until(() => history.count === 4);
    history.assertExact(["k"], 3);
  });

  it("that were claimed together go back one by one, and the acked ones never", async () => {
    const rig = rigOn(postgres(server.url));
    const handled: number[] = [];
    const gate = latch();
    const first = rig.bus();
    first.group("g", { concurrency: 100 }).on(Loose, async ({ n }, { signal }) => {
      if (n % 3 > 0) await gate.opened;
      if (!signal.aborted) handled.push(n);
    });
    await first.setup();
    await publishSteps(first, [""], 60, Loose);
    await first.start();
    await until(async () => (await statsOf(first, "g")).backlog === 40);
    await first.stop({ timeout: 0 });
    gate.open();
    const define = (bus: Bus) => bus.group("g", { concurrency: 1 }).on(Loose, ({ n }) => handled.push(n));
    const [heir] = await Promise.all(range(3).map(() => rig.instance(define)));
    await untilSettled(heir as Bus, "g");
    expect(handled.sort((a, b) => a - b)).toEqual(range(60, 1));
  });

  it("carry on from a dump restored into a new server: backlog, delays and dead letters", async () => {
    const url = await server.createDatabase();
    const rig = rigOn(postgres(url));
    const history = new History();
    const keys = keysNamed(20);
    const before = await rig.instance((bus) =>
      bus.group("g").on("step.*", (step) => {
        if ((step as Step).key === "dead") throw new PermanentError("planned");
        return history.run(step as Step);
      }),
    );
    const round = (bus: Bus, n: number) =>
      Promise.all([
        ...keys.map((key) => bus.publish(Keyed, { key, n })),
        bus.publish(Loose, { key: `loose${n}`, n: 1 }),
      ]);
    await Promise.all([round(before, 1), before.publish(Keyed, { key: "dead", n: 1 })]);
    await untilSettled(before, "g");
    await before.stop();
    const publisher = rig.bus();
    await Promise.all([round(publisher, 2), publisher.publish(Keyed, { key: "delayed", n: 1 }, { delay: 1000 })]);
    await publisher.stop();

    const dump = join(server.folder, "dump");
    const fresh = await PostgresServer.launch();
    await runTool("pg_dump", ["--format=custom", "--file", dump, url]);
    await runTool("pg_restore", ["--exit-on-error", "--dbname", fresh.url, dump]);
    const after = await rig.instance(recordInto(history), { transport: postgres(fresh.url) });
    onTestFinished(() => after.stop().then(() => fresh.dispose()));
    await round(after, 3);
    expect(await after.deadLetters("g").replay("all")).toBe(1);
    await until(() => history.count >= 65);
    await untilSettled(after, "g");
    history.assertExact(keys, 3);
    history.assertExact(["loose1", "loose2", "loose3", "delayed", "dead"], 1);
  });

  it("arrive whole up to the limit, and past it are refused without harm to others", async () => {
    const rig = rigOn(postgres(server.url));
    const limit = 16 * 1024 * 1024;
    await expect(rig.bus({ maxEventSize: limit + 1 }).start()).rejects.toMatchObject({ code: "UNSUPPORTED" });
    const seen: string[] = [];
    const bus = await rig.instance((bus) => bus.group("g").on(Text, (text) => seen.push(text)), {
      maxEventSize: limit,
    });
    const largest = "é".repeat(limit / 2 - 200);
    const texts = ["before", largest, "é".repeat(limit / 2), "x".repeat(2 * limit), "after"];
    const results = await Promise.allSettled(texts.map((text) => bus.publish(Text, text, { key: "k" })));
    const refusals = results.map((result) => result.status === "rejected" && result.reason.code);
    expect(refusals).toEqual([false, false, "EVENT_TOO_LARGE", "EVENT_TOO_LARGE", false]);
    await until(() => seen.includes("after"));
    expect(seen.map((text) => (text === largest ? "largest" : text.slice(0, 10)))).toEqual([
      "before",
      "largest",
      "after",
    ]);
  });

  it("give their space back after retention", async () => {
    const url = await server.createDatabase();
    const rig = rigOn(postgres(url));
    const gate = latch();
    const bus = await rig.instance((bus) => bus.group("g").on(Text, () => gate.opened), { retention: 0 });
    await Promise.all(range(25_000).map((n) => bus.publish(Text, "x".repeat(500), n % 2 ? { key: n } : {})));
    const size = async () => Number((await sql(url, "SELECT pg_table_size('lanebus.events') AS size"))[0].size);
    expect(await size()).toBeGreaterThan(15e6);
    gate.open();
    await until(async () => (await size()) < 1e6);
  });

  it("are reported lost when the schema is dropped", async () => {
    const rig = rigOn(postgres({ url: server.url, schema: "dropped" }));
    const bus = await rig.instance(recordInto(new History()));
    // The drop can lose a deadlock with a running query.
    await until(() => sql(server.url, "DROP SCHEMA dropped CASCADE").catch(() => false));
    await until(
      () => !bus.health().ok && rig.errors.some((error) => "code" in error && error.code === "RESOURCE_LOST"),
    );
  });

  it("cannot come from other software's queues", async () => {
    const started = rigOn(postgres(server.url)).instance((bus) => bus.group("g", { external: "q" }).on("*", () => {}));
    await expect(started).rejects.toMatchObject({ code: "UNSUPPORTED" });
  });

  it("carry the demo", async () => {
    await expectDemoPasses(server.url);
  });
});
