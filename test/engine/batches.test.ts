import fc from "fast-check";
import { describe, expect, it, vi } from "vitest";
import { z } from "zod";
import { type BatchContext, type BatchOptions, type Bus, defineEvent, PermanentError } from "../../src/index.ts";
import { Progress } from "../../src/kit/log/consume/progress.ts";
import type { Step } from "../../src/testing/conformance/rig.ts";
import { MemoryLog } from "../../src/transports/memory/driver.ts";
import { Line } from "./faulty-broker.ts";
import {
  codes,
  fail,
  Keyed,
  keysNamed,
  Loose,
  lettersOf,
  newBus,
  publishSteps,
  range,
  refuses,
  started,
  statsOf,
  statusOf,
  tick,
  useRig,
  Versioned,
  wait,
} from "./rig.ts";

useRig();

const numbers = (steps: Step[]) => steps.map(({ n }) => n);

describe.each([
  { kind: "a hot key", event: Keyed },
  { kind: "no key", event: Loose },
])("with $kind", ({ event }) => {
  it("runs a full batch at once, and the rest after wait", async () => {
    const calls: number[][] = [];
    const bus = await started((bus) =>
      bus.group("g").onBatch(event, (steps) => calls.push(numbers(steps)), { size: 4, wait: 500 }),
    );
    await publishSteps(bus, ["a"], 10, event);
    await tick(499);
    expect(calls).toEqual([range(4, 1), range(4, 5)]);
    await tick(1);
    expect(calls.at(-1)).toEqual([9, 10]);
    expect((await statsOf(bus, "g")).backlog).toBe(0);
  });

  it("isolates a bad event in few calls, and spends only its attempts", async () => {
    const saved: number[] = [];
    const attempts = new Set<string>();
    const nacked: unknown[] = [];
    let calls = 0;
    const save = (steps: Step[], { events }: BatchContext<Step>) => {
      calls++;
      for (const { attempt, data } of events) if (attempt > 1) attempts.add(`${data.n}:${attempt}`);
      saved.push(...(numbers(steps).includes(37) ? fail() : numbers(steps)));
    };
    const options = {
      parkKeys: false,
      retry: { attempts: 3 },
      hooks: { onNack: ({ data }: { data: unknown }) => nacked.push((data as Step).n) },
    };
    const bus = await started((bus) => bus.group("g", options).onBatch(event, save));
    await publishSteps(bus, ["a"], 100, event);
    await tick(2000);
    expect(event === Keyed ? saved : saved.sort((a, b) => a - b)).toEqual(range(100, 1).filter((n) => n !== 37));
    expect([[...attempts], nacked]).toEqual([
      ["37:2", "37:3"],
      [37, 37, 37],
    ]);
    expect(await lettersOf(bus)).toMatchObject([{ event: { data: { n: 37 } }, attempts: 3 }]);
    expect(calls).toBeLessThan(20);
  });

  it("finishes its running batch at a stop, and repeats nothing", async () => {
    const saved: number[] = [];
    const define = (bus: Bus) =>
      bus
        .group("g", { concurrency: 1 })
        .onBatch(event, (steps) => wait(1000).then(() => saved.push(...numbers(steps))), { size: 5 });
    const first = await started(define);
    await publishSteps(first, ["a"], 20, event);
    await tick(500);
    await Promise.all([first.stop(), tick(600)]);
    expect(saved).toEqual(range(5, 1));
    await started(define);
    await tick(5000);
    expect(saved).toEqual(range(20, 1));
  });
});

it("gives each batch one slot, and never has a key in two", async () => {
  const running = new Set<Step[]>();
  let most = 0;
  const save = async (steps: Step[]) => {
    const taken = [...running].flat().map(({ key }) => key);
    if (steps.some(({ key }) => taken.includes(key))) throw new PermanentError("overlap");
    most = Math.max(most, running.add(steps).size);
    await wait(100);
    running.delete(steps);
  };
  const bus = await started((bus) => bus.group("g", { concurrency: 3 }).onBatch(Keyed, save, { size: 10 }));
  await publishSteps(bus, keysNamed(20), 15);
  await tick(1500);
  expect([most, statusOf(bus)?.handled, codes()]).toEqual([3, 300, []]);
});

it("keeps a key's order across a batch handler and a plain one", async () => {
  const calls: unknown[] = [];
  const bus = await started((bus) =>
    bus
      .group("g")
      .onBatch(Keyed, (steps) => calls.push(numbers(steps)))
      .on(Versioned, ({ n }) => calls.push(n)),
  );
  for (const n of range(5, 1)) void bus.publish(n === 3 ? Versioned : Keyed, { key: "a", n });
  await tick(200);
  expect(calls).toEqual([[1, 2], 3, [4, 5]]);
});

it("leaves out filtered, invalid and expired events, each at its turn", async () => {
  const calls: unknown[] = [];
  const Checked = defineEvent(Keyed.type, {
    schema: z.object({ key: z.string(), n: z.number().refine((n) => n !== 4) }),
  });
  const bus = await started((bus) =>
    bus
      .group("g", { parkKeys: false, fallback: (data) => calls.push(`fallback ${(data as Step).n}`) })
      .onBatch(Checked, (steps) => calls.push(numbers(steps)), { filter: async ({ data }) => data.n !== 2 }),
  );
  for (const n of range(9, 1)) void bus.publish(Keyed, { key: "a", n }, n === 7 ? { ttl: 1 } : {});
  await tick(500);
  expect(calls).toEqual([[1, 3], [5, 6], "fallback 7", [8, 9]]);
  expect(statusOf(bus)).toMatchObject({ handled: 6, filtered: 1, expired: 1, dead: 1 });
});

it("times a batch out, and finds the event that hangs", async () => {
  const save = (steps: Step[], { signal }: BatchContext) =>
    numbers(steps).includes(2) && new Promise((end) => signal.addEventListener("abort", end));
  const bus = await started((bus) =>
    bus.group("g", { timeout: 100, retry: { attempts: 1 } }).onBatch(Keyed, save, { size: 4 }),
  );
  await publishSteps(bus, ["a"], 4);
  await tick(1000);
  expect(await lettersOf(bus)).toMatchObject([
    { event: { data: { n: 2 } }, error: { code: "HANDLER_TIMEOUT" }, behind: 2 },
  ]);
  expect(statusOf(bus)?.handled).toBe(1);
});

it("aborts a batch whose partitions are lost, and acks none of it", async () => {
  const log = new MemoryLog();
  const line = new Line(log);
  const signals: AbortSignal[] = [];
  const saved: Step[] = [];
  const hang = (_: Step[], { signal }: BatchContext) =>
    signals.push(signal) && new Promise((end) => signal.addEventListener("abort", end));
  const first = await started((bus) => bus.group("g").onBatch(Keyed, hang), { transport: line });
  await publishSteps(first, keysNamed(10), 2);
  await tick(100);
  line.cut();
  await started((bus) => bus.group("g").onBatch(Keyed, (steps) => saved.push(...steps)), { transport: new Line(log) });
  await tick(10_000);
  expect(signals.map(({ reason }) => reason.code)).toEqual(["OWNERSHIP_LOST"]);
  expect([statusOf(first)?.handled, saved.length]).toEqual([0, 20]);
});

it("rides out an outage behind the breaker, and then batches again", async () => {
  let down = true;
  const sizes: number[] = [];
  const bus = await started((bus) =>
    bus
      .group("g", { retry: { attempts: 10 } })
      .onBatch(Keyed, (steps) => (down ? fail() : sizes.push(steps.length)), { size: 10 }),
  );
  await publishSteps(bus, keysNamed(15), 30);
  await tick(120_000);
  expect(statusOf(bus)?.breaker).toBe("open");
  down = false;
  await tick(5000);
  expect(statusOf(bus)).toMatchObject({ breaker: "closed", handled: 450, dead: 0 });
  expect(Math.max(...sizes)).toBe(10);
});

it("reads no more unkeyed events than its slots can take", async () => {
  let elsewhere = 0;
  const slow = await started((bus) =>
    bus.group("g", { concurrency: 2 }).onBatch(Loose, () => wait(5000), { size: 10 }),
  );
  await publishSteps(slow, ["a"], 200, Loose);
  await tick(100);
  await started((bus) => bus.group("g").on(Loose, () => elsewhere++));
  await tick(100);
  expect(elsewhere).toBe(180);
});

it("runs batch middleware around each call, and carries each event's correlation on", async () => {
  const seen: unknown[] = [];
  const bus = await started(
    (bus) => {
      bus.group("g").onBatch(Keyed, (_, { events }) => Promise.all(events.map((ctx) => ctx.publish(Loose, ctx.data))));
      bus.group("next").on(Loose, () => {});
    },
    {
      middleware: {
        handle: (ctx) => seen.push(ctx.causationId),
        handleBatch: ({ events }, next) => seen.push(events.length) && next(),
      },
    },
  );
  for (const id of ["x", "y"]) void bus.publish(Keyed, { key: "a", n: 1 }, { id });
  await tick(100);
  expect(seen).toEqual([2, "x", "y"]);
});

describe("with the version gate", () => {
  async function gated(options: BatchOptions<Step> = {}, after = (_: Step[]): unknown => 0) {
    const stored = new Map<string, number>();
    const calls: string[] = [];
    const reads: string[] = [];
    const currentVersion = async (key: string) => (reads.push(key) ? stored.get(key) : 0);
    const save = (steps: Step[]) => {
      calls.push(steps.map(({ key, n }) => key + n).join(" "));
      for (const { key, n } of steps) if (n > (stored.get(key) ?? 0)) stored.set(key, n);
      return after(steps);
    };
    const define = (bus: Bus) =>
      bus.group("g").onBatch(Versioned, save, { currentVersion, firstVersion: 1, ...options });
    const bus = await started(define);
    const publish = (key: string, versions: number[]) => {
      for (const n of versions) void bus.publish(Versioned, { key, n });
    };
    return { bus, define, stored, calls, reads, publish };
  }

  it("reads each key's version once, and leaves duplicates out", async () => {
    const { bus, stored, calls, reads, publish } = await gated();
    stored.set("a", 2);
    publish("a", [1, 2, 3, 3, 4, 2, 5]);
    await tick(10);
    publish("b", [1, 2, 1]);
    await tick(100);
    expect([calls, reads]).toEqual([["a3 a4 a5 b1 b2"], ["a", "b"]]);
    expect(statusOf(bus)).toMatchObject({ handled: 5, duplicates: 5 });
  });

  it("holds early versions without waiting for a batch each time, and gives up on a gap", async () => {
    const { bus, calls, publish } = await gated({ wait: 1000, gapTimeout: 5000 });
    publish("a", [...range(40, 2), 1, 43]);
    await tick(1100);
    expect(calls.join(" ").split(" ")).toEqual(range(41, 1).map((n) => `a${n}`));
    await tick(6000);
    expect(await lettersOf(bus)).toMatchObject([{ reason: "version-gap", event: { version: 43 } }]);
  });

  it("reads past more early versions than a window holds", async () => {
    const { bus, calls, publish } = await gated();
    publish("a", [...range(1500, 2), 1]);
    await tick(10_000);
    expect(calls.join(" ").split(" ")).toEqual(range(1501, 1).map((n) => `a${n}`));
    expect(statusOf(bus)?.dead).toBe(0);
  });

  it("handles shuffled and repeated versions once each, in order", async () => {
    const versions = fc.shuffledSubarray([...range(12, 1), ...range(12, 1)], { minLength: 24 });
    const { calls, publish } = await gated({ size: 7 });
    const samples = fc.sample(versions, { seed: 1, numRuns: 30 });
    for (const [index, sample] of samples.entries()) publish(`k${index}.`, sample);
    await tick(5000);
    const seen = calls.join(" ").split(" ");
    for (const key of samples.map((_, index) => `k${index}.`)) {
      expect(seen.filter((name) => name.startsWith(key))).toEqual(range(12, 1).map((n) => key + n));
    }
  });

  it("with skipGaps, leaves out what an earlier event of the batch has overtaken", async () => {
    const { calls, publish } = await gated({ skipGaps: true });
    publish("a", [2, 7, 5, 9]);
    await tick(100);
    expect(calls).toEqual(["a2 a7 a9"]);
  });

  it("runs a batch again that saved and then failed", async () => {
    const { calls, publish } = await gated({}, (steps) => steps.length > 2 && fail());
    publish("a", [1, 2, 3, 4]);
    await tick(100);
    expect(calls).toEqual(["a1 a2 a3 a4", "a1 a2", "a3 a4"]);
  });

  it("keeps an early version behind the parts of a batch that saved and failed", async () => {
    const { calls, publish } = await gated({}, (steps) => steps.length > 1 && fail());
    publish("a", [3]);
    await tick(1000);
    publish("a", [1, 2]);
    await tick(1000);
    expect(calls).toEqual(["a1 a2", "a1", "a2", "a3"]);
  });

  it.each([
    { readsToFailed: true, first: ["a1", "a2", "a3"] },
    { readsToFailed: false, first: ["a3", "a4", "a5"] },
  ])(
    "has the next owner rerun such a batch before early versions, or not at all: %o",
    async ({ readsToFailed, first }) => {
      // A first read can end before the events that failed, if they do not fit the window.
      if (!readsToFailed) vi.spyOn(Progress.prototype, "lastFailed").mockReturnValue(0);
      const early = 200;
      let broken = true;
      const { bus, define, calls, publish } = await gated({ size: 2 }, () => broken && fail());
      publish("a", range(early, 3));
      await tick(1000);
      publish("a", [1, 2]);
      await tick(1000);
      await bus.stop();
      broken = false;
      calls.length = 0;
      await started(define);
      await tick(1000);
      const seen = calls.join(" ").split(" ");
      expect(seen.slice(0, 3)).toEqual(first);
      expect(seen).toEqual(range(seen.length, early + 3 - seen.length).map((n) => `a${n}`));
    },
  );

  it("has the next owner rerun every version of a batch that saved and failed", async () => {
    const { bus, define, calls, publish } = await gated(
      {},
      (steps) => steps.length > 1 && wait(500).then(() => fail()),
    );
    publish("a", [1, 2, 3]);
    await tick(100);
    await Promise.all([bus.stop(), tick(1000)]);
    await started(define);
    await tick(1000);
    expect(calls).toEqual(["a1 a2 a3", "a1", "a2", "a3"]);
  });

  it("runs on through what was stored after such a batch, and then drops duplicates again", async () => {
    const { bus, define, stored, calls, publish } = await gated(
      {},
      () => calls.length === 1 && wait(500).then(() => fail()),
    );
    publish("a", [1, 2]);
    await tick(100);
    publish("a", [1, 3, 4, 3, 5, 4]);
    await Promise.all([bus.stop(), tick(1000)]);
    // As after a crash that lost the acks of 1 to 4.
    stored.set("a", 4);
    await started(define);
    await tick(1000);
    expect(calls).toEqual(["a1 a2", "a1", "a2", "a3 a4 a5"]);
  });

  it("does not rerun an old duplicate whose only failure was in currentVersion", async () => {
    let isDown = true;
    const { bus, define, calls, publish } = await gated({ currentVersion: () => (isDown ? fail() : 5) });
    publish("a", [2]);
    await tick(100);
    await Promise.all([bus.stop(), tick(1000)]);
    isDown = false;
    const next = await started(define);
    await tick(1000);
    expect([calls, statusOf(next)?.duplicates]).toEqual([[], 1]);
  });
});

it.each([Keyed, Loose])("gives every instance of a broadcast group all of $type, less a bad event", async (event) => {
  const copies: number[][][] = [[], []];
  for (const calls of copies) {
    const save = (steps: Step[]) => (numbers(steps).includes(7) ? fail() : calls.push(numbers(steps)));
    await started((bus) =>
      bus.group("g", { broadcast: true, retry: { attempts: 2 } }).onBatch(event, save, { size: 4 }),
    );
  }
  await publishSteps(newBus(), ["a"], 12, event);
  await tick(2000);
  for (const calls of copies) {
    const saved = event === Keyed ? calls.flat() : calls.flat().sort((a, b) => a - b);
    expect([calls[0], saved]).toEqual([range(4, 1), range(12, 1).filter((n) => n !== 7)]);
  }
});

it("isolates an event that kills its instance, and handles its batch mates", async () => {
  const log = new MemoryLog();
  const saved = new Set<string>();
  const observer = newBus({ transport: new Line(log), partitions: 2 });
  await publishSteps(observer, keysNamed(8), 5);
  let deaths = 0;
  for (let instances = 0; instances === deaths && instances < 20; instances++) {
    const transport = new Line(log);
    let dead = false;
    const save = async (steps: Step[]) => {
      const names = steps.map(({ key, n }) => `${key}.${n}`);
      await wait(names.includes("k3.2") ? 5 : 10);
      if (dead) return;
      if (!names.includes("k3.2")) return names.map((name) => saved.add(name));
      dead = true;
      deaths++;
      transport.cut();
    };
    await started((bus) => bus.group("g", { from: "beginning" }).onBatch(Keyed, save), { transport });
    await tick(75_000);
  }
  expect(await lettersOf(observer)).toMatchObject([{ reason: "crashed", event: { data: { key: "k3", n: 2 } } }]);
  expect([deaths, saved.size]).toEqual([5, 36]);
});

it("batches the events of a crash again once they are no longer watched", async () => {
  const log = new MemoryLog();
  await publishSteps(newBus({ transport: new Line(log), partitions: 1 }), ["a"], 30);
  const sizes: number[] = [];
  for (const dies of [true, true, false]) {
    const transport = new Line(log);
    const handler = (steps: Step[]) => (dies ? transport.cut() : wait(2000).then(() => sizes.push(steps.length)));
    await started((bus) => bus.group("g", { from: "beginning" }).onBatch(Keyed, handler), { transport });
    await tick(30_000);
  }
  expect(sizes).toEqual([1, 1, 1, 1, 26]);
});

it("refuses at once what a batch cannot honour", async () => {
  const noop = () => {};
  const cases: [() => unknown, RegExp][] = [
    [() => newBus().group("g", { ack: "manual" }).onBatch(Keyed, noop), /manual/],
    [
      () =>
        newBus()
          .group("g")
          .onBatch(Versioned, noop, { currentVersion: () => 1 }),
      /firstVersion/,
    ],
    [
      () =>
        newBus({ middleware: { handle: noop } })
          .group("g")
          .onBatch(Keyed, noop),
      /handleBatch/,
    ],
    [() => newBus().group("g").onBatch(Keyed, noop, { size: 0 }), /size/],
  ];
  for (const [call, message] of cases) await refuses(call, "INVALID_OPTION", message);
  await refuses(() => newBus().group("g").on(Keyed, noop).onBatch(Keyed, noop), "INVALID_STATE");
});

it("reports every key of a hung batch as stuck", async () => {
  const bus = await started((bus) => bus.group("g").onBatch(Keyed, () => wait(20_000), { size: 6, wait: 500 }));
  await publishSteps(bus, ["a", "b", "c"], 2);
  await tick(16_000);
  const stuck = (await bus.stats()).groups[0]?.reports[0]?.stuck ?? [];
  expect(stuck.map(({ key, state, behind }) => [key, state, behind]).sort()).toEqual(
    ["a", "b", "c"].map((key) => [key, "running", 1]),
  );
});
