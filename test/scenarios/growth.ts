import { expect, onTestFinished } from "vitest";
import { Child } from "../support/child.ts";
import type { Counts, Growth } from "./growth-program.ts";
import { FULL } from "./size.ts";
import { type Launch, scenariosOn } from "./stage.ts";

/** Compiled code and inline caches go on growing by some hundreds of kilobytes. */
const ALLOWANCE = 700_000;

export async function expectLevelHeap(url: string, counts: Counts) {
  const child = new Child<Growth>(new URL("./growth-program.ts", import.meta.url), { url, counts }, ["--expose-gc"]);
  onTestFinished(() => child.kill());
  await child.exited;
  // A warning about listeners would be on stderr.
  expect([child.exit, child.stderr]).toEqual([0, ""]);
  expect(child.reports.map(({ phase }) => phase)).toEqual(Object.keys(counts));
  for (const { phase, bytes } of child.reports) expect(bytes, phase).toBeLessThan(ALLOWANCE);
}

export function growthScenarios(
  launch: Launch,
  counts: Counts = { reads: 1000, keys: 20_000, buses: 30, polls: 3000 },
) {
  // There are two rounds of each.
  const full = { ...counts, keys: 100_000, buses: 500, ...(counts.polls && { polls: 50_000 }) };
  scenariosOn(launch, "sequential")("the heap levels off over many reads, keys, buses and idle polls", ({ broker }) =>
    expectLevelHeap(broker.url, FULL ? full : counts),
  );
}
