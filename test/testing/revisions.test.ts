import { describe, expect, it, onTestFinished, vi } from "vitest";
import { z } from "zod";
import { readEnvelope } from "../../src/event/envelope.ts";
import { createBus, defineEvent, memory, PermanentError } from "../../src/index.ts";
import { createTestBus } from "../../src/testing/index.ts";

const key = ({ id }: { id: string }) => id;
const V1 = defineEvent<{ id: string; price: number }>("priced", { key });
const V2 = defineEvent<{ id: string; cents: number }>("priced", { key, revision: 2 });
const schema = z.object({ id: z.string(), cents: z.number(), currency: z.string() });
const upcast = {
  1: ({ id, price }: { id: string; price: number }) => ({ id, cents: price * 100 }),
  2: async (old: object) => ({ ...old, currency: "EUR" }),
};
const V3 = defineEvent("priced", { schema, key, revision: 3, upcast });
const euros = (cents: number) => ({ id: "a", cents, currency: "EUR" });

function testBus() {
  const bus = createTestBus({ now: 0 });
  onTestFinished(() => bus.stop());
  return bus;
}

describe("an older revision", () => {
  it("is upcast in a chain before the schema and the filter, afresh for each attempt", async () => {
    const bus = testBus();
    const seen: unknown[] = [];
    const handler = vi.fn().mockRejectedValueOnce(new Error("busy"));
    bus.group("g").on(
      V3,
      async (data, ctx) => {
        await handler();
        seen.push([data, ctx.revision]);
      },
      { filter: ({ data }) => data.cents > 0 },
    );
    await bus.start();
    await bus.publish(V1, { id: "a", price: 1 });
    await bus.publish(V2, { id: "a", cents: 200 });
    await bus.publish(V3, euros(300));
    await bus.clock.advance(1000);
    expect(seen).toEqual([100, 200, 300].map((cents) => [euros(cents), 3]));
    expect(bus.published().map(({ revision }) => revision)).toEqual([1, 2, 3]);
  });

  it("is upcast for a batch and a fallback, but not for a pattern or a tail", async () => {
    const bus = testBus();
    const [batch, fallback, pattern] = [vi.fn(), vi.fn(), vi.fn()];
    bus.group("batch").onBatch(V3, (items) => batch(items));
    bus
      .group("fallback", { fallback: (data) => fallback(data) })
      .on(V3, () => Promise.reject(new PermanentError("no")));
    bus.group("pattern").on("*", (data, ctx) => pattern(data, ctx.revision));
    await bus.start();
    const tail = await bus.tail();
    await Promise.all([bus.publish(V2, { id: "a", cents: 100 }), bus.publish(V1, { id: "a", price: 2 })]);
    await bus.clock.advance(100);
    expect(batch.mock.calls).toEqual([[[euros(100), euros(200)]]]);
    expect(fallback.mock.calls).toEqual([[euros(100)], [euros(200)]]);
    expect(pattern.mock.calls[0]).toEqual([{ id: "a", cents: 100 }, 2]);
    expect((await tail.next()).value).toMatchObject({ revision: 2, data: { id: "a", cents: 100 } });
  });

  it("keeps its revision through the outbox", async () => {
    const bus = testBus();
    bus.group("g", { inbox: true }).on(V3, () => {});
    await bus.start();
    await bus.transaction((tx) => bus.publish(V2, { id: "a", cents: 100 }, { tx }));
    await bus.settled();
    expect(bus.handled()).toMatchObject([{ revision: 3, data: euros(100) }]);
  });

  it("is upcast when its dead letter is replayed after a deploy, and so are the events behind it", async () => {
    const options = { transport: memory(), logger: { warn() {}, error() {} } };
    await using old = createBus(options);
    old.group("g").on(V1, () => Promise.reject(new PermanentError("no")));
    await old.start();
    for (const price of [1, 2]) await old.publish(V1, { id: "a", price });
    await expect.poll(async () => (await old.stats()).groups[0]?.parked.events).toBe(1);
    await old.stop();

    await using next = createBus(options);
    const seen: unknown[] = [];
    next.group("g").on(V3, (data) => seen.push(data));
    await next.start();
    expect(await next.deadLetters("g").list()).toMatchObject([{ event: { revision: 1, data: { price: 1 } } }]);
    await next.deadLetters("g").replay("all");
    await expect.poll(() => seen).toEqual([euros(100), euros(200)]);
  });

  it.each([
    [undefined, /upcast\[1\] of "priced" is missing/],
    [{ 1: () => JSON.parse("{") }, /upcast\[1\] of "priced" threw/],
    [{ 1: () => {} }, /returned nothing/],
    [{ 1: () => ({ id: "a" }) }, /does not fit its schema/],
  ])("is a dead letter, with its bytes intact, if it cannot be upcast: %#", async (steps, message) => {
    const bus = testBus();
    bus.group("g").on(defineEvent("priced", { schema, revision: 2, upcast: steps }), () => {});
    await bus.start();
    await bus.publish(V1, { id: "a", price: 1 });
    await bus.settled();
    expect(await bus.deadLetters("g").list()).toMatchObject([
      { reason: "invalid", error: { message: expect.stringMatching(message) }, event: { data: { price: 1 } } },
    ]);
  });
});

describe("a newer revision", () => {
  it.each(["on", "onBatch"] as const)("holds only its key for five minutes, and then parks it: %s", async (method) => {
    const bus = testBus();
    bus.group("g")[method](V1, () => {});
    await bus.start();
    await bus.publish(V2, { id: "a", cents: 100 });
    await Promise.all(["a", "b"].map((id) => bus.publish(V1, { id, price: 2 })));
    await bus.clock.advance(299_000);
    expect([bus.handled().map((event) => event.key), bus.deadLettered()]).toEqual([["b"], []]);
    expect((await bus.stats()).groups[0]?.reports[0]?.stuck).toMatchObject([
      { key: "a", attempts: 0, error: expect.stringContaining(`revision 2 of "priced"`) },
    ]);
    await bus.clock.advance(2000);
    expect(await bus.deadLetters("g").list()).toMatchObject([{ reason: "no-handler", parked: true, behind: 1 }]);
  });

  it("takes an old instance's partitions away, until it has not met one for ten minutes", async () => {
    vi.useFakeTimers();
    onTestFinished(() => void vi.useRealTimers());
    const options = { transport: memory(), partitions: 2, logger: { warn() {}, error() {} } };
    const buses = [createBus(options), createBus(options)] as const;
    const handler = vi.fn();
    const owned = () => buses.map((bus) => bus.health().groups[0]?.partitions.length);
    buses[0].group("g").on(V1, () => {});
    buses[1].group("g").on(V2, handler);
    for (const bus of buses) await bus.start();
    await vi.advanceTimersByTimeAsync(100);
    for (const id of "abcdef") await buses[1].publish(V2, { id, cents: 1 });
    await vi.advanceTimersByTimeAsync(599_000);
    expect([handler.mock.calls.length, owned()]).toEqual([6, [0, 2]]);
    await vi.advanceTimersByTimeAsync(2000);
    expect(owned()).toEqual([1, 1]);
    await Promise.all(buses.map((bus) => bus.stop()));
  });

  it("gets its own five minutes when a canary restarts, long after the old instance first met one", async () => {
    vi.useFakeTimers();
    onTestFinished(() => void vi.useRealTimers());
    const options = { transport: memory(), partitions: 1, logger: { warn() {}, error() {} } };
    const [old, canary] = [createBus(options), createBus(options)];
    const handler = vi.fn();
    old.group("g").on(V1, () => {});
    const group = canary.group("g").on(V2, handler);
    for (const bus of [old, canary]) await bus.start();
    await old.publish(V2, { id: "a", cents: 1 });
    await vi.advanceTimersByTimeAsync(360_000);
    await group.pause();
    await old.publish(V2, { id: "a", cents: 2 });
    await vi.advanceTimersByTimeAsync(30_000);
    await group.resume();
    await vi.advanceTimersByTimeAsync(1000);
    expect([handler.mock.calls.length, await old.deadLetters("g").count()]).toEqual([2, 0]);
    await Promise.all([old.stop(), canary.stop()]);
  });
});

it.each([
  [{ revision: 0 }, /integer of 1 or more/],
  [{ upcast: { 1: key } }, /at revision 1, but has upcasters from 1. Set "revision" to 2, or name/],
  [{ revision: 2, upcast: new Map([[1, key]]) as never }, /an object of functions/],
  [{ revision: 2, upcast: { 2: key } }, /the revision that it takes/],
  [{ revision: 4, upcast: { 1: key, 3: key } }, /none missing/],
  [{ revision: 2, upcast: { 1: "x" as never } }, /must be a function/],
])("defineEvent refuses %o", (options, message) => {
  expect(() => defineEvent("priced", options)).toThrow(message);
});

it("reads an envelope's revision, and refuses one of the wrong form", () => {
  const read = (datarevision: unknown) =>
    readEnvelope(JSON.stringify({ specversion: "1.0", id: "1", type: "t", source: "s", datarevision })).revision;
  expect([undefined, "2", 3].map(read)).toEqual([1, 2, 3]);
  for (const bad of ["0", -1, "1.5", "v2"]) expect(() => read(bad)).toThrow(/datarevision/);
});
