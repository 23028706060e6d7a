import { expect, it } from "vitest";
import { type Bus, defineEvent } from "../../src/index.ts";
import { Keyed, keysNamed, publishSteps, range, until } from "../../src/testing/conformance/rig.ts";
import { postgresStore } from "../../src/transports/postgres/index.ts";
import type { PostgresServer } from "../support/postgres-server.ts";
import { Desk } from "./desk.ts";

const Bulk = defineEvent<string>("bulk");

/** What only a real database shows. */
export function sagasOnPostgres(deskOf: () => Desk) {
  it.concurrent.each([false, true])("commits a saga's own rows with its step, with inbox: %s", async (inbox) => {
    const desk = deskOf();
    const name = `own_${inbox}`;
    await desk.rows(`CREATE TABLE ${name} (attempt integer)`);
    const define = (bus: Bus) =>
      bus.saga(name, { inbox, retry: { delay: 1 } }).on(Keyed, async (_, ctx) => {
        ctx.state = ctx.attempt;
        await ctx.tx.query(`INSERT INTO ${name} VALUES ($1)`, [ctx.attempt]);
        if (ctx.attempt === 1) throw new Error("undo");
        if (ctx.attempt === 2) await ctx.tx.query("SELECT 1 / 0").catch(() => {});
      });
    await using bus = await desk.instance(define, { namespace: name });
    await bus.publish(Keyed, { key: "a", n: 1 });
    await until(() => bus.health().groups[0]?.handled);
    expect([(await bus.inspect(name, "a"))?.state, await desk.rows(`TABLE ${name}`)]).toEqual([3, [{ attempt: 3 }]]);
  });

  it.concurrent("counts no attempt for steps that conflict under SERIALIZABLE", async () => {
    const desk = deskOf();
    const define = (bus: Bus) =>
      bus.saga("strict", { retry: { attempts: 1 }, breaker: false }).on(Keyed, async ({ key }, ctx) => {
        await ctx.tx.query("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE");
        await ctx.publish(Bulk, "", { dedupe: key });
        ctx.state = 1;
      });
    await using bus = await desk.instance(define, { namespace: "strict" });
    await publishSteps(bus, keysNamed(6), 1);
    await until(() => bus.health().groups.every(({ handled, dead }) => handled + dead === 6));
    expect(bus.health().groups[0]).toMatchObject({ handled: 6, failed: 0 });
  });

  it.concurrent("publishes a dedupe value once, though a nested ROLLBACK has freed it", async () => {
    const desk = deskOf();
    const heard: string[] = [];
    const define = (bus: Bus) => {
      bus.group("audit").on(Bulk, (text) => heard.push(text));
      bus.saga("nested").on(Keyed, async ({ key, n }, ctx) => {
        await ctx.tx.query("BEGIN");
        await ctx.publish(Bulk, `${key} undone`, { key: "k", dedupe: key });
        await ctx.tx.query("ROLLBACK");
        if (n === 2) await ctx.publish(Bulk, `${key} again`, { key: "k", dedupe: key });
      });
    };
    await using bus = await desk.instance(define, { namespace: "nested" });
    await Promise.all([bus.publish(Keyed, { key: "a", n: 1 }), bus.publish(Keyed, { key: "b", n: 2 })]);
    await until(() => heard.length >= 2);
    expect(await bus.publish(Bulk, "a later", { key: "k", dedupe: "a" })).toMatchObject({ duplicate: true });
    await bus.publish(Bulk, "last", { key: "k" });
    await until(() => heard.includes("last"));
    expect(heard.sort()).toEqual(["a undone", "b again", "last"]);
  });

  it.concurrent("warns when the pool caps the concurrency of a saga with an inbox", async () => {
    const errors: string[] = [];
    const define = (bus: Bus) => {
      for (const inbox of [false, true]) bus.saga(`s_${inbox}`, { inbox, concurrency: 64 }).on(Keyed, () => {});
    };
    const hooks = { onError: ({ message }: Error) => errors.push(message) };
    await using _ = await deskOf().instance(define, { namespace: "capped", hooks });
    expect(errors).toEqual([expect.stringMatching(/"s_true" runs \d+ handlers at once, not its concurrency of 64/)]);
  });

  it.concurrent("fails a step that publishes too much, even if it swallows the error, and no other", async () => {
    const desk = deskOf();
    const define = (bus: Bus) =>
      bus.saga("bulk", { retry: { attempts: 1 } }).on(Keyed, async ({ n }, ctx) => {
        ctx.state = n;
        for (const _ of range(n)) await ctx.publish(Bulk, "x".repeat(499_000)).catch(() => {});
      });
    await using bus = await desk.instance(define, { namespace: "bulk" });
    await Promise.all([16, 17].map((n) => bus.publish(Keyed, { key: `k${n}`, n })));
    await until(() => bus.health().groups.every(({ handled, dead }) => handled + dead === 2));
    expect([(await bus.inspect("bulk", "k16"))?.state, await bus.inspect("bulk", "k17")]).toEqual([16, undefined]);
    expect((await bus.deadLetters("bulk").list())[0]?.error?.message).toMatch(/published over 8000000 bytes/);
  });
}

/** The statistics are missing or stale, as they are until autovacuum has caught up with a burst. */
export async function expectSagaReadsOnlyItsRows(server: PostgresServer, analyse: boolean) {
  // With one connection, the session's statements run in the transaction that counts them.
  await using desk = await Desk.on(server, undefined, 1);
  const { sagas } = postgresStore(desk.pool).session("n", false);
  const owner = { group: "s", incarnation: "" };
  const play = async (keys: string[], after: number) => {
    const queries = keys.map((key) => ({ key, event: { source: "", type: "t", id: `${key} ${after}` } }));
    const records = await sagas.load(owner, queries);
    const timer = { name: "t", id: "t", due: { after }, type: "t", body: "{}" };
    const change = { fence: undefined, version: `${after}`, state: "1", clear: ["t"], set: [timer], publishes: [] };
    await sagas.commit(
      owner,
      queries.map((query, at) => ({ ...query, ...change, expected: records[at]?.version })),
    );
    return (await sagas.sendDue({ saga: "s", target: "", token: "x", resendAfter: 60_000 })).sent;
  };
  const few = keysNamed(10);
  for (const round of range(6)) await play(few, 3_600_000 + round);
  if (analyse) await desk.rows("ANALYZE");
  await play(keysNamed(3000), 7_200_000);
  const reads = `SELECT relname, (seq_tup_read + idx_tup_fetch)::integer AS count FROM pg_stat_xact_user_tables ORDER BY 1`;
  await play(few, 0);
  await desk.rows("BEGIN");
  await desk.rows("UPDATE lanebus.saga_timers SET send_at = now() WHERE sent_at IS NOT NULL");
  const before = await desk.rows(reads);
  expect(await sagas.sendDue({ saga: "s", target: "", token: "y", resendAfter: 60_000 })).toMatchObject({ sent: 10 });
  await play(few, 60_000);
  expect((await desk.rows(reads)).filter(({ count }, at) => count - before[at].count > 200)).toEqual([]);
}

export async function expectBurstOfTimersIsReadInParts(server: PostgresServer) {
  await using desk = await Desk.on(server, undefined, 1);
  const session = postgresStore(desk.pool).session("n", false);
  await session.ready();
  const set = (count: number) =>
    desk.rows(`INSERT INTO lanebus.saga_timers (namespace, saga, key_hash, name, id, due_at, send_at, key, type, body)
      SELECT 'n', 's', sha256(random()::text::bytea), 't', 't', now(), now() - n * interval '1 ms', '', 't', repeat('x', 200)::bytea
      FROM generate_series(1, ${count}) n`);
  await set(40_000);
  await desk.rows("DELETE FROM lanebus.saga_timers");
  await set(3);
  await desk.rows("VACUUM ANALYZE lanebus.saga_timers");
  await set(50_000);
  await desk.rows("BEGIN");
  const reads = "SELECT seq_tup_read + idx_tup_fetch AS n FROM pg_stat_xact_user_tables WHERE relname = 'saga_timers'";
  const [before] = await desk.rows(reads);
  const sending = { saga: "s", target: "", token: "x", resendAfter: 60_000 };
  expect(await session.sagas.sendDue(sending)).toMatchObject({ sent: 1000 });
  expect((await desk.rows(reads))[0].n - before.n).toBeLessThan(5000);
}

export async function expectSagaSurvivesHandovers(desk: Desk) {
  const define = (bus: Bus) =>
    bus
      .saga<(number | string)[]>("churn")
      .on(Keyed, ({ n }, ctx) => {
        ctx.state = [...(ctx.state ?? []), n];
        if (n === 20) ctx.setTimer("end", 0);
      })
      .onTimer("end", (ctx) => ctx.state?.push("end"));
  const start = () => desk.instance(define);
  const keys = keysNamed(12);
  let bus = await start();
  await publishSteps(bus, keys, 20);
  for (const _ of range(2)) {
    await until(() => bus.health().groups[0]?.handled);
    await bus.stop({ timeout: 0 });
    bus = await start();
    // There may be nothing else left for it to handle.
    await bus.publish(Keyed, { key: "other", n: 0 });
  }
  const states = () => Promise.all(keys.map(async (key) => (await bus.inspect("churn", key))?.state as unknown[]));
  await until(async () => (await states()).every((state) => state?.includes("end")));
  expect(await states()).toEqual(keys.map(() => [...range(20, 1), "end"]));
}
