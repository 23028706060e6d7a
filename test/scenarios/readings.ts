import { expect } from "vitest";
import type { Bus, Context, GroupOptions } from "../../src/index.ts";
import { until } from "../../src/testing/conformance/rig.ts";

/** Bodies from other software, each with what a handler must get. Undefined stands for the bytes themselves. */
const CASES: [string | Buffer, unknown?][] = [
  ['{"order":1800000000000000001}', { order: "1800000000000000001" }],
  ['\uFEFF{"order":1.800000000000000002e18}', { order: "1800000000000000002" }],
  ['{"type":"Buffer","data":[1]}', { type: "Buffer", data: [1] }],
  [Buffer.from('{"name":"é"}', "latin1")],
  ["\uFEFFplain"],
  [""],
];

export const BODIES = CASES.map(([body]) => Buffer.from(body));
export const DATA = CASES.map(([body, data]) => data ?? Buffer.from(body));

/**
 * Takes `BODIES` through a first attempt, a retry, the dead letters and a replay, and expects them to read the same at
 * each. Gives the first readings, with what `look` made of each context.
 */
export async function expectSameReadings<Look>(
  start: (define: (bus: Bus) => unknown) => Promise<Bus>,
  options: GroupOptions,
  look: (ctx: Context) => Look,
) {
  const readings: { event: { id: string; data: unknown; metadata: unknown }; look: Look }[] = [];
  let broken = true;
  const bus = await start((bus) =>
    bus.group("g", { ...options, retry: { attempts: 2, delay: 1 } }).on("*", (data, ctx) => {
      const { id, type, source, metadata } = ctx;
      const { list, ...rest } = metadata;
      const event = {
        id,
        type,
        source,
        data,
        metadata: Array.isArray(list) ? { ...rest, list: list.splice(0) } : metadata,
      };
      readings.push({ event, look: look(ctx) });
      if (broken) throw new Error("Broken");
    }),
  );
  const letters = bus.deadLetters("g");
  await until(() => bus.health().groups[0]?.dead === BODIES.length);
  const firsts = readings.filter((_, index) => index % 2 === 0);
  expect(firsts.map(({ event }) => event.data)).toEqual(DATA);
  expect(readings.splice(0)).toEqual(firsts.flatMap((first) => [first, first]));
  const listed = (await letters.list()).map(({ event: { id, type, source, data, metadata } }) => ({
    id,
    type,
    source,
    data,
    metadata,
  }));
  expect(listed).toEqual(firsts.map(({ event }) => event));
  broken = false;
  await letters.replay("all");
  await until(() => readings.length === BODIES.length);
  expect(readings).toEqual(firsts);
  return firsts;
}
