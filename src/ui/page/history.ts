import type { GroupSummary } from "../../index.ts";
import type { Snapshot } from "../protocol.ts";
import { sum } from "./format.ts";

const SPAN = 15 * 60_000;
/** Readings further apart than this are not joined by a line. */
const LONGEST_STEP = 90_000;
/** How far a report may be behind the reading that carries it. */
const REPORT_AGE = 1000;
/** A rate is a mean over this time, in which the age of a report hardly counts. */
const RATE_TIME = 10_000;

/** What a group did between two readings. */
interface Work {
  handled: number;
  failed: number;
  ms: number;
}

/** Rates are per second, and unknown without an earlier reading of the same instances. */
export interface Reading {
  backlog: number;
  handled: number | undefined;
  failed: number | undefined;
}

export interface Sample {
  at: number;
  /** By group. Empty for a break in the readings. */
  readings: Map<string, Reading & { work: Work | undefined }>;
}

export interface History {
  samples: readonly Sample[];
  /** What the last sample was made of, unless a break has followed. */
  last?: Snapshot;
}

/** Counts are compared instance by instance. Nothing tells when a newcomer did what it has counted. */
function workOf(before: GroupSummary | undefined, now: GroupSummary, ms: number): Work | undefined {
  if (!before || now.reports.length < now.instances) return undefined;
  const work = { handled: 0, failed: 0, ms };
  for (const report of now.reports) {
    const earlier = before.reports.find(({ id }) => id === report.id);
    if (!earlier) return undefined;
    work.handled += Math.max(0, report.handled - earlier.handled);
    work.failed += Math.max(0, report.failed - earlier.failed);
  }
  return work;
}

function ratesOf(samples: readonly Sample[], group: string, latest: Work | undefined): Omit<Reading, "backlog"> {
  const works: Work[] = [];
  let ms = 0;
  for (let work = latest; work && ms < RATE_TIME; work = samples.at(-works.length)?.readings.get(group)?.work) {
    works.push(work);
    ms += work.ms;
  }
  const rateOf = (count: keyof Work): number | undefined => latest && (sum(works, (work) => work[count]) * 1000) / ms;
  return { handled: rateOf("handled"), failed: rateOf("failed") };
}

export function withBreak({ samples }: History): History {
  const last = samples.at(-1);
  return { samples: last?.readings.size ? [...samples, { at: last.at + 1, readings: new Map() }] : samples };
}

export function withSnapshot(history: History, now: Snapshot): History {
  const step = now.at - (history.last?.at ?? -Infinity);
  // The extra reading after a replay is too close to the last for a rate.
  if (Math.abs(step) < REPORT_AGE) return history;
  const { samples: all, last } = step > 0 && step <= LONGEST_STEP ? history : withBreak(history);
  const samples = all.filter(({ at }) => at > now.at - SPAN && at < now.at);
  const earlier = new Map(last?.groups.map((group) => [group.name, group]));
  const readings: Sample["readings"] = new Map();
  for (const group of now.groups) {
    const work = workOf(earlier.get(group.name), group, step);
    readings.set(group.name, { backlog: group.backlog, work, ...ratesOf(samples, group.name, work) });
  }
  return { samples: [...samples, { at: now.at, readings }], last: now };
}

export function seriesOf(samples: readonly Sample[], group: string, measure: keyof Reading): (number | null)[] {
  return samples.map(({ readings }) => readings.get(group)?.[measure] ?? null);
}

export function latest(samples: readonly Sample[], group: string, measure: keyof Reading): number | undefined {
  return samples.at(-1)?.readings.get(group)?.[measure];
}
