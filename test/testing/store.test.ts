import { expect, it, onTestFinished, vi } from "vitest";
import { defineEvent } from "../../src/index.ts";
import { fromTypeOrm } from "../../src/orm/index.ts";
import { Keyed, Loose, range, type Step } from "../../src/testing/conformance/rig.ts";
import { createTestBus, type TestBusOptions } from "../../src/testing/index.ts";

function testBus(options?: TestBusOptions) {
  const bus = createTestBus(options);
  onTestFinished(() => bus.stop());
  return bus;
}

const numbers = (events: { data: Step }[]) => events.map(({ data }) => data.n);
const step = (n: number, key = "a") => ({ key, n });
const undo = () => Promise.reject(new Error("undo"));

it("shows a publish with tx once it has committed, and never one that was rolled back", async () => {
  const bus = testBus();
  const validate = async (value: unknown) => ({ value: value as Step });
  const Slow = defineEvent("step.slow", { schema: { "~standard": { version: 1, vendor: "test", validate } } });
  bus.group("g").on("*", () => {});
  await bus.start();
  await bus.transaction(async (tx) => {
    await Promise.all([bus.publish(Slow, step(1), { tx }), bus.publish(Loose, step(2), { tx })]);
    await bus.publish(Loose, step(0));
    await bus.settled();
    expect([numbers(bus.published("*")), numbers(bus.handled("*"))]).toEqual([[0], [0]]);
  });
  await expect(bus.transaction((tx) => bus.publish(Slow, step(3), { tx }).then(undo))).rejects.toThrow("undo");
  await bus.settled();
  expect([numbers(bus.published("*")).sort(), numbers(bus.handled("*"))]).toEqual([range(3), range(3)]);
});

it("settles a long chain of inbox handlers, and more rows than a relay reads, under fake timers", async () => {
  vi.useFakeTimers();
  onTestFinished(() => void vi.useRealTimers());
  const bus = testBus();
  bus.group("g", { inbox: true }).on(Loose, ({ n }, ctx) => n < 50 && ctx.publish(Loose, step(n + 1)));
  bus.group("h").on(Keyed, () => {});
  await bus.start();
  await bus.transaction((tx) => Promise.all(range(2500).map((n) => bus.publish(Keyed, step(n), { tx }))));
  await bus.publish(Loose, step(1));
  await bus.settled();
  expect([numbers(bus.handled(Loose)), numbers(bus.handled(Keyed))]).toEqual([range(50, 1), range(2500)]);
});

it("keeps the statements and events of the attempt that commits, and answers by the query option", async () => {
  const bus = testBus({ query: (text) => (text.startsWith("SELECT") ? [{ price: 7 }] : undefined) });
  bus.group("g", { inbox: true, retry: { delay: 100 } }).on(Keyed, async (_, ctx) => {
    const { rows } = await ctx.tx.query("SELECT price");
    await ctx.tx.query("INSERT", [rows[0].price, ctx.attempt]);
    await ctx.publish(Loose, step(ctx.attempt));
    if (ctx.attempt === 1) await undo();
  });
  await bus.start();
  for (const _ of range(2)) await bus.publish(Keyed, step(1), { id: "same" });
  await bus.settled();
  expect([bus.queries(), bus.published(Loose)]).toEqual([[], []]);
  await bus.clock.advance(200);
  expect(bus.queries()).toEqual([
    { text: "SELECT price", values: [] },
    { text: "INSERT", values: [7, 2] },
  ]);
  expect(numbers(bus.published(Loose))).toEqual([2]);
  expect(bus.health().groups).toMatchObject([{ handled: 1, duplicates: 1 }]);
});

it("commits nothing after a statement that failed, though its error was caught", async () => {
  const bus = testBus({ query: undo });
  await expect(bus.transaction((tx) => tx.query("INSERT").catch(() => {}))).rejects.toThrow("went on");
  expect(bus.queries()).toEqual([]);
});

it("runs the outbox's delays and the inbox's retention on its clock, while a copy waits for a sleeping handler", async () => {
  const bus = testBus({ inboxRetention: 10_000 });
  bus.group("g", { inbox: true }).on(Loose, () => bus.clock.sleep(1000));
  await bus.start();
  await bus.transaction(async (tx) => {
    for (const delay of [500, 600, 20_000]) await bus.publish(Loose, step(delay), { tx, delay, id: "same" });
  });
  await bus.clock.advance(700);
  await bus.settled();
  await bus.clock.advance(799);
  expect(bus.handled()).toEqual([]);
  await bus.clock.advance(1);
  expect(numbers(bus.handled(Loose))).toEqual([500]);
  await bus.clock.advance(20_000);
  expect(numbers(bus.handled(Loose))).toEqual([500, 20_000]);
});

it("runs a service that is written for an ORM, on a stand-in that all its transactions share", async () => {
  const bus = testBus();
  const ends: string[] = [];
  const manager = {} as never;
  const dataSource = {
    async transaction(work: (manager: never) => Promise<unknown>) {
      try {
        await bus.transaction(() => work(manager));
        ends.push("commit");
      } catch (error) {
        ends.push("rollback");
        throw error;
      }
    },
  };
  const inbox = fromTypeOrm(dataSource as never);
  bus.group("g", { inbox, retry: { attempts: 1 } }).on(Keyed, async ({ n }, { tx }) => {
    expect(tx).toBe(manager);
    await bus.clock.sleep(n);
    await bus.publish(Loose, step(n), { tx: fromTypeOrm(tx) });
    if (n === 1) await undo();
  });
  await bus.start();
  await expect(bus.publish(Keyed, step(0), { tx: fromTypeOrm(manager) })).rejects.toThrow("not in a transaction");
  await dataSource.transaction(async (manager) => {
    for (const n of [1, 2]) await bus.publish(Keyed, step(n, `key${n}`), { tx: fromTypeOrm(manager) });
  });
  await bus.clock.advance(2);
  expect([numbers(bus.published(Loose)), ends]).toEqual([[2], ["commit", "rollback", "commit"]]);
});

it("fails the attempt, in place of hanging, when a stand-in never runs the transaction", async () => {
  const bus = testBus();
  const inbox = fromTypeOrm({ transaction: vi.fn() } as never);
  bus.group("g", { inbox, retry: { attempts: 1 } }).on(Keyed, () => {});
  await bus.start();
  await bus.publish(Keyed, step(1));
  await bus.settled();
  expect(bus.deadLettered()).toMatchObject([{ error: { message: expect.stringContaining("its callback") } }]);
});
