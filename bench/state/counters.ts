import type { Payload } from "../contender.ts";

export const KEYS = 1000;

/** A durable counter for each key. */
export interface Counters {
  /** Resolves when the event is stored. */
  publish(payload: Payload): Promise<unknown>;
  read(key: string): Promise<number | undefined>;
  close(): Promise<unknown>;
}

/** Starts its servers, and calls `onApplied` for each event. */
export type Open = (onApplied: (payload: Payload) => void) => Promise<Counters>;
