import { afterEach, expect, it, vi } from "vitest";
import { type Connection, LanebusError, type Outgoing } from "../../src/index.ts";
import { Batcher } from "../../src/publish/batcher.ts";
import { range } from "../../src/testing/conformance/rig.ts";

const ADDRESS = { type: "t", key: "a", to: undefined, delay: undefined };

/** A batcher in front of a broker that drops duplicates. */
function setUp(
  appendRun: (run: readonly Outgoing[], store: (events: readonly Outgoing[]) => number) => Promise<number>,
) {
  const [stored, remembered, sizes] = [[] as number[], new Set<string>(), [] as number[]];
  const store = (events: readonly Outgoing[]) => {
    for (const { token, body } of events)
      if (!remembered.has(token) && remembered.add(token)) stored.push(Number(body));
    return events.length;
  };
  const connection: Partial<Connection> = {
    partitions: 1,
    maxEventSize: 1000,
    batching: { size: 64, parallel: 4, atomic: false },
    append: async (batch) => new Array(store(batch)),
    appendRun(run) {
      sizes.push(run.length);
      return appendRun(run, store);
    },
  };
  const batcher = new Batcher({ connection } as never, 120_000);
  const send = (n: number, more = {}) => batcher.send({ ...ADDRESS, ...more }, String(n));
  return {
    stored,
    remembered,
    sizes,
    send,
    sendAll: (count: number) => Promise.all(range(count, 1).map((n) => send(n))),
  };
}

afterEach(() => void vi.useRealTimers());

it("a run ends at an event that is delayed or sent to a group, and a few events make none", async () => {
  const { stored, sizes, send } = setUp(async (run, store) => store(run));
  await Promise.all(range(70, 1).map((n) => send(n, { 21: { delay: 1 }, 31: { to: "g" } }[n])));
  expect([stored, sizes]).toEqual([range(70, 1), [20, 39]]);
});

it.each([
  { taken: 0, sizes: [100] },
  { taken: 3, sizes: [100] },
  { taken: 40, sizes: [100, 60, 20] },
])("the rest of a run goes in another only if it got far ($taken stored)", async ({ taken, sizes }) => {
  const broker = setUp(async (run, store) => store(run.slice(0, taken)));
  await broker.sendAll(100);
  expect([broker.stored, broker.sizes]).toEqual([range(100, 1), sizes]);
});

it.each([
  { outage: 1000, forgotten: 0, repeats: [] },
  { outage: 60_000, forgotten: 1, repeats: range(20, 1) },
])("an unanswered run that is resent after $outage ms never skips", async ({ outage, forgotten, repeats }) => {
  vi.useFakeTimers();
  const { stored, remembered, send, sendAll } = setUp(async (run, store) => {
    store(run);
    await new Promise((resolve) => setTimeout(resolve, outage));
    for (const { token } of run.slice(0, forgotten)) remembered.delete(token);
    throw new LanebusError("UNAVAILABLE", "The answer was lost.");
  });
  const publishing = sendAll(20).then(() => send(21));
  await vi.advanceTimersByTimeAsync(outage + 1000);
  await publishing;
  expect(stored).toEqual([...range(20, 1), ...repeats, 21]);
});
