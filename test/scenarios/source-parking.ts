import { expect } from "vitest";
import { type Bus, type GroupOptions, PermanentError } from "../../src/index.ts";
import { range, type Step, until, untilParked, untilSettled } from "../../src/testing/conformance/rig.ts";

/**
 * A keyed external group parks a key, reads past more than a window of a failing one, and frees both after a restart.
 * `write` adds steps to the source, in order. Gives the `ctx.raw` of a step that waited behind the letter.
 */
export async function expectParkingOnSource(
  start: (define: (bus: Bus) => unknown) => Promise<Bus>,
  options: GroupOptions,
  write: (steps: Step[]) => Promise<unknown>,
) {
  const seen: Record<string, number[]> = { parked: [], failing: [], healthy: [] };
  const raws = new Map<string, unknown>();
  let isBroken = true;
  const retry = { attempts: Infinity, maxDelay: 200 };
  const define = (bus: Bus) =>
    bus.group("g", { ...options, retry, key: ({ data }) => (data as Step).key }).on("*", (data, ctx) => {
      const { key, n } = data as Step;
      if (isBroken && key === "failing") throw new Error("not yet");
      if (isBroken && key === "parked" && n === 2) throw new PermanentError("no");
      seen[key].push(n);
      if (key === "parked") raws.set(`${n}`, ctx.raw);
    });
  const steps = (key: string, count: number, first = 1) => range(count, first).map((n) => ({ key, n }));
  const first = await start(define);
  await write([...steps("parked", 4), ...steps("failing", 4300), ...steps("healthy", 1)]);
  await until(() => seen.healthy.length > 0);
  await untilParked(first, "g", { keys: 1, events: 2 });
  expect(await first.deadLetters("g").list()).toMatchObject([{ event: { key: "parked" }, behind: 2 }]);
  await first.stop();

  isBroken = false;
  const second = await start(define);
  await Promise.all([second.deadLetters("g").replay("all"), write(steps("parked", 2, 5))]);
  await until(
    () => seen.parked.length >= 6 && seen.failing.length >= 4300,
    () => seen.parked,
  );
  expect(seen).toEqual({ parked: range(6, 1), failing: range(4300, 1), healthy: [1] });
  await Promise.all([untilParked(second, "g", { keys: 0, events: 0 }), untilSettled(second, "g")]);
  return raws.get("3");
}
