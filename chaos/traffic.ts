/** What is published, who listens, and how each handler call behaves. */

import { partitionOf } from "../src/event/partition.ts";
import { defineEvent, type EventDefinition } from "../src/index.ts";
import { DEFAULT_PARTITIONS } from "../src/port/transport.ts";
import type { Step } from "./history.ts";

/** Each publisher process has keys of its own, since only one bus's calls have an order. */
export const KEYS_PER_PUBLISHER = 500;

export const GROUPS = [
  { name: "everything", patterns: ["ticket.*", "account.*"] },
  { name: "accounts", patterns: ["account.*"] },
] as const;

type Definition = EventDefinition<Step, Step>;

function family(name: string): { keyed: Definition[]; unkeyed: Definition } {
  const key = (step: Step): number => step.key;
  const keyed = ["created", "updated", "noted"].map((verb) => defineEvent<Step>(`${name}.${verb}`, { key }));
  return { keyed, unkeyed: defineEvent<Step>(`${name}.viewed`) };
}

const TICKETS = family("ticket");
const ACCOUNTS = family("account");

function isAccount(key: number): boolean {
  return key % 4 === 0;
}

export function definitionOf({ key, flow, n }: Step): Definition {
  const { keyed, unkeyed } = isAccount(key) ? ACCOUNTS : TICKETS;
  return flow === "unkeyed" ? unkeyed : (keyed[n % keyed.length] as Definition);
}

/** The indexes of the groups that must get a key's events. */
export function audienceOf(key: number): readonly number[] {
  return isAccount(key) ? [0, 1] : [0];
}

/** The partition, or -1 for the shared route. */
export function routeOf({ key, flow }: Step): number {
  return flow === "unkeyed" ? -1 : partitionOf(String(key), DEFAULT_PARTITIONS);
}

function lotOf({ key, n }: Step): number {
  return Math.imul(key * 7919 + n, 0x9e3779b1) >>> 8;
}

export function delayOf(step: Step): number | undefined {
  return step.flow === "delayed" ? 200 + (lotOf(step) % 801) : undefined;
}

export interface Conduct {
  /** Milliseconds. */
  readonly takes: number;
  readonly ends: "done" | "fail" | "give-up";
}

/** A function of the event, so that it is the same in every process. */
export function conductOf(step: Step, attempt: number): Conduct {
  const lot = lotOf(step) % 2000;
  if (lot < 1) return { takes: 1, ends: "give-up" };
  if (lot < 20) return { takes: 1, ends: attempt <= 1 + (lot % 2) ? "fail" : "done" };
  // Long enough for an ack that was made too soon to be stored, and for a fault to find a handler at work.
  if (lot < 40) return { takes: 500, ends: "done" };
  return { takes: lot % 4, ends: "done" };
}
