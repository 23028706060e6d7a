import { expect, it, vi } from "vitest";
import { defineEvent, type GroupOptions } from "../../src/index.ts";
import { MemoryRouteLog } from "../../src/transports/memory/consume/partition.ts";
import { Keyed, keysNamed, newBus, publishSteps, statusOf, tick, useRig, wait } from "./rig.ts";

useRig();

/** A group, with the size of each read of a partition. */
function watchedGroup(options: GroupOptions = {}, latency = 0) {
  const { open } = MemoryRouteLog.prototype;
  const reads: number[] = [];
  vi.spyOn(MemoryRouteLog.prototype, "open").mockImplementation(async function (this: MemoryRouteLog, after, stop) {
    const reader = await open.call(this, after, stop);
    return {
      close: () => reader.close(),
      async read(room) {
        const entries = await reader.read(room);
        reads.push(entries.length);
        if (latency) await wait(latency);
        return entries;
      },
    };
  });
  const bus = newBus();
  return { bus, group: bus.group("g", { from: "beginning", ...options }), reads };
}

it("reads little ahead of slow handlers, so that many groups fit in one process", async () => {
  const { bus, group, reads } = watchedGroup();
  group.on(Keyed, () => wait(100));
  await publishSteps(bus, keysNamed(2000), 4);
  await bus.start();
  for (let second = 1; second <= 3; second++) {
    await tick(1000);
    const { handled } = statusOf(bus);
    expect(handled).toBe(second * 320);
    expect(reads.reduce((sum, size) => sum + size) - handled).toBeLessThan(300);
  }
});

it("reads in large lots for fast handlers", async () => {
  const { bus, group, reads } = watchedGroup();
  group.on(Keyed, () => {});
  await publishSteps(bus, keysNamed(2), 4000);
  await bus.start();
  await tick(100);
  expect(statusOf(bus).handled).toBe(8000);
  expect(reads.length).toBeLessThan(200);
});

it("reads in large lots past the types that a group does not hear", async () => {
  const { bus, group, reads } = watchedGroup();
  group.on(Keyed, () => {});
  const Other = defineEvent("other");
  await Promise.all(Array.from({ length: 4000 }, () => bus.publish(Other, {}, { key: "a" })));
  await bus.publish(Keyed, { key: "a", n: 1 });
  await bus.start();
  await tick(100);
  expect(statusOf(bus).handled).toBe(1);
  expect(reads.length).toBeLessThan(30);
});

it("reads enough to fill each batch of a slow handler", async () => {
  const { bus, group } = watchedGroup({ concurrency: 1 });
  const sizes: number[] = [];
  group.onBatch(Keyed, (items) => wait(1000).then(() => sizes.push(items.length)), { size: 1000, wait: 10 });
  await publishSteps(bus, keysNamed(2000), 4);
  await bus.start();
  await tick(4500);
  expect(sizes).toEqual([1000, 1000, 1000, 1000]);
});

it("reads less far ahead for each group when many are busy", async () => {
  const { bus, group, reads } = watchedGroup({ concurrency: 8 });
  const others = keysNamed(7).map((name) => bus.group(name, { from: "beginning", concurrency: 8 }));
  for (const each of [group, ...others]) each.on(Keyed, () => wait(1));
  await publishSteps(bus, keysNamed(1500), 2);
  await bus.start();
  await tick(200);
  const handled = bus.health().groups.reduce((sum, status) => sum + status.handled, 0);
  expect(handled).toBe(12_800);
  expect(reads.reduce((sum, size) => sum + size) - handled).toBeLessThan(4000);
});

it("lets a group with one hot key catch up beside a far busier one, on a distant broker", async () => {
  const { bus, group } = watchedGroup({}, 50);
  const Other = defineEvent("other");
  group.on(Keyed, () => {});
  bus.group("busy", { from: "beginning", concurrency: 512 }).on(Other, () => {});
  await publishSteps(bus, ["hot"], 2000);
  await Promise.all(Array.from({ length: 45_000 }, (_, n) => bus.publish(Other, {}, { key: `k${n}` })));
  await bus.start();
  await tick(700);
  expect(statusOf(bus).handled).toBeGreaterThan(500);
});
