import { afterEach, expect, it, vi } from "vitest";
import type { Job } from "../../src/consume/job.ts";
import { Pool } from "../../src/consume/pool.ts";

function startsOf(size: number, ages: Record<string, number>) {
  vi.useFakeTimers({ toFake: ["performance"] });
  const started: string[] = [];
  const names = new Map<Job, string>();
  const pool = new Pool(
    size,
    (job) => void started.push(names.get(job) as string),
    () => {},
    undefined,
  );
  for (const [name, age] of Object.entries(ages)) {
    const job = { lane: {}, readAt: performance.now() - age, route: { busy: 0, running: 0, claim: {} } } as Job;
    names.set(job, name);
    pool.offer(job);
  }
  pool.fill();
  return started;
}

afterEach(() => vi.useRealTimers());

it("lets keys that have fallen behind go first at every other start, on a quarter of the slots", () => {
  const ages = { a: 0, b: 1, late1: 1000, late2: 1000, late3: 1000, c: 0 };
  expect(startsOf(8, ages)).toEqual(["late1", "a", "late2", "b", "late3", "c"]);
});

it("keeps to strict turns with fewer than four slots", () => {
  expect(startsOf(3, { a: 0, b: 0, late: 1000 })).toEqual(["a", "b", "late"]);
});
