import { setTimeout as sleep } from "node:timers/promises";
import { partitionOf } from "../dist/event/partition.js";
import type { Transport } from "../dist/index.js";

/** Unconfirmed publishes, and running handlers. */
export const IN_FLIGHT = 256;
export const RETRY_DELAY = 100;
/** The usual remedy for a library with no order per key: this many queues, each handled serially. */
export const SERIAL_QUEUES = 16;
/** Backlogs that take such a library about two seconds. */
export const SERIAL_BACKLOG = 5000;

/** About 200 bytes as JSON. */
export interface Payload {
  key: string;
  /** From 1, within its key. */
  version: number;
  /** From 0, within the run. */
  index: number;
  text: string;
}

/** How many types the events have, where they have several. */
export const TYPES = 20;
export const typeOf = ({ index }: Payload) => index % TYPES;

/** For each group, the types that it hears. */
export type Hearing = readonly (readonly number[])[];

export interface Setup {
  readonly url: string;
  /** Letters and digits, unique to the run: for a namespace, a queue or a stream. */
  readonly name: string;
  /** Whether each key's events must be handled in order. */
  readonly ordered: boolean;
  /** Whether the run only warms the library up. */
  readonly warmUp: boolean;
  /** For order. Default `SERIAL_QUEUES`. */
  readonly queues?: number;
  /** Default: one group, and one type. */
  readonly hearing?: Hearing;
}

export type Handle = (payload: Payload) => Promise<void> | void;

/** One library, connected, with its queues created so that events collect. */
export interface Client {
  /** Resolves when the broker has confirmed the event. */
  publish(payload: Payload): Promise<unknown>;
  /** The library's bulk call, if it is faster. It gets `IN_FLIGHT` events at a time. */
  publishMany?(payloads: Payload[]): Promise<unknown>;
  /** Starts `IN_FLIGHT` handlers. One that throws is retried after `RETRY_DELAY`. */
  consume(handle: Handle): Promise<void>;
  close(): Promise<void>;
}

export type WorkloadName =
  | "ordered"
  | "faulty"
  | "flood"
  | "latency"
  | "keyed-latency"
  | "latency-apart"
  | "tickets"
  | "footprint"
  | "footprint-x10"
  | "idle"
  | "hot-key"
  | "inbox"
  | "hears-all"
  | "choosy"
  | "choosy-apart"
  | "unshared-apart"
  | "hears-all-unkeyed"
  | "choosy-unkeyed";

export interface Contender {
  readonly name: string;
  /** Only lanebus has one, for workloads that make their own bus. */
  transport?(url: string): Transport;
  /** For the tables. Default: the name. */
  readonly label?: string;
  readonly workloads: readonly WorkloadName[];
  /** Smaller numbers of events, so that a slow contender's run takes about two seconds too. */
  readonly backlogs?: { readonly ordered?: number; readonly flood?: number };
  /**
   * "last": it leaves the broker slower for others. "once": its time is that of a timer, so rounds would add nothing.
   */
  readonly runs?: "last" | "once";
  open(setup: Setup): Promise<Client>;
}

/** lanebus must be `times` as good as the figure of `peer`: that many times the rate, or that fraction of the time. */
export interface Target {
  readonly workload: WorkloadName;
  /** `broker/contender` */
  readonly peer: string;
  /** Default: the same workload. */
  readonly peerWorkload?: WorkloadName;
  readonly times: number;
}

/** Groups that each hear a part must drain at half the rate of one that hears all. */
export function choosyTargets(broker: string): Target[] {
  const against = { peer: `${broker}/lanebus`, peerWorkload: "hears-all", times: 0.5 } as const;
  return [
    { workload: "choosy", ...against },
    { workload: "choosy-apart", ...against },
  ];
}

/** The default export of each file in brokers/. */
export interface BrokerBench {
  /** Starts a private broker on loopback. */
  launch(): Promise<{ url: string; dispose(): Promise<void> }>;
  readonly contenders: readonly Contender[];
  readonly targets: readonly Target[];
}

export function queueOf({ ordered, queues = SERIAL_QUEUES }: Setup, { key }: Payload) {
  return ordered ? partitionOf(key, queues) : 0;
}

export function queueNames({ name, ordered, queues = SERIAL_QUEUES }: Setup) {
  return Array.from({ length: ordered ? queues : 1 }, (_, queue) => `${name}_${queue}`);
}

/** A serial queue for each handler. They are slow to create, and a warm-up can do with fewer. */
export function withManyQueues(setup: Setup): Setup {
  return setup.warmUp ? setup : { ...setup, queues: IN_FLIGHT };
}

/** Keeps order within this process only: one event of a key at a time, and `IN_FLIGHT` in all. */
export function inLanes(handle: Handle): (payload: Payload) => Promise<void> {
  const lastOfKey = new Map<string, Promise<void>>();
  const waiting: (() => void)[] = [];
  let free = IN_FLIGHT;
  const inSlot = async (payload: Payload) => {
    if (free > 0) free--;
    else await new Promise<void>((start) => waiting.push(start));
    try {
      await handle(payload);
    } finally {
      const next = waiting.shift();
      if (next) next();
      else free++;
    }
  };
  return (payload) => {
    const done = (lastOfKey.get(payload.key) ?? Promise.resolve()).then(() => retryInPlace(inSlot, payload));
    lastOfKey.set(payload.key, done);
    return done;
  };
}

/** For a serial queue, where a retry through the broker would break the order. */
export async function retryInPlace(handle: Handle, payload: Payload) {
  for (;;) {
    try {
      return await handle(payload);
    } catch {
      await sleep(RETRY_DELAY);
    }
  }
}

/** Makes a handler throw on an early version, for a contender that gets order by redelivery. */
export function bounceEarly(handle: Handle): Handle {
  return async (payload) => {
    if (payload.version !== (appliedVersions.get(payload.key) ?? 0) + 1) throw new Error("early");
    await handle(payload);
    appliedVersions.set(payload.key, payload.version);
  };
}

/** Stands for the database that the instances share. */
const appliedVersions = new Map<string, number>();
export const BOUNCE_DELAY = 5000;

export const BROKER_NAMES: Record<string, string> = {
  nats: "NATS",
  rabbitmq: "RabbitMQ",
  postgres: "PostgreSQL",
  redis: "Redis",
  sqlite: "SQLite",
  memory: "Memory",
};

/** A consumer's most resident memory, in MB. */
export const MEMORY_LIMIT = 200;
/** An idle group's most processor time, in percent of a core. */
export const IDLE_LIMIT = 1;
