/** Repeats each kind of work, and prints what the heap grew by after a first round to warm up. */
import { createBus } from "../../src/index.ts";
import { Condition } from "../../src/support/async.ts";
import { sleep } from "../../src/support/time.ts";
import { Keyed, Loose, range } from "../../src/testing/conformance/rig.ts";
import { fromUrl } from "../../src/url.ts";
import { startIdleBus } from "./idle.ts";

/** How many of each to do in a round. */
export type Counts = Record<"reads" | "keys" | "buses", number> & { polls?: number };

export interface Growth {
  phase: keyof Counts;
  bytes: number;
}

const { url, counts } = JSON.parse(process.argv[2] as string) as { url: string; counts: Counts };
const transport = fromUrl(url);
const options = { transport, namespace: `growth${process.pid}`, ...(url.startsWith("memory") && { retention: 0 }) };
const arrival = new Condition();
let [published, handled] = [0, 0];

const bus = createBus(options);
bus.group("g").on("step.*", () => {
  handled++;
  arrival.notify();
});
await bus.start();

async function roundTrip(count: number, event = Keyed) {
  await Promise.all(range(count).map(() => bus.publish(event, { key: `key ${++published}`, n: 1 })));
  while (handled < published) await arrival.wait();
}

let idle: Awaited<ReturnType<typeof startIdleBus>> | undefined;

const phases: Record<keyof Counts, (count: number) => Promise<void>> = {
  // One event at a time, so that every read finds the route empty, and waits.
  async reads(count) {
    for (const index of range(count)) await roundTrip(1, index % 2 ? Keyed : Loose);
  },
  async keys(count) {
    for (const _ of range(count / 1000)) await roundTrip(1000);
  },
  async buses(count) {
    for (const _ of range(count)) {
      const visitor = createBus(options);
      visitor.group("visitors").on("other", () => {});
      await visitor.start();
      await visitor.stop();
    }
  },
  async polls(count) {
    idle ??= await startIdleBus(url, `idle${process.pid}`);
    await idle.poll(count);
  },
};

/** The least of several readings, since acks, checkpoints and trimming lag behind the work. */
async function settledHeap() {
  let least = Infinity;
  for (const _ of range(5)) {
    await sleep(300);
    (gc as () => void)();
    least = Math.min(least, process.memoryUsage().heapUsed);
  }
  return least;
}

for (const [phase, count] of Object.entries(counts) as [keyof Counts, number][]) {
  await phases[phase](count);
  const before = await settledHeap();
  await phases[phase](count);
  console.log(JSON.stringify({ phase, bytes: (await settledHeap()) - before } satisfies Growth));
}
await Promise.all([bus.stop(), idle?.stop()]);
