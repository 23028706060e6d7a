import { expect, it, onTestFinished, vi } from "vitest";
import { z } from "zod";
import { type Bus, createBus, defineEvent, memory, PermanentError, type SagaContext } from "../../src/index.ts";
import { Keyed, keysNamed, Loose, latch, publishSteps, Rig, until } from "../../src/testing/conformance/rig.ts";
import { createTestBus, memoryStore, type TestBusOptions } from "../../src/testing/index.ts";

const MINUTE = 60_000;
const DAY = 86_400_000;
const step = (n: number, key = "a") => ({ key, n });
const numbers = (events: { data: unknown }[]) => events.map(({ data }) => (data as { n: number }).n);

function save<State>(ctx: { state: State }, state: State) {
  ctx.state = state;
}

function testBus(options?: TestBusOptions) {
  const bus = createTestBus({ now: 0, ...options });
  onTestFinished(() => bus.stop());
  return bus;
}

/** A saga whose steps the test writes one by one. Its timers "t" and "u" note when they ran. */
async function scripted(options = {}, onTimer: (ctx: SagaContext<unknown, undefined>) => unknown = () => {}) {
  const bus = testBus();
  const scripts: ((ctx: SagaContext) => unknown)[] = [];
  const fired: string[] = [];
  const saga = bus.saga("s", options).on(Keyed, ({ n }, ctx) => scripts[n]?.(ctx));
  for (const name of ["t", "u"]) {
    saga.onTimer(name, async (ctx) => {
      await onTimer(ctx);
      fired.push(`${name} ${bus.clock.now()}`);
    });
  }
  await bus.start();
  const run = async (script: (ctx: SagaContext) => unknown, publishOptions = {}) => {
    await bus.publish(Keyed, step(scripts.push(script) - 1), publishOptions);
    await bus.settled();
  };
  return { bus, saga, fired, run };
}

it("cancels the order that is not paid in time, and only that one", async () => {
  const key = ({ id }: { id: string }) => id;
  const [Placed, Paid, Cancelled] = ["placed", "paid", "cancelled"].map((type) => defineEvent(type, { key }));
  const bus = testBus();
  const checkout = bus
    .saga<{ total: number }>("checkout")
    .on(Placed, (_, ctx) => {
      ctx.state = { total: 5 };
      ctx.setTimer("unpaid", 15 * MINUTE);
    })
    .on(Paid, (_, ctx) => save(ctx, undefined))
    .onTimer("unpaid", async (ctx) => {
      await ctx.publish(Cancelled, { id: ctx.key }, { metadata: ctx.metadata });
      ctx.state = undefined;
    });
  await bus.start();
  for (const id of ["o1", "o2"]) await bus.publish(Placed, { id }, { id, metadata: { tenant: "x" } });
  await bus.clock.advance(15 * MINUTE - 1);
  await bus.publish(Paid, { id: "o1" });
  await bus.settled();
  expect([await checkout.get("o1"), bus.published(Cancelled)]).toEqual([undefined, []]);
  expect(await bus.inspect(checkout, "o2")).toEqual({
    state: { total: 5 },
    timers: [{ name: "unpaid", dueAt: "1970-01-01T00:15:00.000Z" }],
  });
  await bus.clock.advance(1);
  expect(bus.published(Cancelled)).toMatchObject([{ key: "o2", correlationId: "o2", metadata: { tenant: "x" } }]);
  await bus.clock.advance(365 * DAY);
  expect([bus.published(Cancelled).length, await bus.inspect(checkout, "o2")]).toEqual([1, undefined]);
});

it("keeps nothing of a failed attempt: no change in place, no timer and no publish", async () => {
  const { bus, saga, fired, run } = await scripted({ retry: { attempts: 2, delay: 1 } });
  await run((ctx) => save(ctx, [0]));
  await run(async (ctx) => {
    (ctx.state as number[]).push(ctx.attempt);
    ctx.setTimer(ctx.attempt === 1 ? "t" : "u", 10);
    await ctx.publish(Loose, step(ctx.attempt));
    await bus.publish(Loose, step(10 * ctx.attempt), { tx: ctx.tx });
    if (ctx.attempt === 1) throw new Error("undo");
  });
  await bus.clock.advance(DAY);
  expect([await saga.get("a"), fired.map((text) => text[0]), numbers(bus.published(Loose))]).toEqual([
    [0, 2],
    ["u"],
    [2, 20],
  ]);
});

it("replaces a timer that is set again, takes a Date, and needs no state", async () => {
  const { bus, fired, run } = await scripted();
  await run((ctx) => [ctx.setTimer("t", 100), ctx.setTimer("u", new Date(150))]);
  await bus.clock.advance(90);
  await run((ctx) => ctx.setTimer("t", 100));
  await bus.clock.advance(DAY);
  expect([fired, await bus.inspect("s", "a")]).toEqual([["u 150", "t 190"], undefined]);
});

it("lets a timer set itself again", async () => {
  const { bus, fired, run } = await scripted({}, (ctx) => bus.clock.now() < 3 * DAY && ctx.setTimer("t", DAY));
  await run((ctx) => ctx.setTimer("t", DAY));
  await bus.clock.advance(9 * DAY);
  expect(fired).toEqual([1, 2, 3].map((days) => `t ${days * DAY}`));
});

it.each<[string, (ctx: SagaContext) => unknown, string[]]>([
  ["cleared", (ctx) => ctx.clearTimer("t"), []],
  ["ended with its key", (ctx) => save(ctx, undefined), []],
  ["replaced", (ctx) => ctx.setTimer("t", 1000), ["t 1100"]],
  ["left alone", () => {}, ["t 100"]],
])("judges at its turn a timer that is on its way, and %s", async (_, change, expected) => {
  const { bus, fired, run } = await scripted();
  await run((ctx) => ctx.setTimer("t", 10));
  await run((ctx) => bus.clock.sleep(100).then(() => change(ctx)));
  await bus.clock.advance(50);
  expect((await bus.stats()).groups[0]?.backlog).toBe(2);
  await bus.clock.advance(DAY);
  expect(fired).toEqual(expected);
});

it("runs a timer once that waited for days behind a parked key, whatever the saga's filter and ttl", async () => {
  const { bus, fired, run } = await scripted({
    ttl: 1000,
    filter: ({ type }: { type: string }) => type === Keyed.type,
  });
  await run((ctx) => ctx.setTimer("t", 10));
  await run(() => Promise.reject(new PermanentError("no")));
  await bus.clock.advance(2 * DAY);
  await bus.deadLetters("s").drop("all");
  await bus.clock.advance(9 * DAY);
  expect(fired).toHaveLength(1);
});

it("sends a timer again that a reset has skipped, and applies no history twice", async () => {
  const { bus, saga, fired, run } = await scripted();
  await run((ctx) => {
    ctx.state = Number(ctx.state ?? 0) + 1;
    ctx.setTimer("t", 10);
  });
  await saga.pause();
  await bus.clock.advance(10);
  expect((await bus.resetGroup(saga, { from: "now" })).skip).toBe(1);
  await saga.resume();
  await bus.clock.advance(5 * MINUTE);
  await bus.resetGroup(saga, { from: "beginning" });
  await bus.clock.advance(DAY);
  expect([fired, await saga.get("a")]).toEqual([[`t ${5 * MINUTE + 10}`], 1]);
  expect(bus.health().groups[0]?.duplicates).toBe(1);
});

it("keeps the order of a key's timers that are sent again", async () => {
  const { bus, saga, fired, run } = await scripted();
  await run((ctx) => {
    ctx.setTimer("u", new Date(-1000));
    ctx.setTimer("t", new Date(10));
    return bus.clock.sleep(20);
  });
  const paused = saga.pause();
  await bus.clock.advance(20);
  await paused;
  expect((await bus.resetGroup(saga, { from: "now" })).skip).toBe(2);
  await saga.resume();
  await bus.clock.advance(DAY);
  expect(fired.map(([name]) => name)).toEqual(["u", "t"]);
});

it("gives a timer to its own handler, though a pattern matches it", async () => {
  const bus = testBus();
  const seen: string[] = [];
  bus
    .saga("s")
    .on("*", (_, ctx) => ctx.setTimer("t", 10))
    .onTimer("t", ({ type }) => seen.push(type));
  await bus.start();
  await bus.publish(Keyed, step(1));
  await bus.clock.advance(DAY);
  expect([seen, bus.deadLettered()]).toEqual([["lanebus.timer.t"], []]);
});

it("makes one dead letter of a timer that fails, and runs it when that is replayed", async () => {
  let isBroken = true;
  const { bus, fired, run } = await scripted({ parkKeys: false }, () => {
    if (isBroken) throw new PermanentError("no");
  });
  await run((ctx) => ctx.setTimer("t", 10));
  await bus.clock.advance(DAY);
  expect(bus.deadLettered()).toMatchObject([{ type: "lanebus.timer.t", key: "a" }]);
  isBroken = false;
  await bus.deadLetters("s").replay("all");
  await bus.clock.advance(DAY);
  expect([fired.length, await bus.inspect("s", "a")]).toEqual([1, undefined]);
});

it.each([true, false])("runs no later copy of a timer that is a dead letter, with parkKeys: %s", async (parkKeys) => {
  let calls = 0;
  const { bus, saga, fired, run } = await scripted({ parkKeys, retry: { delay: 1 } }, () => {
    if (++calls === 1) throw new PermanentError("no");
    if (calls === 2) throw new Error("once more");
  });
  await run((ctx) => ctx.setTimer("t", 10));
  await saga.pause();
  await bus.clock.advance(30 * MINUTE);
  await saga.resume();
  await bus.clock.advance(DAY);
  expect(calls).toBe(1);
  await bus.deadLetters("s").replay("all");
  await bus.clock.advance(DAY);
  expect([calls, fired.length, await bus.inspect("s", "a")]).toEqual([3, 1, undefined]);
});

it("runs no copy of a timer whose dead letter was dropped", async () => {
  const { bus, saga, run } = await scripted({}, () => Promise.reject(new PermanentError("no")));
  await run((ctx) => ctx.setTimer("t", 10));
  await saga.pause();
  await bus.clock.advance(30 * MINUTE);
  await saga.resume();
  await bus.clock.advance(DAY);
  await bus.deadLetters("s").drop("all");
  await bus.clock.advance(DAY);
  expect([bus.deadLettered().length, await bus.inspect("s", "a")]).toEqual([1, undefined]);
});

it("deletes only its own timer with a dead letter that is dropped", async () => {
  const { bus, run } = await scripted({ parkKeys: false }, () => Promise.reject(new PermanentError("no")));
  await run((ctx) => [save(ctx, 1), ctx.setTimer("t", 10), ctx.setTimer("u", 10)]);
  await bus.clock.advance(10);
  await run((ctx) => ctx.setTimer("u", DAY));
  expect(await bus.deadLetters("s").drop("all")).toBe(2);
  expect(await bus.inspect("s", "a")).toMatchObject({ state: 1, timers: [{ name: "u" }] });
});

it("leaves nothing behind of a timer whose error middleware swallows", async () => {
  const bus = testBus({ middleware: { handle: (_, next) => next().catch(() => {}) } });
  bus
    .saga("s")
    .on(Keyed, (_, ctx) => ctx.setTimer("t", 10))
    .onTimer("t", (ctx) => {
      ctx.state = "half";
      throw new Error("no");
    });
  await bus.start();
  await bus.publish(Keyed, step(1));
  await bus.clock.advance(DAY);
  expect([bus.handled().length, await bus.inspect("s", "a")]).toEqual([2, undefined]);
});

it.each([false, true])(
  "keeps call order between ctx.publish and a publish with its tx, with inbox: %s",
  async (inbox) => {
    const { bus, run } = await scripted({ inbox });
    await run(async (ctx) => {
      await ctx.publish(Loose, step(1), { key: "k" });
      await bus.publish(Loose, step(2), { key: "k", tx: ctx.tx });
      await ctx.publish(Loose, step(3), { key: "k" });
    });
    expect(numbers(bus.published(Loose))).toEqual([1, 2, 3]);
  },
);

it("runs the fallback as a step", async () => {
  const fallback = (_: unknown, ctx: SagaContext) => save(ctx, [ctx.state, ctx.failure?.reason]);
  const { saga, run } = await scripted({ fallback });
  await run((ctx) => save(ctx, 1));
  await run((ctx) => {
    ctx.state = 2;
    throw new PermanentError("no");
  });
  expect(await saga.get("a")).toEqual([1, "failed"]);
});

it("commits a step's own statements with it, or not at all", async () => {
  const { bus, saga, run } = await scripted({ retry: { delay: 1 } });
  let kept: SagaContext | undefined;
  await run(async (ctx) => {
    kept = ctx;
    ctx.state = ctx.attempt;
    await ctx.tx.query("INSERT", [ctx.attempt]);
    if (ctx.attempt === 1) throw new Error("undo");
  });
  await bus.clock.advance(100);
  expect([bus.queries(), await saga.get("a")]).toEqual([[{ text: "INSERT", values: [2] }], 2]);
  await expect(kept?.tx.query("LATE")).rejects.toThrow("is over");
  await expect(kept?.publish(Loose, step(1))).rejects.toThrow("is over");
  expect(() => kept?.setTimer("t", 1)).toThrow("is over");
});

it("commits nothing of a step that has timed out", async () => {
  const { bus, saga, run } = await scripted({ timeout: 10, retry: { attempts: 1 }, breaker: false });
  await run((ctx) => {
    ctx.state = 1;
    return bus.clock.sleep(20);
  });
  await bus.clock.advance(100);
  expect([await saga.get("a"), bus.deadLettered().length]).toEqual([undefined, 1]);
});

it("reads and saves the state through its schema", async () => {
  const bus = testBus();
  const schema = z.object({ at: z.coerce.date(), n: z.number().max(2) });
  const saga = bus.saga("s", { schema, retry: { attempts: 1 } }).on(Keyed, ({ n }, ctx) => {
    ctx.state = { n, at: new Date((ctx.state?.at.getTime() ?? 0) + 1) };
  });
  await bus.start();
  await publishSteps(bus, ["a"], 3);
  await bus.settled();
  expect(await saga.get("a")).toEqual({ n: 2, at: new Date(2) });
  expect(String(bus.deadLettered()[0]?.error)).toMatch(/state of key "a" in saga "s" cannot be saved.*data\.n/);
});

it.each<[string, (ctx: SagaContext) => unknown, RegExp]>([
  ["a state that is no JSON", (ctx) => save(ctx, new Map()), /cannot be saved.*a Map/],
  ["a huge state", (ctx) => save(ctx, "x".repeat(1e6)), /the limit is 1000000/],
  ["an unknown timer", (ctx) => ctx.setTimer("typo", 1), /Add onTimer\("typo"\)/],
  ["a bad time", (ctx) => ctx.setTimer("t", new Date(Number.NaN)), /time of timer "t" must be/],
  ["a publish that fails unawaited", (ctx) => void ctx.publish(Keyed, step(1, "")), /key of "step.keyed"/],
])("fails a step with %s", async (_, script, message) => {
  const { bus, run } = await scripted({ retry: { attempts: 1 } });
  await run(script);
  expect([String(bus.deadLettered()[0]?.error), await bus.inspect("s", "a")]).toEqual([
    expect.stringMatching(message),
    undefined,
  ]);
});

it("refuses an event with no key, options that break the order, and a bus with no store", async () => {
  const bus = testBus();
  expect(() => bus.saga("s", { ordered: false } as never)).toThrow('saga("s") has no option "ordered"');
  expect(() => createBus({ transport: memory() }).saga("s")).toThrow("saga() needs a store");
  bus.saga("s").on(Loose, () => {});
  await bus.start();
  await bus.publish(Loose, step(1));
  await bus.settled();
  expect(String(bus.deadLettered()[0]?.error)).toContain("Give it a key");
});

/** Buses on one broker and one store, whose saga table the test can watch. */
function cluster() {
  const rig = new Rig(memory());
  onTestFinished(() => rig[Symbol.asyncDispose]());
  const store = memoryStore();
  const { sagas } = store.session(rig.namespace, false);
  return { rig, sagas, start: (define: (bus: Bus) => unknown) => rig.instance(define, { store }) };
}

it("shares commits between keys", async () => {
  const { sagas, start } = cluster();
  const commit = vi.spyOn(sagas, "commit");
  const bus = await start((bus) => bus.saga("s").on(Keyed, ({ n }, ctx) => save(ctx, n)));
  await publishSteps(bus, keysNamed(100), 5);
  await until(() => bus.health().groups[0]?.handled === 500);
  expect(commit.mock.calls.length).toBeLessThan(125);
});

it("turns down a commit that arrives after its partition has gone to another instance", async () => {
  const { sagas, start } = cluster();
  const [sent, arrives] = [latch(), latch()];
  const commit = sagas.commit.bind(sagas);
  const late = arrives.opened;
  const spy = vi.spyOn(sagas, "commit").mockImplementationOnce((...args) => {
    sent.open();
    return late.then(() => commit(...args));
  });
  const first = await start((bus) => bus.saga("s").on(Keyed, (_, ctx) => save(ctx, "first")));
  await first.publish(Keyed, step(1));
  await sent.opened;
  await first.stop({ timeout: 0 });
  // The heir commits nothing before the late commit lands, so only the fence can stop that.
  const heir = await start((bus) =>
    bus.saga("s").on(Keyed, async (_, ctx) => {
      arrives.open();
      await spy.mock.results[0]?.value;
      ctx.state = "heir";
    }),
  );
  expect(await spy.mock.results[0]?.value).toEqual(["stale"]);
  await until(async () => (await heir.inspect("s", "a"))?.state === "heir");
});

it("applies a step once whose commit went through unanswered", async () => {
  const { rig, sagas, start } = cluster();
  const commit = sagas.commit.bind(sagas);
  vi.spyOn(sagas, "commit").mockImplementationOnce((...args) => commit(...args).then(() => Promise.reject("lost")));
  const bus = await start((bus) =>
    bus.saga<number>("s", { retry: { delay: 1 } }).on(Keyed, (_, ctx) => save(ctx, (ctx.state ?? 0) + 1)),
  );
  await bus.publish(Keyed, step(1));
  await until(() => bus.health().groups[0]?.duplicates === 1);
  expect([(await bus.inspect("s", "a"))?.state, rig.errors.length]).toEqual([1, 1]);
});

it("is unhealthy while it cannot send timers", async () => {
  const { sagas, start } = cluster();
  vi.spyOn(sagas, "sendDue").mockRejectedValueOnce(new Error("down"));
  const bus = await start((bus) => bus.saga("s").onTimer("t", () => {}));
  await until(() => bus.health().problems.join().includes('timers of saga "s" are not being sent'));
  await until(() => bus.health().ok);
});
