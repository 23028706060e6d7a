/** One instance of a case's groups. It starts and ends on its parent's word, so that several can do so together. */
import { once } from "node:events";
import type { Payload } from "../contender.ts";
import { idleLoad, peakMemory } from "../figures.ts";
import { busFor, eventOf, groupsOf, task } from "./bus.ts";
import { cases } from "./cases.ts";
import { type History, now } from "./history.ts";

export interface Consumed extends History {
  readonly memory: number;
  /** Processor time, in microseconds. */
  readonly cpu: number;
  readonly repeats: number;
  /** Percent of a core, once there is nothing left. */
  readonly idle: number | undefined;
}

const PROGRESS_INTERVAL = 100;

const subject = cases[task.name];
const event = await eventOf(subject);
const { bus } = await busFor(subject);
const [starts, ends] = [0, 0].map(() => new Float64Array(subject.groups * subject.events));
let [handled, repeats] = [0, 0];

const work = () =>
  new Promise((resolve) => (subject.handlerTime ? setTimeout(resolve, subject.handlerTime) : setImmediate(resolve)));

for (const [number, group] of groupsOf(bus, subject).entries()) {
  const versions = new Map<string, number>();
  const record = ({ key, version, index }: Payload, start: number) => {
    const at = number * subject.events + index;
    if (subject.gate) versions.set(key, version);
    if (ends[at] > 0) return void repeats++;
    starts[at] = start;
    ends[at] = now();
    handled++;
  };
  const handle = async (payload: Payload) => {
    const start = now();
    await work();
    record(payload, start);
  };
  const handleBatch = async (payloads: Payload[]) => {
    await work();
    for (const payload of payloads) record(payload, now());
  };
  if (subject.batch) group.onBatch(event, handleBatch, { size: subject.batch, wait: 10 });
  else group.on(event, handle, subject.gate ? { currentVersion: (key) => versions.get(key), firstVersion: 1 } : {});
}

process.send?.("loaded");
await once(process, "message");
const cpuBefore = process.cpuUsage();
const progress = setInterval(() => process.send?.(handled), PROGRESS_INTERVAL);
await Promise.all([once(process, "message"), bus.start()]);
clearInterval(progress);
const { user, system } = process.cpuUsage(cpuBefore);
const used = { memory: peakMemory(), cpu: user + system };
const consumed: Consumed = { starts, ends, ...used, repeats, idle: subject.idle ? await idleLoad() : undefined };
await bus.stop();
process.send?.(consumed, () => process.exit(0));
