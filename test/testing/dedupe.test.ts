import { expect, it, onTestFinished, vi } from "vitest";
import { createBus, LanebusError, type Middleware, memory } from "../../src/index.ts";
import { Keyed, Loose, type Step, until } from "../../src/testing/conformance/rig.ts";
import { createTestBus, memoryStore, type TestBusOptions } from "../../src/testing/index.ts";

const DAY = 86_400_000;
const step = (n: number) => ({ key: "a", n });
const numbers = (events: { data: Step }[]) => events.map(({ data }) => data.n);

function testBus(options?: TestBusOptions) {
  const bus = createTestBus({ now: 0, ...options });
  onTestFinished(() => bus.stop());
  bus.group("g").on("*", () => {});
  return bus;
}

it("publishes once within a day, in call order with plain publishes", async () => {
  const bus = testBus();
  await bus.start();
  const values = [7, undefined, "7", "other", undefined];
  const results = await Promise.all(values.map((dedupe, n) => bus.publish(Keyed, step(n), { dedupe })));
  expect(results[2]).toEqual({ id: results[0]?.id, duplicate: true });
  expect(results.map(({ duplicate }) => duplicate)).toEqual([false, undefined, true, false, undefined]);
  await bus.clock.advance(DAY - 1);
  await bus.transaction((tx) => bus.publish(Keyed, step(5), { dedupe: 7, tx }));
  await bus.clock.advance(1);
  await bus.publish(Keyed, step(6), { dedupe: 7 });
  await bus.clock.advance(DAY);
  expect([numbers(bus.handled("*")), numbers(bus.published("*"))].map((each) => each.join())).toEqual([
    "0,1,3,4,6",
    expect.stringMatching(/^([0134],){4}6$/),
  ]);
});

it("keeps a value apart for each group that it is sent to", async () => {
  const bus = testBus();
  bus.group("h").on("*", () => {});
  await bus.start();
  for (const group of ["g", "h", "g"]) await bus.send(group, Keyed, step(1), { dedupe: "x" });
  await bus.settled();
  expect(bus.handled().map(({ group }) => group)).toEqual(["g", "h"]);
});

it("takes no value for an event that is invalid, or that middleware stops", async () => {
  const bus = testBus({ middleware: { publish: async ({ data }, next) => void ((data as Step).n && (await next())) } });
  await bus.start();
  await expect(bus.publish(Keyed, step(Number.NaN), { dedupe: "x" })).rejects.toThrow("JSON");
  await bus.publish(Keyed, step(0), { dedupe: "x" });
  expect((await bus.publish(Keyed, step(1), { dedupe: "x" })).duplicate).toBe(false);
});

it("sends from the outbox an event whose publisher failed after it had taken the value", async () => {
  const bus = testBus();
  await expect(bus.send("g", Keyed, step(1), { dedupe: "x", id: "first" })).rejects.toThrow('no group "g"');
  await bus.start();
  expect(await bus.send("g", Keyed, step(2), { dedupe: "x" })).toEqual({ id: "first", duplicate: true });
  await bus.clock.advance(35_000);
  expect(bus.handled()).toMatchObject([{ id: "first", data: step(1) }]);
});

it("holds back the copy of a publish that waits long for its turn", async () => {
  const publish: Middleware["publish"] = async ({ data }, next) => {
    if ((data as Step).n === 1) await bus.clock.sleep(100_000);
    await next();
  };
  const bus = testBus({ middleware: { publish }, patience: 0 });
  await bus.start();
  const published = [undefined, "x", undefined].map((dedupe, n) => bus.publish(Keyed, step(n + 1), { dedupe }));
  await bus.clock.advance(100_000);
  await Promise.all(published);
  await bus.clock.advance(DAY);
  expect(numbers(bus.handled("*"))).toEqual([1, 2, 3]);
});

it("deletes the copy of a publish once the store is back", async () => {
  const store = memoryStore();
  const { outbox } = store.session("default", false);
  vi.spyOn(outbox, "withdraw").mockRejectedValueOnce(new LanebusError("UNAVAILABLE", "No."));
  await using bus = createBus({ transport: memory(), store });
  await bus.publish(Keyed, step(1), { dedupe: "x" });
  expect((await outbox.stats()).delayed).toBe(1);
  await until(async () => (await outbox.stats()).delayed === 0);
});

it("takes a value with a saga's step, and not with an attempt that fails", async () => {
  const bus = testBus();
  const duplicates: unknown[] = [];
  bus.saga("s", { retry: { delay: 1 } }).on(Keyed, async ({ n }, ctx) => {
    duplicates.push((await ctx.publish(Loose, step(10 * n + ctx.attempt), { dedupe: "x" })).duplicate);
    if (n === 1 && ctx.attempt === 1) throw new Error("undo");
  });
  await bus.start();
  for (const n of [1, 2]) await bus.publish(Keyed, step(n));
  await bus.clock.advance(DAY);
  expect([duplicates, numbers(bus.handled(Loose)), numbers(bus.published(Loose))]).toEqual([
    [false, false, true],
    [12],
    [12],
  ]);
});

it("leaves no copy behind of a publish that a stop flushes, and sweeps old values", async () => {
  const store = memoryStore();
  const { outbox } = store.session("default", false);
  const sweep = vi.spyOn(outbox, "sweep");
  const bus = createBus({ transport: memory(), store });
  const published = bus.publish(Keyed, step(1), { dedupe: "x" });
  await bus.stop();
  expect([(await outbox.stats()).delayed, (await published).duplicate, sweep.mock.calls.length]).toEqual([0, false, 1]);
});

it("publishes at a time, or at once if that has passed", async () => {
  const bus = testBus({ now: 1000 });
  await bus.start();
  await bus.publish(Keyed, step(1), { at: new Date(5000) });
  await bus.transaction((tx) => bus.publish(Keyed, step(2), { at: new Date(6000), tx }));
  await bus.publish(Keyed, step(3), { at: new Date(DAY), dedupe: "x" });
  await bus.publish(Keyed, step(4), { at: new Date(0) });
  const seen = [];
  for (const ms of [3999, 1, 1000, DAY - 6001, 1, DAY]) {
    await bus.clock.advance(ms);
    seen.push(numbers(bus.handled("*")).join(""));
  }
  expect(seen).toEqual(["4", "41", "412", "412", "4123", "4123"]);
});

it("refuses bad options, and dedupe with no store", async () => {
  await using bus = createBus({ transport: memory() });
  await expect(bus.publish(Keyed, step(1), { dedupe: "x" })).rejects.toThrow("dedupe needs a store");
  await expect(testBus().publish(Keyed, step(1), { dedupe: "" })).rejects.toThrow('"dedupe" of publish() must be');
  await expect(bus.publish(Keyed, step(1), { at: new Date(Number.NaN) })).rejects.toThrow('"at" of publish() must be');
  await expect(bus.publish(Keyed, step(1), { at: new Date(), delay: 1 })).rejects.toThrow("at and delay");
});
