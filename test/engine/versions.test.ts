import { expect, it } from "vitest";
import type { Bus, Context, GroupOptions, HandlerOptions } from "../../src/index.ts";
import { MemoryLog } from "../../src/transports/memory/driver.ts";
import { Line } from "./faulty-broker.ts";
import {
  fail,
  forever,
  lettersOf,
  newBus,
  publishSteps,
  range,
  started,
  statsOf,
  statusOf,
  tick,
  useRig,
  Versioned,
} from "./rig.ts";

useRig();

/** A group that saves each version, and then runs `afterSave`. */
async function gated(options: HandlerOptions = {}, afterSave = (_: Context) => {}, group: GroupOptions = {}) {
  const stored = new Map<string, number>();
  const seen: number[] = [];
  const bus = await started((bus) =>
    bus.group("g", group).on(
      Versioned,
      ({ key, n }, ctx) => {
        seen.push(n);
        stored.set(key, n);
        afterSave(ctx);
      },
      { currentVersion: async (key) => stored.get(key) ?? null, firstVersion: 1, ...options },
    ),
  );
  const publish = async (...versions: number[]) => {
    await Promise.all(versions.map((n) => bus.publish(Versioned, { key: "a", n })));
    await tick();
  };
  return { bus, stored, seen, publish };
}

it("handles the next version, and acks equal and older ones as duplicates", async () => {
  const { bus, seen, publish } = await gated();
  await publish(1, 1, 2, 1, 2, 3);
  expect(seen).toEqual([1, 2, 3]);
  expect(statusOf(bus)).toMatchObject({ handled: 3, duplicates: 3 });
  expect(await statsOf(bus, "g")).toMatchObject({ backlog: 0 });
});

it("starts an unknown entity at firstVersion, and tells a stored 0 from none", async () => {
  const { seen, publish } = await gated({ firstVersion: 0 });
  await publish(1, 0, 0);
  expect(seen).toEqual([0, 1]);
});

it("holds early versions with no attempt spent, and runs them the moment that they are next", async () => {
  const { bus, seen, publish } = await gated();
  await publish(4, 2, 3, 3);
  await tick(50_000);
  expect(statusOf(bus)).toMatchObject({ waiting: 4, running: 0, failed: 0 });
  await publish(1);
  expect(seen).toEqual([1, 2, 3, 4]);
  expect(statusOf(bus)).toMatchObject({ waiting: 0, duplicates: 1 });
});

it.each([
  ["a group", {}],
  ["one slot", { concurrency: 1 }],
])("sorts out more early versions than a window holds, in %s", async (_, group) => {
  const { seen, publish } = await gated({}, undefined, group);
  await publish(...range(1500, 1).reverse());
  await tick(5000);
  expect(seen).toEqual(range(1500, 1));
});

it("runs a retry again, though its first attempt saved", async () => {
  const { seen, publish } = await gated({}, ({ attempt }) => attempt === 1 && fail());
  await publish(1, 2);
  await tick(1000);
  expect(seen).toEqual([1, 1, 2, 2]);
});

it("runs such a retry on the next instance too", async () => {
  const { bus, stored, publish } = await gated({}, () => fail());
  await publish(1);
  await bus.stop();
  const attempts: number[] = [];
  const gate = { currentVersion: (key: string) => stored.get(key), firstVersion: 1 };
  await started((bus) => bus.group("g").on(Versioned, (_, ctx) => attempts.push(ctx.attempt), gate));
  expect(attempts).toEqual([2]);
});

it("makes a dead letter that names the missing version after 60 s, which a replay then applies", async () => {
  const { bus, seen, publish } = await gated();
  await publish(1, 3);
  await tick(59_999);
  expect(await lettersOf(bus)).toEqual([]);
  await tick(2);
  expect(await lettersOf(bus)).toMatchObject([
    { reason: "version-gap", event: { version: 3 }, error: { message: expect.stringContaining("missing version 2") } },
  ]);
  await publish(2);
  await bus.deadLetters("g").replay("all");
  await tick();
  expect(seen).toEqual([1, 2, 3]);
});

it("looks again at gapTimeout, in case another writer has closed the gap", async () => {
  const { stored, seen, publish } = await gated({ gapTimeout: 500 });
  await publish(3);
  stored.set("a", 2);
  await tick(501);
  expect(seen).toEqual([3]);
});

it("hands held versions to the next instance", async () => {
  const { bus, publish } = await gated();
  await publish(3, 2);
  await bus.stop();
  const next = await gated();
  await next.publish(1);
  expect(next.seen).toEqual([1, 2, 3]);
});

it("handles any newer version at once with skipGaps", async () => {
  const { seen, publish } = await gated({ skipGaps: true, firstVersion: undefined });
  await publish(3, 7, 5, 7, 8);
  expect(seen).toEqual([3, 7, 8]);
});

it.each([
  ["throws", () => fail("database down"), /database down/],
  ["gives a string", () => "1" as never, /return an integer/],
])("fails the attempt when currentVersion %s", async (_, currentVersion, message) => {
  const { bus, seen, publish } = await gated({ currentVersion }, undefined, { retry: { attempts: 2 } });
  await publish(1);
  await tick(1000);
  expect(seen).toEqual([]);
  expect(await lettersOf(bus)).toMatchObject([{ attempts: 2, error: { message: expect.stringMatching(message) } }]);
});

it("converges without the gate when the handler throws on an early version", async () => {
  const seen: number[] = [];
  const bus = await started((bus) =>
    bus.group("g").on(Versioned, ({ n }) => (n === seen.length + 1 ? seen.push(n) : fail())),
  );
  for (const n of [4, 2, 5, 3, 1, 6]) await bus.publish(Versioned, { key: "a", n }).then(() => tick(10));
  await tick(2000);
  expect(seen).toEqual([1, 2, 3, 4, 5, 6]);
});

it("keeps an early version behind the retry of one that saved and failed, when a duplicate goes past", async () => {
  const { seen, publish } = await gated({}, ({ version, attempt }) => version === 2 && attempt === 1 && fail());
  await publish(1, 3, 2, 1);
  await tick(1000);
  expect(seen).toEqual([1, 2, 2, 3]);
});

it.each([1, 200])("has the next instance run such a retry before %i early versions", async (early) => {
  const { bus, stored, publish } = await gated({}, ({ version }) => version === 2 && fail());
  await publish(...range(early, 3), 1, 2);
  await bus.stop();
  const seen: number[] = [];
  const gate = { currentVersion: (key: string) => stored.get(key), firstVersion: 1 };
  await started((bus) => bus.group("g").on(Versioned, ({ key, n }) => stored.set(key, n) && seen.push(n), gate));
  await tick(1000);
  expect(seen).toEqual(range(early + 1, 2));
});

it.each(["on", "onBatch"] as const)(
  "%s: reruns versions that were saved when a stop cut them short",
  async (method) => {
    let stored = 0;
    const finished: number[] = [];
    const define = (hangs: boolean) => (bus: Bus) => {
      const handle = (steps: { n: number }[]) => {
        for (const { n } of steps) stored = Math.max(stored, n);
        return hangs ? forever() : finished.push(...steps.map(({ n }) => n));
      };
      const gate = { currentVersion: () => stored, firstVersion: 1 };
      if (method === "on") bus.group("g").on(Versioned, (step) => handle([step]), gate);
      else bus.group("g").onBatch(Versioned, handle, gate);
    };
    const bus = await started(define(true));
    await Promise.all([1, 2].map((n) => bus.publish(Versioned, { key: "a", n })));
    await tick(100);
    await Promise.all([bus.stop(), tick(25_000)]);
    await started(define(false));
    await tick(1000);
    expect(finished).toEqual([1, 2]);
  },
);

it.each([
  ["on", [3, 4]],
  ["onBatch", [1, 2, 3, 4]],
] as const)("reruns what %s had saved when its process died, and still drops repeats", async (method, expected) => {
  const log = new MemoryLog();
  const publisher = newBus({ transport: new Line(log) });
  await publishSteps(publisher, ["a"], 3, Versioned);
  let stored = 0;
  const seen: number[] = [];
  const launch = (transport: Line, dies: boolean) => {
    const handler = (steps) => {
      for (const { n } of [steps].flat()) seen.push(n);
      stored = seen.at(-1);
      if (dies && stored === 3) transport.cut();
      return dies && stored === 3 && forever();
    };
    const gate = { currentVersion: () => stored, firstVersion: 1 };
    return started((bus) => bus.group("g", { from: "beginning" })[method](Versioned, handler, gate), { transport });
  };
  await launch(new Line(log), true);
  await tick(1000);
  expect(seen.splice(0)).toEqual([1, 2, 3]);
  for (const n of [3, 2, 4, 4]) await publisher.publish(Versioned, { key: "a", n });
  await launch(new Line(log), false);
  await tick(10_000);
  expect(seen).toEqual(expected);
});
