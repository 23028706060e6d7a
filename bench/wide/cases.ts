import { IN_FLIGHT, type Payload } from "../contender.ts";

export interface Case {
  readonly label: string;
  readonly events: number;
  /** Of each event's data, as JSON. */
  readonly bytes: number;
  /** The number of an event's key, given a random fraction and the event's index. */
  keyOf(random: number, index: number): number;
  readonly instances: number;
  /** Each gets every event, and all run in each instance. */
  readonly groups: number;
  /** Undefined leaves the default. */
  readonly concurrency: number | undefined;
  readonly unkeyed?: boolean;
  /** What a handler waits, in milliseconds. Default: one turn of the event loop. */
  readonly handlerTime?: number;
  readonly schema?: boolean;
  readonly gate?: boolean;
  /** Each run of this many events is published backwards. */
  readonly reversed?: number;
  readonly batch?: number;
  readonly delay?: number;
  readonly outbox?: boolean;
  /** Whether to time the outbox's last row, which has a key of its own. */
  readonly lastPasses?: boolean;
  readonly inbox?: boolean;
  readonly tracing?: boolean;
  readonly partitions?: number;
  /** On RabbitMQ, where a connection has channels for only about a hundred groups of 16. */
  readonly rabbitPartitions?: number;
  /** Whether to measure the idle groups afterwards. */
  readonly idle?: boolean;
}

const KEYS = 1000;

const base: Case = {
  label: "Base",
  events: 50_000,
  bytes: 200,
  keyOf: (random) => Math.floor(random * KEYS),
  instances: 1,
  groups: 1,
  concurrency: IN_FLIGHT,
};

/** A case that is slow by nature also has fewer events. */
const changes: Record<string, Partial<Case>> = {
  base: {},
  "100B": { label: "Events of 100 B", bytes: 100 },
  "10kB": { label: "Events of 10 kB", bytes: 10_000, events: 20_000 },
  "900kB": { label: "Events of 900 kB", bytes: 900_000, events: 400 },
  unkeyed: { label: "No key", unkeyed: true },
  "one-key": { label: "One key", keyOf: () => 0, events: 5000 },
  // Zipf's law: the busiest key has a tenth of the events, and the busiest thirty have half.
  skewed: { label: "Skewed keys", keyOf: (random) => Math.floor(KEYS ** random) },
  "million-keys": { label: "A million keys", keyOf: (_, index) => index, events: 1_000_000 },
  "slow-handler": { label: "Handlers of 5 ms", handlerTime: 5 },
  zod: { label: "A zod schema", schema: true },
  "3-instances": { label: "3 instances", instances: 3 },
  "10-instances": { label: "10 instances", instances: 10 },
  gate: { label: "The version gate", gate: true },
  "gate-early": { label: "The gate, with early versions", gate: true, reversed: 2000 },
  batches: { label: "Batches of 100", batch: 100 },
  delays: { label: "A delay of 1 s", delay: 1000, events: 20_000 },
  outbox: { label: "The outbox", outbox: true, events: 20_000 },
  "outbox-one-key": {
    label: "The outbox, with one key",
    outbox: true,
    events: 5000,
    keyOf: (_, index) => (index < 4999 ? 0 : 1),
    lastPasses: true,
  },
  inbox: { label: "The inbox", inbox: true, events: 10_000 },
  tracing: { label: "Tracing", tracing: true },
  "backlog-x10": { label: "Ten times the backlog", events: 10 * base.events },
  // Last, since their queues would slow the others.
  "20-groups": { label: "20 groups, of default concurrency", groups: 20, concurrency: undefined, events: 10_000 },
  "200-groups-of-one": {
    label: "200 groups, with one partition",
    groups: 200,
    concurrency: undefined,
    events: 1000,
    partitions: 1,
  },
  "200-groups": {
    label: "200 groups, of default concurrency",
    groups: 200,
    concurrency: undefined,
    events: 1000,
    rabbitPartitions: 2,
    idle: true,
  },
};

export const cases: Record<string, Case> = Object.fromEntries(
  Object.entries(changes).map(([name, change]) => [name, { ...base, ...change }]),
);

/** A case's events in the order that each key's must be handled, the same on every call. */
export function* eventsOf({ events, keyOf }: Case): Generator<Omit<Payload, "text">> {
  const versions = new Uint32Array(Math.max(events, KEYS));
  for (let index = 0, seed = 1; index < events; index++) {
    seed = (seed * 48_271) % 2_147_483_647;
    const key = keyOf(seed / 2_147_483_647, index);
    yield { key: `key-${key}`, version: ++versions[key], index };
  }
}
