import { partitionOf } from "../dist/event/partition.js";
import { choosyWorkloads } from "./choosy.ts";
import { type Client, type Handle, IDLE_LIMIT, MEMORY_LIMIT, SERIAL_QUEUES, type WorkloadName } from "./contender.ts";
import { idleLoad, median, peakMemory, perSecond, timed } from "./figures.ts";
import { hotKeyWorkload } from "./hot-key.ts";
import { latencyApartWorkload } from "./latency-apart.ts";
import { checked, payloadOf, publishAll, traffic } from "./traffic.ts";
import type { Run, Workload } from "./workload.ts";

const KEYS = 1000;
const HANDLER_TIME = 5;
const FAILURE_EVERY = 100;
const BACKLOGS = { ordered: 80_000, flood: 100_000 };
const FOOTPRINT_EVENTS = 50_000;
const WARM_UP_EVENTS = 5000;

const sleep = (ms: number) => new Promise<void>((resolve) => setTimeout(resolve, ms));
const backlogOf = ({ contender }: Run, kind: keyof typeof BACKLOGS) => contender.backlogs?.[kind] ?? BACKLOGS[kind];

function drain(client: Client, count: number, ordered: boolean, work?: Handle) {
  const { handle, done } = checked(count, ordered, work);
  return timed(() => Promise.all([client.consume(handle), done]));
}

/** Lets the JIT compile each library's paths before the clock starts. */
function warmUp(run: Run, ordered: boolean) {
  const count = Math.min(WARM_UP_EVENTS, backlogOf(run, ordered ? "ordered" : "flood") / 2);
  return run.warmUp(ordered, async (client) => {
    await publishAll(client, traffic(count, KEYS), ordered);
    await drain(client, count, ordered);
  });
}

/** Spread evenly over the serial queues: in a short backlog, the unluckiest queue would otherwise set a peer's figure. */
function plannedFailures(count: number) {
  const seen = new Array<number>(SERIAL_QUEUES).fill(FAILURE_EVERY / 2);
  const failing = new Set<number>();
  for (const { key, index } of traffic(count, KEYS)) {
    if (++seen[partitionOf(key, SERIAL_QUEUES)] % FAILURE_EVERY === 0) failing.add(index);
  }
  return failing;
}

function orderedWorkload(faulty: boolean): Workload {
  return {
    unit: "events/s",
    better: "higher",
    async measure(run) {
      await warmUp(run, true);
      const count = backlogOf(run, "ordered");
      const failing = plannedFailures(faulty ? count : 0);
      const client = await run.open(true);
      await publishAll(client, traffic(count, KEYS), true);
      const ms = await drain(client, count, true, async ({ index }) => {
        await sleep(HANDLER_TIME);
        if (failing.delete(index)) throw new Error("planned failure");
      });
      return { value: perSecond(count, ms) };
    },
  };
}

function latencyWorkload(ordered: boolean): Workload {
  const [count, perTurn, interval, warmUpTime, pause] = [600, 40, 5, 1000, 300];
  return {
    unit: "ms",
    better: "lower",
    alone: true,
    inTurns: true,
    async measure(run) {
      await run.nextTurn();
      const client = await run.open(ordered);
      const sentAt = new Float64Array(WARM_UP_EVENTS + count);
      const latencies: number[] = [];
      const payloads = traffic(WARM_UP_EVENTS + count, KEYS);
      const handled = new Set<number>();
      let sent = 0;
      const publish = () => client.publish(payloads.next().value).then(() => sent++);
      const allHandled = async (published: Promise<unknown>[]) => {
        await Promise.all(published);
        while (handled.size < sent) await sleep(interval);
      };
      await client.consume(({ index }) => {
        if (sentAt[index]) latencies.push(performance.now() - sentAt[index]);
        handled.add(index);
      });
      for (const end = performance.now() + warmUpTime; sent < WARM_UP_EVENTS && performance.now() < end; ) {
        await Promise.all(Array.from({ length: 10 }, publish));
      }
      await allHandled([]);
      await sleep(pause);
      for (const last = sent + count; sent < last; ) {
        await run.nextTurn();
        const published: Promise<unknown>[] = [];
        for (const first = sent; published.length < perTurn; await sleep(interval)) {
          sentAt[first + published.length] = performance.now();
          published.push(publish());
        }
        await allHandled(published);
      }
      return { value: median(latencies) };
    },
  };
}

function footprintWorkload(count: number): Workload {
  return {
    unit: "MB",
    better: "lower",
    limit: MEMORY_LIMIT,
    alone: true,
    once: "working",
    prepare: async (run) => publishAll(await run.open(true), traffic(count, KEYS)),
    async measure(run) {
      await drain(await run.open(true), count, true, () => sleep(1));
      return { value: peakMemory() };
    },
  };
}

/** In the order that they run. */
export const workloads: Record<WorkloadName, Workload> = {
  latency: latencyWorkload(false),
  "keyed-latency": latencyWorkload(true),
  "latency-apart": latencyApartWorkload,
  flood: {
    unit: "events/s",
    parts: "publish / consume",
    better: "higher",
    async measure(run) {
      await warmUp(run, false);
      const count = backlogOf(run, "flood");
      const client = await run.open(false);
      const publishing = await timed(() => publishAll(client, traffic(count, KEYS)));
      const consuming = await drain(client, count, false);
      const parts = [publishing, consuming].map((ms) => perSecond(count, ms));
      return { value: perSecond(count, publishing + consuming), parts };
    },
  },
  ordered: orderedWorkload(false),
  faulty: orderedWorkload(true),
  tickets: {
    unit: "ms",
    better: "lower",
    alone: true,
    async measure(run) {
      const [tickets, versions] = [400, [1, 2, 3]];
      const { handle, done } = checked(tickets * versions.length, true, () => sleep(HANDLER_TIME));
      const instances = [await run.open(true), await run.open(true)];
      for (const instance of instances) await instance.consume(handle);
      await sleep(1500);
      const payloads = Array.from({ length: tickets }, (_, ticket) =>
        versions.map((version) => payloadOf(`ticket-${ticket}`, version, ticket * versions.length + version - 1)),
      );
      return { value: await timed(() => Promise.all([publishAll(instances[0], payloads.flat()), done])) };
    },
  },
  ...choosyWorkloads(warmUp),
  "hot-key": hotKeyWorkload,
  inbox: {
    unit: "events/s",
    parts: "by hand / store alone / onBatch / distant, by hand / distant, on",
    better: "higher",
    alone: true,
    // Loaded late, or its database client would count in every footprint.
    measure: async (run) => (await import("./inbox.ts")).measureInbox(run),
  },
  footprint: footprintWorkload(FOOTPRINT_EVENTS),
  "footprint-x10": footprintWorkload(10 * FOOTPRINT_EVENTS),
  idle: {
    unit: "% of a core",
    better: "lower",
    limit: IDLE_LIMIT,
    alone: true,
    once: "waiting",
    async measure(run) {
      await (await run.open(true)).consume(() => {});
      return { value: await idleLoad() };
    },
  },
};
