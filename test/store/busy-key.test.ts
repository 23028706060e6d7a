import { setTimeout as sleep } from "node:timers/promises";
import { expect, it } from "vitest";
import { LanebusError, memory, type Outgoing } from "../../src/index.ts";
import { Keyed, keysNamed, Loose, range, until } from "../../src/testing/conformance/rig.ts";
import { postgresStore } from "../../src/transports/postgres/index.ts";
import { printMigrations } from "../../src/transports/postgres/storage/migrate.ts";
import { STORE_MIGRATIONS } from "../../src/transports/postgres/store/migrations.ts";
import { postgresPath } from "../support/postgres-server.ts";
import { describeWith } from "../support/requires.ts";
import { Desk, firstArrivals, numbers, usePostgres } from "./desk.ts";
import { type Append, eventIn, slowly, tap } from "./tap.ts";

const NOT_ATOMIC = { batching: { size: 64, parallel: 4, atomic: false } };

describeWith("postgres", postgresPath, "a busy key in the outbox", () => {
  const db = usePostgres("fsync = off\nautovacuum = off");

  it.concurrent.each([false, true])("lets every kind of row pass, each key in order (atomic: %s)", async (atomic) => {
    const broker = memory();
    await using desk = await Desk.on(db.server, broker);
    const heard = await desk.listen();
    await desk.stockRun("busy", 20_000);
    await desk.stockRun("busy too", 2000);
    await using writer = desk.bus({ transport: desk.outOfReach, hooks: { onError() {} } });
    await desk.commit(async (tx) => {
      await writer.publish(Keyed, { key: "quiet", n: 1 }, { tx });
      await writer.publish(Keyed, { key: "quiet", n: 2 }, { tx, delay: 1 });
      await writer.publish(Keyed, { key: "quiet", n: 4 }, { tx, delay: 3_600_000 });
      await writer.publish(Keyed, { key: "delayed", n: 1 }, { tx, delay: 1 });
      await sleep(5);
      await writer.publish(Keyed, { key: "quiet", n: 3 }, { tx });
      await writer.publish(Loose, { key: "none", n: 1 }, { tx });
    });
    const sent: string[] = [];
    const noting: Append = (batch, real) => {
      sent.push(...batch.map((event) => eventIn(event).data.key));
      return slowly(batch, real);
    };
    await desk.instance(() => {}, { transport: tap(broker, noting, atomic ? {} : NOT_ATOMIC) });
    const others = () => heard.filter(({ key }) => !key.startsWith("busy"));
    await until(() => others().length === 5 && heard.length > 300);
    expect(firstArrivals(others())).toEqual({ quiet: [1, 2, 3], delayed: [1], none: [1] });
    expect(sent.findLastIndex((key) => !key.startsWith("busy"))).toBeLessThan(2000);
    for (const key of ["busy", "busy too"]) {
      const steps = numbers(heard.filter((step) => step.key === key));
      expect(steps).toEqual(range(steps.length, 1));
    }
    expect(desk.errors).toEqual([]);
  });

  it.concurrent("does not skip when the broker has forgotten only the first of an unanswered run", async () => {
    await using desk = await Desk.on(db.server);
    await desk.stockRun("a", 40);
    const [stored, remembered, runs] = [[] as number[], new Set<string>(), [] as number[]];
    const store = (events: readonly Outgoing[]) => {
      for (const event of events) if (!remembered.has(event.token)) stored.push(eventIn(event).data.n);
      for (const { token } of events) remembered.add(token);
    };
    const appendRun = async (run: readonly Outgoing[]) => {
      runs.push(run.length);
      store(run);
      remembered.delete(run[0]?.token as string);
      throw new LanebusError("UNAVAILABLE", "The answer was lost.");
    };
    const append: Append = async (batch) => {
      store(batch);
      return batch.map(() => undefined);
    };
    await desk.instance(() => {}, { transport: tap(memory(), append, { ...NOT_ATOMIC, appendRun }) });
    await until(() => stored.length > 41);
    expect(stored.slice(0, 42)).toEqual([...range(40, 1), 2, 3]);
    expect(runs[0]).toBe(39);
  });

  it.concurrent("deletes a key's rows together if the broker drops no duplicates", async () => {
    await using desk = await Desk.on(db.server);
    await desk.stockRun("a", 2);
    const depths: number[] = [];
    const append: Append = async (batch, real) => {
      depths.push(await desk.count("lanebus.outbox"));
      return real.append(batch);
    };
    const batching = { ...NOT_ATOMIC.batching, dropsDuplicates: false };
    await desk.instance(() => {}, { transport: tap(memory(), append, { batching }) });
    await desk.untilRelayed();
    expect(depths).toEqual([2, 2]);
  });

  it.concurrent("lets more keys pass than one read holds, and finds a commit that comes late", async () => {
    const broker = memory();
    await using desk = await Desk.on(db.server, broker);
    const heard = await desk.listen();
    await desk.stockRun("busy", 20_000);
    await using writer = desk.bus({ transport: desk.outOfReach, hooks: { onError() {} } });
    const late = await desk.begin();
    await writer.publish(Keyed, { key: "late", n: 1 }, { tx: late.tx });
    await desk.stock(keysNamed(1200), 2);
    await desk.instance(() => {}, { transport: tap(broker, slowly, NOT_ATOMIC) });
    const others = () => heard.filter(({ key }) => key !== "busy");
    await until(() => others().length === 2400);
    await late.commit();
    await desk.commitStep(writer, "late", 2);
    await until(() => others().length === 2402);
    expect(firstArrivals(others())).toEqual(
      Object.fromEntries([...keysNamed(1200), "late"].map((key) => [key, [1, 2]])),
    );
    expect(await desk.count("lanebus.outbox")).toBeGreaterThan(15_000);
  });

  it.concurrent.each(["ahead of", "behind"])("goes on with no fault while a row %s it is stuck", async (where) => {
    const broker = memory();
    await using desk = await Desk.on(db.server, broker);
    const heard = await desk.listen();
    for (const key of where === "behind" ? ["busy", "stuck"] : ["stuck", "busy"]) await desk.stockRun(key, 5000);
    let refusals = 0;
    const append: Append = async (batch, real) => {
      const isStuck = batch.map((event) => eventIn(event).data.key === "stuck");
      if (isStuck.includes(true)) refusals++;
      await slowly(
        batch.filter((_, index) => !isStuck[index]),
        real,
      );
      return isStuck.map((stuck) => (stuck ? new LanebusError("ACCESS_DENIED", "No.") : undefined));
    };
    await desk.instance(() => {}, { transport: tap(broker, append, NOT_ATOMIC) });
    await until(() => refusals >= 2 && heard.length > 0);
    await desk.stock(["quiet"], 1);
    await until(() => refusals >= 5 && heard.some(({ key }) => key === "quiet"));
    expect(heard.length).toBeLessThan(4000);
    expect(desk.errors).toEqual([]);
  });

  it.concurrent.each([
    ["none", false],
    ["of an empty table", false],
    ["of a few rows in many pages", false],
    ["stale", false],
    ["fresh", false],
    ["fresh", true],
  ])("is passed without reading its rows (statistics: %s, delayed: %s)", async (statistics, delayed) => {
    await using stocker = await Desk.on(db.server);
    await postgresStore(stocker.pool).session(stocker.namespace, false).ready();
    if (statistics === "of an empty table") await stocker.rows("VACUUM ANALYZE lanebus.outbox");
    if (statistics === "of a few rows in many pages") {
      await stocker.stockRun("gone", 40_000);
      await stocker.rows("DELETE FROM lanebus.outbox WHERE id < 39998");
      await stocker.rows("VACUUM ANALYZE lanebus.outbox");
      await stocker.rows("DELETE FROM lanebus.outbox");
    }
    await stocker.stockRun("busy", 50_000);
    if (delayed) await stocker.rows("UPDATE lanebus.outbox SET delayed = true");
    if (statistics === "stale") await stocker.rows("ANALYZE lanebus.outbox");
    await stocker.stock(keysNamed(20), 2);
    if (delayed) await stocker.rows("UPDATE lanebus.outbox SET delayed = true WHERE NOT delayed");
    if (statistics === "fresh") await stocker.rows("ANALYZE lanebus.outbox");
    const [{ target }] = await stocker.rows("SELECT target FROM lanebus.outbox LIMIT 1");

    // In one transaction on the only connection, the server counts the rows that these reads look at.
    await using desk = new Desk(stocker.url, memory(), 1);
    const session = postgresStore(desk.pool).session(stocker.namespace, false);
    await session.ready();
    await desk.rows("BEGIN");
    const lease = { holder: "A", targets: [target] as const, duration: 1 };
    await session.outbox.claim(lease);
    // Outside a transaction, a call's planner settings would end with it.
    await desk.rows("RESET ALL");
    const front = await session.outbox.read(lease, 1000, []);
    const stuck = front.rows.slice(0, 1);
    expect(await session.outbox.read(lease, 1000, stuck)).toEqual({ rows: stuck, isFull: true });
    await desk.rows("RESET ALL");
    expect((await session.outbox.readBehind(lease, 1000, stuck, stuck, undefined)).rows).toHaveLength(40);
    const [{ seen }] = await desk.rows(
      "SELECT seq_tup_read + idx_tup_fetch AS seen FROM pg_stat_xact_user_tables WHERE relname = 'outbox'",
    );
    expect(Number(seen)).toBeGreaterThan(2000);
    expect(Number(seen)).toBeLessThan(5000);
  });

  it.concurrent("leaves no planner setting on the application's connection", async () => {
    await using desk = await Desk.on(db.server, memory(), 1);
    const { outbox } = postgresStore(desk.pool).session(desk.namespace, false);
    await outbox.read({ holder: "A", targets: [""], duration: 1 }, 10, []);
    expect(await desk.rows("SELECT name FROM pg_settings WHERE source = 'session' AND category LIKE 'Query%'")).toEqual(
      [],
    );
  });

  it.concurrent("is passed by a row that falls due, among many keys whose rows are not due", async () => {
    await using desk = await Desk.on(db.server);
    await desk.stockRun("busy", 2000);
    await desk.stock(["quiet"], 1);
    await desk.rows("UPDATE lanebus.outbox SET delayed = true");
    const [{ target }] = await desk.rows(`
      INSERT INTO lanebus.outbox (namespace, target, key, body, delayed, due_at)
      SELECT namespace, target, int4send(n), '', true, now() + interval '1 day'
      FROM (SELECT * FROM lanebus.outbox LIMIT 1) first, generate_series(1, 5000) n RETURNING target`);
    const { outbox } = postgresStore(desk.pool).session(desk.namespace, false);
    const lease = { holder: "A", targets: [target] as const, duration: 1 };
    const front = await outbox.read(lease, 10, []);
    expect((await outbox.readBehind(lease, 10, [], front.rows, undefined)).rows).toMatchObject([{ key: "quiet" }]);
  });

  it.concurrent("has its indexes added without holding writers up behind an open transaction", async () => {
    await using desk = await Desk.on(db.server);
    await desk.rows(printMigrations("lanebus", { ...STORE_MIGRATIONS, steps: STORE_MIGRATIONS.steps.slice(0, 2) }));
    const write = "INSERT INTO lanebus.outbox (namespace, target, body) VALUES ('other', '', '')";
    const open = await desk.begin();
    await open.tx.query(write);
    const migrating = postgresStore(desk.pool).session(desk.namespace, false).ready();
    await until(
      async () => (await desk.count("pg_locks WHERE relation = 'lanebus.outbox'::regclass AND NOT granted")) > 0,
    );
    await desk.rows(write);
    await open.commit();
    await migrating;
    expect(await desk.count("pg_indexes WHERE indexname LIKE 'outbox%lanes'")).toBe(2);
  });
});
