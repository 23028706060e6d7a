import { hostname } from "node:os";
import type { Consumer, ConsumerStatus } from "../consume/consumer.ts";
import type { InHand } from "../consume/observe/in-hand.ts";
import type { StuckKey } from "../consume/observe/stuck.ts";
import { fieldsOf } from "../support/fields.ts";

const MAX_STUCK_KEYS = 20;

export interface Identity {
  /** New with every bus, and the same in each of its groups. */
  id: string;
  service: string;
}

/** What one instance says of its work in one group. It is a second or two old at most. */
export interface InstanceReport extends Identity, ConsumerStatus {
  host: string;
  pid: number;
  /** When the report last changed, by the broker's clock, in ISO 8601. */
  at: string;
  /** When the oldest event that it runs, holds back or has sent back for a retry became due, in ISO 8601. */
  oldest?: string;
  /** The 20 that have been stuck longest. */
  stuck: StuckKey[];
  stuckCount: number;
}

/** 0.1.0 wrote no `inHand`. */
export interface StoredReport extends InstanceReport {
  inHand?: InHand;
}

/** Gives the same text for as long as nothing changes, so that an idle instance writes nothing. */
export function reportWriter(identity: Identity, consumer: Consumer, now: () => number): () => string {
  const origin = { ...identity, host: hostname(), pid: process.pid };
  let facts = "";
  let text = "";
  return () => {
    const due = consumer.oldest();
    const oldest = due === undefined ? undefined : new Date(due).toISOString();
    const report = {
      ...origin,
      ...consumer.status(),
      oldest,
      ...consumer.stuck(MAX_STUCK_KEYS),
      inHand: consumer.inHand(),
    };
    const latest = JSON.stringify(report);
    if (latest !== facts) text = JSON.stringify({ ...report, at: new Date(now()).toISOString() });
    facts = latest;
    return text;
  };
}

/** Leaves out what other software has garbled. */
export function readReports(texts: readonly string[]): StoredReport[] {
  return texts
    .map((text) => fieldsOf(text) as Partial<StoredReport>)
    .filter((report): report is StoredReport => Array.isArray(report.stuck) && Array.isArray(report.partitions));
}
