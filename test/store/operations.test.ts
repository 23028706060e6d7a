import { writeFileSync } from "node:fs";
import { join } from "node:path";
import type pg from "pg";
import { expect, it, onTestFinished } from "vitest";
import type { Bus } from "../../src/index.ts";
import { Keyed, keysNamed, Loose, range, until, untilSettled } from "../../src/testing/conformance/rig.ts";
import { postgres, postgresStore } from "../../src/transports/postgres/index.ts";
import { printMigrations } from "../../src/transports/postgres/storage/migrate.ts";
import { STORE_MIGRATIONS } from "../../src/transports/postgres/store/migrations.ts";
import { launchPgBouncer, pgBouncerPath } from "../support/pgbouncer.ts";
import { PostgresServer, postgresPath, runTool } from "../support/postgres-server.ts";
import { describeWith } from "../support/requires.ts";
import { Desk, numbers, usePostgres } from "./desk.ts";
import { expectTicketingPasses } from "./run-ticketing.ts";

describeWith("postgres and pgbouncer", postgresPath && pgBouncerPath, "the store in operation", () => {
  const db = usePostgres();

  it("finds commits that come out of id order, and carries on after a dump and restore", async () => {
    const url = await db.server.createDatabase();
    const namespace = "restored";
    {
      await using desk = new Desk(url, postgres(url));
      const heard: number[] = [];
      const listen = (bus: Bus) => bus.group("audit").on(Keyed, ({ n }) => heard.push(n));
      const bus = await desk.instance(listen, { namespace });
      const [first, third] = [await desk.begin(), await desk.begin()];
      await bus.publish(Keyed, { key: "a", n: 1 }, { tx: first.tx });
      await desk.commitStep(bus, "b", 2);
      await bus.publish(Keyed, { key: "c", n: 3 }, { tx: third.tx });
      await third.rollback();
      await until(() => heard.length === 1);
      await desk.untilRounds(bus, 2);
      await first.commit();
      await until(() => heard.length === 2);
      await bus.stop();
      expect(heard).toEqual([2, 1]);
      await desk.stock(["a"], 2, { namespace });
    }

    const fresh = await PostgresServer.launch("fsync = off");
    onTestFinished(() => fresh.dispose());
    const dump = join(fresh.folder, "dump.sql");
    writeFileSync(dump, (await runTool("pg_dump", [url])).stdout);
    await runTool("psql", ["--no-psqlrc", "-v", "ON_ERROR_STOP=1", "-f", dump, fresh.url]);

    await using desk = new Desk(fresh.url, postgres(fresh.url));
    const bus = desk.bus({ namespace });
    await desk.commitStep(bus, "a", 4);
    const heard = await desk.listen("audit", { namespace });
    await until(() => heard.length >= 3);
    await untilSettled(bus, "audit");
    expect(numbers(heard)).toEqual([1, 2, 4]);
  });

  it("is upgraded once by ten instances that start together, while its outbox is written to", async () => {
    await using desk = await Desk.on(db.server);
    await desk.rows(printMigrations("lanebus", { ...STORE_MIGRATIONS, steps: STORE_MIGRATIONS.steps.slice(0, 1) }));
    const heard = await desk.listen();
    const { tx, commit } = await desk.begin();
    // As an instance of the earlier version would, since any bus of this one upgrades the store.
    const write = (n: number) => {
      const event = { specversion: "1.0", id: `${n}`, source: "old", type: Keyed.type, partitionkey: "a", data: { n } };
      const text = `INSERT INTO lanebus.outbox (namespace, target, type, key, token, body) VALUES ($1, '', $2, 'a', $3, $4)`;
      return tx.query(text, [desk.namespace, event.type, event.id, Buffer.from(JSON.stringify(event))]);
    };
    await write(1);
    const starting = Promise.all(range(10).map(() => desk.instance(() => {})));
    // An index cannot be built until the transaction ends.
    const waiting = "SELECT FROM pg_locks WHERE relation = 'lanebus.outbox'::regclass AND NOT granted";
    await until(async () => (await tx.query(waiting)).rows.length > 0);
    await write(2);
    await commit();
    const buses = await starting;
    for (const [index, bus] of buses.entries()) await desk.commitStep(bus, "a", index + 3);
    await until(() => heard.length >= 12);
    expect([numbers(heard), desk.errors]).toEqual([range(12, 1), []]);
    expect(await desk.count("lanebus.migrations")).toBe(STORE_MIGRATIONS.steps.length);
  });

  it("is upgraded by a first publish with dedupe, whose transaction has written to the outbox", async () => {
    await using desk = await Desk.on(db.server);
    await desk.rows(printMigrations("lanebus", { ...STORE_MIGRATIONS, steps: STORE_MIGRATIONS.steps.slice(0, 2) }));
    const heard = await desk.listen();
    await desk.commit(async (tx) => {
      await tx.query("LOCK lanebus.outbox IN ROW EXCLUSIVE MODE");
      await desk.bus().publish(Keyed, { key: "a", n: 1 }, { tx, dedupe: "x" });
    });
    await until(() => heard.length === 1);
  });

  it("works through PgBouncer in transaction mode, with two connections to the server", async () => {
    const bouncer = await launchPgBouncer(db.server, 2);
    onTestFinished(() => bouncer.dispose());
    const url = bouncer.through(await db.server.createDatabase());
    await using desk = new Desk(url, postgres(url), 3);
    await desk.rows("CREATE TABLE notes (id serial, key text, n integer)");
    let follows = 0;
    const define = (bus: Bus) => {
      bus.group("after").on(Loose, () => follows++);
      bus.group("g", { inbox: true, retry: { delay: 1 } }).on(Keyed, async (step, ctx) => {
        await ctx.tx.query("INSERT INTO notes (key, n) VALUES ($1, $2)", [step.key, step.n]);
        await ctx.publish(Loose, step);
        if (step.n % 7 === 0 && ctx.attempt === 1) throw new Error("not yet");
      });
    };
    const buses = await Promise.all(range(2).map(() => desk.instance(define)));
    const keys = keysNamed(5);
    await Promise.all(
      keys.map(async (key) => {
        for (const n of range(20, 1)) await desk.commitStep(buses[n % 2] as Bus, key, n);
      }),
    );
    await until(() => follows >= 100);
    const saved = await desk.rows("SELECT key, array_agg(n ORDER BY id) AS steps FROM notes GROUP BY key ORDER BY key");
    expect(saved).toEqual(keys.map((key) => ({ key, steps: range(20, 1) })));
    expect(desk.errors.filter(({ message }) => !message.includes("not yet"))).toEqual([]);
    const timeouts = await Promise.all(range(3).map(() => desk.rows("SHOW idle_in_transaction_session_timeout")));
    expect(timeouts.flat().flatMap(Object.values)).toEqual(["0", "0", "0"]);
  });

  it("runs sagas, timers, schedules and dedupe through PgBouncer", async () => {
    const bouncer = await launchPgBouncer(db.server, 2);
    onTestFinished(() => bouncer.dispose());
    const url = bouncer.through(await db.server.createDatabase());
    await using desk = new Desk(url, postgres(url), 3);
    const ticks: string[] = [];
    const define = (bus: Bus) => {
      bus.schedule("tick", { cron: "* * * * * *" }, Loose, () => ({ key: "", n: 0 }));
      bus.group("clock").on(Loose, (_, { id }) => ticks.push(id));
      bus
        .saga<(number | string)[]>("s")
        .on(Keyed, async ({ n }, ctx) => {
          ctx.state = [...(ctx.state ?? []), n];
          if (n % 2 === 0) await ctx.tx.query("SELECT $1::integer", [n]);
          if (n === 5) ctx.setTimer("end", 0);
        })
        .onTimer("end", (ctx) => ctx.state?.push("end"));
    };
    const buses = await Promise.all(range(2).map(() => desk.instance(define)));
    const keys = keysNamed(5);
    for (const n of range(5, 1))
      await Promise.all(buses.flatMap((bus) => keys.map((key) => bus.publish(Keyed, { key, n }, { dedupe: key + n }))));
    const states = () => Promise.all(keys.map(async (key) => (await buses[0]?.inspect("s", key))?.state as unknown[]));
    await until(async () => ticks.length >= 2 && (await states()).every((state) => state?.includes("end")));
    expect(await states()).toEqual(keys.map(() => [...range(5, 1), "end"]));
    expect([new Set(ticks).size, desk.errors]).toEqual([ticks.length, []]);
    const timeouts = await Promise.all(range(3).map(() => desk.rows("SHOW lock_timeout")));
    expect(timeouts.flat().flatMap(Object.values)).toEqual(["0", "0", "0"]);
  });

  it.each([
    ["postgresStore()", (pool: pg.Pool) => postgresStore(pool)],
    ["postgres()", (pool: pg.Pool) => postgres({ pool })],
  ])("survives the loss of a connection lent by a pool that %s was given", async (_, give) => {
    await using desk = await Desk.on(db.server);
    for (const _ of range(20)) give(desk.pool);
    for (const _ of range(20)) await desk.rows("SELECT");
    const { tx } = await desk.begin();
    expect(tx.listenerCount("error")).toBe(1);
    const ended = new Promise((resolve) => tx.once("end", resolve));
    await desk.rows(`SELECT pg_terminate_backend(${(await tx.query("SELECT pg_backend_pid() AS pid")).rows[0].pid})`);
    await ended;
    await expect(tx.query("COMMIT")).rejects.toThrow("not queryable");
  });

  it("runs the ticketing example on memory", () => expectTicketingPasses(db.server, "memory://"));
});
