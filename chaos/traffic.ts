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

/** A key that stands still, or nearly, while more of its events come than a window holds. */
export interface Jam {
  /** Its first event fails again and again, or takes all the time, or each of them takes a share. */
  readonly how: "fails" | "hangs" | "crawls";
  /** Milliseconds. */
  readonly lasts: number;
}

/** Together they are half as large again as a partition's window. */
export const JAM_EVENTS = 96;
const JAM_PADDING = "x".repeat(32 * 1024);

export interface Payload extends Step {
  /** By the history's clock, so that a repeat does not start the jam over. */
  readonly jam?: { readonly how: Jam["how"]; readonly until: number; readonly share: number };
  readonly padding?: string;
}

export function jammed(step: Step, index: number, { how, lasts }: Jam, since: number): Payload {
  const jam = { how, until: since + lasts, share: lasts / JAM_EVENTS };
  return { ...step, ...((index === 0 || how === "crawls") && { jam }), padding: JAM_PADDING };
}

type Definition = EventDefinition<Payload, Payload>;

function family(name: string): { keyed: Definition[]; unkeyed: Definition } {
  const key = (step: Step): number => step.key;
  const keyed = ["created", "updated", "noted"].map((verb) => defineEvent<Payload>(`${name}.${verb}`, { key }));
  return { keyed, unkeyed: defineEvent<Payload>(`${name}.viewed`) };
}

const TICKETS = family("ticket");
export const ACCOUNTS = family("account");

/** Few enough for a broker to filter them. */
export function isAccount(key: number): boolean {
  return key % 8 === 4;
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
  /** The wait that a failure asks for. */
  readonly retryIn?: number;
}

/** It depends only on what every process knows alike. */
export function conductOf(step: Payload, attempt: number, now: number, isFixed: () => boolean): Conduct {
  const { jam } = step;
  if (jam && now < jam.until) {
    // Seldom enough to leave it attempts.
    if (jam.how === "fails") return { takes: 1, ends: "fail", retryIn: 1500 };
    return { takes: jam.how === "hangs" ? jam.until - now : jam.share, ends: "done" };
  }
  const lot = lotOf(step) % 2000;
  if (lot < 2) return { takes: 1, ends: isFixed() ? "done" : "give-up" };
  // Long enough to outlast a handover.
  if (lot < 3) return { takes: 2000, ends: "done" };
  if (lot < 20) return { takes: 1, ends: attempt <= 1 + (lot % 2) ? "fail" : "done" };
  // Long enough for an ack that was made too soon to be stored, and for a fault to find a handler at work.
  if (lot < 40) return { takes: 500, ends: "done" };
  return { takes: lot % 4, ends: "done" };
}
