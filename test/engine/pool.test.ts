import { setImmediate as nextTurn } from "node:timers/promises";
import { afterEach, expect, it, vi } from "vitest";
import { Pool } from "../../src/consume/schedule/pool.ts";
import { ReadyQueue } from "../../src/consume/schedule/ready-queue.ts";
import { latch } from "../../src/testing/conformance/rig.ts";

function startsOf(size: number, ages: Record<string, number>) {
  vi.useFakeTimers({ toFake: ["performance"] });
  const queue = new ReadyQueue(size);
  for (const [name, age] of Object.entries(ages)) queue.add({ name, lane: {}, readAt: performance.now() - age });
  return Object.keys(ages).map(() => queue.take(performance.now()).name);
}

afterEach(() => vi.useRealTimers());

it("lets keys that have fallen behind go first at every other start, on a quarter of the slots", () => {
  const ages = { a: 0, b: 1, late1: 1000, late2: 1000, late3: 1000, c: 0 };
  expect(startsOf(8, ages)).toEqual(["late1", "a", "late2", "b", "late3", "c"]);
});

it("keeps to strict turns with fewer than four slots", () => {
  expect(startsOf(3, { a: 0, b: 0, late: 1000 })).toEqual(["a", "b", "late"]);
});

it("sleeps while a lease's renewal is late, and starts the job when it comes", async () => {
  const renewed = latch();
  let late: Promise<void> | undefined = renewed.opened;
  const job = { route: { claim: { renewal: () => late } }, readAt: 0 };
  const taken: unknown[] = [];
  const pool = new Pool(1, () => taken.push(pool.take()));
  pool.ready.add(job);
  expect(pool.take()).toBeUndefined();
  for (let turn = 0; turn < 5; turn++) await nextTurn();
  expect(taken).toEqual([]);
  late = undefined;
  renewed.open();
  await nextTurn();
  expect(taken[0]).toBe(job);
});
