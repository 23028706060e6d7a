import { expect, it } from "vitest";
import { defineEvent } from "../../src/index.ts";
import { MemoryLog } from "../../src/transports/memory/driver.ts";
import { Line } from "./faulty-broker.ts";
import { refuse, ticking } from "./parking-rig.ts";
import { fail, Keyed, lettersOf, newBus, range, started, tick, useRig, Versioned, wait } from "./rig.ts";

useRig();

const applyTo = (seen: number[], n: number) => (n === (seen.at(-1) ?? 0) + 1 ? seen.push(n) : fail("too early"));
const gateOn = (seen: number[], gapTimeout: number) => ({
  currentVersion: () => seen.at(-1),
  firstVersion: 1,
  gapTimeout,
});

it("lets a lower version pass one that fails after a replay", async () => {
  const seen: number[] = [];
  let isBroken = true;
  const bus = await started((bus) => bus.group("g").on(Versioned, ({ n }) => (isBroken ? refuse() : applyTo(seen, n))));
  for (const n of [1, 3]) await bus.publish(Versioned, { key: "k", n });
  await tick(1000);
  isBroken = false;
  await ticking(bus.deadLetters("g").replay("all"));
  await tick(1000);
  await bus.publish(Versioned, { key: "k", n: 2 });
  await tick(10_000);
  expect(seen).toEqual([1, 2, 3]);
});

it("lets a lower version pass a failing one that has more than a window behind it", async () => {
  const seen: number[] = [];
  const bus = await started((bus) => bus.group("g").on(Versioned, ({ n }) => applyTo(seen, n)));
  await Promise.all(range(1100, 2).map((n) => bus.publish(Versioned, { key: "k", n })));
  await tick(2000);
  await bus.publish(Versioned, { key: "k", n: 1 });
  await tick(20_000);
  expect(seen).toEqual(range(1101, 1));
});

it("frees a key by its missing version when only the consumer defines the version", async () => {
  const Plain = defineEvent<{ key: string; n: number }>(Versioned.type, { key: ({ key }) => key });
  const seen: number[] = [];
  await started((bus) => bus.group("g").on(Versioned, ({ n }) => seen.push(n), gateOn(seen, 1000)));
  const publisher = newBus();
  for (const n of [1, 3]) await publisher.publish(Plain, { key: "k", n });
  await tick(5000);
  await publisher.publish(Plain, { key: "k", n: 2 });
  await tick(5000);
  expect(seen).toEqual([1, 2, 3]);
});

it("does not count the time that a key is parked as a wait for a version", async () => {
  const seen: number[] = [];
  const bus = await started((bus) =>
    bus
      .group("g")
      .on(Keyed, refuse)
      .on(Versioned, ({ n }) => seen.push(n), gateOn(seen, 30_000)),
  );
  for (const n of [1, 3]) await bus.publish(Versioned, { key: "k", n });
  await tick(1000);
  await bus.publish(Keyed, { key: "k", n: 0 });
  await tick(1000);
  await bus.publish(Versioned, { key: "k", n: 2 });
  await tick(120_000);
  await ticking(bus.deadLetters("g").drop("all"));
  await tick(5000);
  expect(seen).toEqual([1, 2, 3]);
});

it("does not give up on a version while its key's queue is unread", async () => {
  const seen: number[] = [];
  const bus = await started((bus) =>
    bus
      .group("g")
      .on(Keyed, ({ n }) => (n === 0 ? refuse() : wait(10)))
      .on(Versioned, ({ n }) => seen.push(n), gateOn(seen, 1000)),
  );
  await bus.publish(Keyed, { key: "k", n: 0 });
  await bus.publish(Versioned, { key: "k", n: 2 });
  await Promise.all(range(4000, 1).map((n) => bus.publish(Keyed, { key: "k", n })));
  await bus.publish(Versioned, { key: "k", n: 1 });
  await tick(5000);
  await ticking(bus.deadLetters("g").drop("all"));
  await tick(60_000);
  expect([seen, await lettersOf(bus)]).toEqual([[1, 2], []]);
});

it("repeats nothing of a batch that outlives its partition, and ends before an early version", async () => {
  const log = new MemoryLog();
  const seen: number[] = [];
  const join = async () => {
    const bus = newBus({ transport: new Line(log), partitions: 1 });
    const save = (steps: { n: number }[]) => wait(5000).then(() => seen.push(...steps.map(({ n }) => n)));
    bus.group("g").onBatch(Versioned, save, { size: 2, ...gateOn(seen, 60_000) });
    await ticking(bus.start());
    return bus;
  };
  const first = await join();
  await ticking(Promise.all([1, 3].map((n) => first.publish(Versioned, { key: "k", n }))));
  await tick(500);
  const second = await join();
  await ticking(first.stop());
  await ticking(second.publish(Versioned, { key: "k", n: 2 }));
  await tick(30_000);
  expect(seen).toEqual([1, 2, 3]);
});

it("lets no version pass a lower one that is unread in its key's queue", async () => {
  const seen: number[] = [];
  let isBroken = true;
  const handle = async ({ n }: { n: number }) => {
    if (isBroken) refuse();
    if (n === 5 && seen.length < 2) await wait(2000).then(() => fail("too early"));
    seen.push(n);
  };
  const bus = await started((bus) => bus.group("g").on(Versioned, handle));
  await bus.publish(Versioned, { key: "k", n: 5 });
  await tick(1000);
  isBroken = false;
  await ticking(bus.deadLetters("g").replay("all"));
  await bus.publish(Versioned, { key: "k", n: 3 });
  await tick(2500);
  await bus.publish(Versioned, { key: "k", n: 4 });
  await tick(20_000);
  expect(seen).toEqual([3, 4, 5]);
});
