import type { Open } from "./counters.ts";
import { dbos } from "./dbos.ts";
import { lanebusOn } from "./lanebus.ts";
import { restateWith } from "./restate.ts";

/** Each gets a few seconds' worth of events. */
export const CONTENDERS = {
  postgres: { label: "lanebus on PostgreSQL", events: 30_000, open: lanebusOn() },
  nats: { label: "lanebus on NATS", events: 30_000, open: lanebusOn("nats") },
  rabbitmq: { label: "lanebus on RabbitMQ", events: 30_000, open: lanebusOn("rabbitmq") },
  restate: { label: "Restate, 24 partitions", events: 6000, open: restateWith(24) },
  "restate-2": { label: "Restate, 2 partitions", events: 6000, open: restateWith(2) },
  dbos: { label: "DBOS", events: 1000, open: dbos },
} satisfies Record<string, { label: string; events: number; open: Open }>;

export type Name = keyof typeof CONTENDERS;
