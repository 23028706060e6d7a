import type { GroupSummary } from "../../index.ts";
import { sum } from "./format.ts";

export type Tone = "good" | "warn" | "bad" | "plain";

export interface Condition {
  label: string;
  tone: Tone;
}

export function stuckCountOf({ reports }: GroupSummary): number {
  return sum(reports, ({ stuckCount }) => stuckCount);
}

/** The worst that can be said of the group's work just now. */
export function conditionOf(group: GroupSummary): Condition {
  const isParked = group.parked.keys > 0;
  if (group.instances === 0) return { label: "No instances", tone: group.backlog > 0 || isParked ? "bad" : "plain" };
  if (group.reports.some(({ breaker }) => breaker === "open")) return { label: "Breaker open", tone: "bad" };
  if (isParked) return { label: "Parked keys", tone: "bad" };
  if (stuckCountOf(group) > 0) return { label: "Stuck keys", tone: "warn" };
  return { label: "Consuming", tone: "good" };
}
