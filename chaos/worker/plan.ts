import type { HistoryPlace } from "../history.ts";
import type { Jam } from "../traffic.ts";

export const TRANSPORTS = ["nats", "rabbitmq", "postgres", "redis", "sqlite"] as const;

export type TransportName = (typeof TRANSPORTS)[number];

/** A worker's argument. */
export interface Plan {
  readonly id: number;
  readonly role: "publisher" | "consumer";
  readonly transport: TransportName;
  readonly urls: readonly string[];
  /** The store's database, for a publisher that uses the outbox or a consumer that runs the saga. */
  readonly store: string | undefined;
  readonly history: HistoryPlace;
  /** The file that errors go to. */
  readonly log: string;
  /** The folder of `Fixes`. */
  readonly fixes: string;
  readonly seed: number;
}

/** A publisher sends `rate` events a second, and none before it is told one. */
export type Command = { rate: number } | { jam: Jam } | "stop";
