import type { Entry, Step } from "../history.ts";
import { GROUPS } from "../traffic.ts";

export interface Finding {
  readonly rule:
    | "lost"
    | "phantom"
    | "early"
    | "skip"
    | "overlap"
    | "repeat"
    | "stall"
    | "publish"
    | "process"
    | "saga";
  readonly message: string;
  readonly at: number;
  readonly step?: Step;
  readonly group?: number;
}

const MAX_FINDINGS = 1000;

export function nameOf({ key, flow, n }: Step): string {
  return `${flow} event ${n} of key ${key}`;
}

export class Findings {
  readonly all: Finding[] = [];

  add(rule: Finding["rule"], at: number, message: string, about?: Pick<Finding, "step" | "group">): void {
    if (this.all.length < MAX_FINDINGS) this.all.push({ rule, at, message, ...about });
  }

  /** `what` ends a sentence about the entry's event. */
  about(entry: Entry, rule: Finding["rule"], what: string): void {
    const group = rule === "publish" ? undefined : entry.group;
    const where = group === undefined ? "" : ` in group "${GROUPS[group]?.name}"`;
    this.add(rule, entry.at, `The ${nameOf(entry)} ${what}${where}`, { step: entry, group });
  }
}
