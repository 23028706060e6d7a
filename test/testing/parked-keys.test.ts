import { describe, expect, it, onTestFinished } from "vitest";
import { defineEvent, type GroupOptions, PermanentError } from "../../src/index.ts";
import { createTestBus } from "../../src/testing/index.ts";
import { fail, Keyed, keysNamed, Loose, publishSteps, range, Versioned } from "../engine/rig.ts";

const DAY = 86_400_000;

function testBus() {
  const bus = createTestBus({ now: 0, partitions: 1 });
  onTestFinished(() => bus.stop());
  return Object.assign(bus, {
    letters: bus.deadLetters("g"),
    stepsOf: (key: string) => bus.handled<{ n: number }>().flatMap((event) => (event.key === key ? event.data.n : [])),
    summary: async () => (await bus.stats()).groups[0],
  });
}

/** Step 2 of every key but "ok" is a dead letter while `broken`. */
async function parked(keys: string[], steps: number) {
  const bus = testBus();
  const state = { broken: true };
  bus.group("g").on(Keyed, ({ key, n }) => {
    if (state.broken && n === 2 && key !== "ok") throw new PermanentError("no");
  });
  await bus.start();
  await publishSteps(bus, keys, steps);
  await bus.settled();
  return { bus, state };
}

describe("a parked key, with the clock standing still", () => {
  it.each([5, 5000])("shows with its %i events, and runs them in order after a replay", async (steps) => {
    const { bus, state } = await parked(["a", "ok"], steps);
    expect([bus.stepsOf("a"), bus.stepsOf("ok")]).toEqual([[1], range(steps, 1)]);
    expect(await bus.letters.list()).toMatchObject([{ event: { key: "a" }, parked: true, behind: steps - 2 }]);
    expect(await bus.summary()).toMatchObject({ backlog: 0, parked: { keys: 1, events: steps - 2 } });

    state.broken = false;
    await bus.letters.replay({ key: "a" });
    await bus.settled();
    expect(bus.stepsOf("a")).toEqual(range(steps, 1));
    expect(await bus.summary()).toMatchObject({ dead: 0, parked: { keys: 0, events: 0 } });
    expect(bus.clock.now()).toBe(0);
  });

  it("stays parked if its replay fails, and goes on after a drop", async () => {
    const { bus } = await parked(["a"], 4);
    await bus.letters.replay("all");
    await bus.publish(Keyed, { key: "a", n: 5 });
    await bus.settled();
    expect(await bus.letters.list()).toMatchObject([{ parked: true, behind: 3 }]);
    await bus.letters.drop("all");
    await bus.publish(Keyed, { key: "a", n: 6 });
    await bus.settled();
    expect(bus.stepsOf("a")).toEqual([1, 3, 4, 5, 6]);
    expect([bus.published().length, bus.deadLettered().length]).toEqual([6, 2]);
  });

  it("is one of a thousand that are parked and freed at once", async () => {
    const { bus, state } = await parked(keysNamed(1000), 3);
    expect((await bus.summary())?.parked).toEqual({ keys: 1000, events: 1000 });
    state.broken = false;
    await bus.letters.replay("all");
    await bus.settled();
    expect(bus.handled()).toHaveLength(3000);
  });

  it("is told from other letters, and counted in a snapshot and in what a drop frees", async () => {
    const bus = testBus();
    bus.group("g").on("step.*", () => Promise.reject(new PermanentError("no")));
    await bus.start();
    await Promise.all([publishSteps(bus, ["a"], 2), publishSteps(bus, ["b"], 4), publishSteps(bus, ["c"], 1, Loose)]);
    await bus.settled();
    const { letters } = bus;
    expect([await letters.count({ parked: true }), await letters.count({ parked: false })]).toEqual([2, 1]);
    expect(await letters.count({ parked: true, key: "b" })).toBe(1);
    const { asOf, ...all } = await letters.snapshot();
    expect(all).toEqual({ count: 3, parked: { keys: 2, events: 4 } });
    await publishSteps(bus, ["late"], 2);
    await bus.settled();
    expect(await letters.snapshot({ asOf })).toMatchObject(all);
    expect(await letters.snapshot({ key: "b" })).toMatchObject({ count: 1, parked: { keys: 1, events: 3 } });
    const progress: unknown[] = [];
    await letters.drop({ asOf }, { onProgress: (...report) => progress.push(report) });
    expect(progress).toEqual([[3, { keys: 2, events: 4 }]]);
    await expect(letters.list({ parked: "yes" as never })).rejects.toMatchObject({ code: "INVALID_OPTION" });
  });
});

describe("a parked key, as the clock moves", () => {
  it("stays parked for ten years with no work on the way, and can then be freed", async () => {
    const { bus, state } = await parked(["a"], 4);
    await bus.clock.advance(3650 * DAY);
    expect(await bus.letters.list()).toMatchObject([{ parked: true, behind: 2 }]);
    state.broken = false;
    await bus.letters.replay("all");
    await bus.settled();
    expect(bus.stepsOf("a")).toEqual([1, 2, 3, 4]);
  });

  it("parks after its last retry, and catches up with no pause between its events", async () => {
    const bus = testBus();
    const times: number[] = [];
    bus.group("g", { retry: { attempts: 3, delay: () => 1000 } }).on(Keyed, ({ n }) => {
      if (n === 1) fail();
      times.push(bus.clock.now());
      return bus.clock.sleep(100);
    });
    await bus.start();
    await publishSteps(bus, ["a"], 4);
    await bus.clock.advance(2000);
    expect(await bus.letters.list()).toMatchObject([{ attempts: 3, behind: 3 }]);
    await bus.letters.drop("all");
    await bus.publish(Keyed, { key: "a", n: 5 });
    await bus.clock.advance(400);
    expect([times, bus.stepsOf("a")]).toEqual([range(4).map((n) => 2000 + 100 * n), [2, 3, 4, 5]]);
  });

  it("is freed by the version that it waited for", async () => {
    const bus = testBus();
    const currentVersion = (key: string) => bus.stepsOf(key).at(-1);
    bus.group("g").on(Versioned, () => {}, { currentVersion, firstVersion: 1 });
    await bus.start();
    for (const n of [2, 3]) await bus.publish(Versioned, { key: "a", n });
    await bus.clock.advance(60_000);
    expect(await bus.letters.list()).toMatchObject([{ reason: "version-gap", parked: true, behind: 1 }]);
    await bus.publish(Versioned, { key: "a", n: 1 });
    await bus.settled();
    expect([bus.stepsOf("a"), await bus.letters.count()]).toEqual([[1, 2, 3], 0]);
  });
});

describe.each([
  { count: 1100, size: 1 },
  { count: 21, size: 100_000 },
])("$count events of $size bytes behind a failing one", ({ count, size }) => {
  const Padded = defineEvent<{ key: string; n: number; pad?: string }>("padded", { key: ({ key }) => key });

  async function failing(options: GroupOptions = {}) {
    const bus = createTestBus({ now: 0 });
    onTestFinished(() => bus.stop());
    const state = { broken: true };
    bus.group("g", options).on(Padded, ({ key }) => state.broken && key === "bad" && fail());
    await bus.start();
    await Promise.all(range(count).map((n) => bus.publish(Padded, { key: "bad", n, pad: "x".repeat(size) })));
    await bus.settled();
    return { bus, state };
  }

  it.each([{}, { broadcast: true }])(
    "hold up no other key for over 3 s, and catch up in order: %j",
    async (options) => {
      const { bus, state } = await failing(options);
      // Some of them share its partition.
      await Promise.all(keysNamed(100).map((key) => bus.publish(Padded, { key, n: 0 })));
      await bus.clock.advance(3000);
      expect(bus.handled()).toHaveLength(100);
      state.broken = false;
      await bus.clock.advance(60_000);
      expect(bus.handled(Padded).flatMap(({ data }) => (data.key === "bad" ? data.n : []))).toEqual(range(count));
    },
  );
});
