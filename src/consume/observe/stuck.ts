import { explain } from "../../support/describe.ts";
import type { Attempt } from "../execute/attempt.ts";
import type { Job } from "../schedule/job.ts";
import type { Lane } from "../schedule/lane.ts";

const SLOW_TIME = 10_000;
const MAX_ERROR_LENGTH = 500;

/** A key that is not moving, and the event that holds it up. Times are by the broker's clock, in ISO 8601. */
export interface StuckKey {
  /** Undefined for an event with no key that waits in this instance. */
  key: string | undefined;
  eventId: string;
  type: string;
  version: number | undefined;
  /** `running` is a handler that has not ended after ten seconds. */
  state: "retrying" | "waiting-for-version" | "running";
  since: string;
  /** Failed attempts so far. */
  attempts: number;
  /** The key's other events that have been read, in memory or in the key's queue on the broker. */
  behind: number;
  /** The last one, unless the key waits for a version. */
  error?: string;
  /** When retrying. It may be past, while the attempt runs or the breaker is open. */
  nextTry?: string;
  /** When waiting for a version. */
  missingVersion?: number;
}

export interface StuckKeys {
  stuck: StuckKey[];
  stuckCount: number;
}

interface KeyQueues {
  countOutside(lane: Lane<Job>): number;
}

interface Finding {
  readonly job: Job;
  readonly state: StuckKey["state"];
  readonly since: number;
}

/** When each slow attempt began, by the broker's clock. It is worked out once, so that the report does not change. */
const slowSince = new WeakMap<Attempt, number>();

function examineWaiting(job: Job): Finding[] {
  if (job.gap && job.wait?.list.reason === "version")
    return [{ job, state: "waiting-for-version", since: job.gap.since }];
  return job.retry ? [{ job, state: "retrying", since: job.retry.since }] : [];
}

function examineRunning(attempt: Attempt, now: number): Finding[] {
  const ranFor = performance.now() - attempt.jobs[0].startedAt;
  if (ranFor < SLOW_TIME) return examineWaiting(attempt.jobs[0]);
  const since = slowSince.get(attempt) ?? now - ranFor;
  slowSince.set(attempt, since);
  return attempt.jobs.map((job) => ({ job, state: "running", since }));
}

export function countBehind({ lane, route }: Job): number {
  return lane ? lane.size - 1 + ((route.parking as KeyQueues | undefined)?.countOutside(lane) ?? 0) : 0;
}

function describeFinding({ job, state, since }: Finding): StuckKey {
  const { event, retry } = job;
  const waits = state === "waiting-for-version";
  return {
    key: event.key,
    eventId: event.id.slice(0, 256),
    type: event.type.slice(0, 256),
    version: event.version,
    state,
    since: new Date(since).toISOString(),
    attempts: job.attempts,
    behind: countBehind(job),
    ...(waits && { missingVersion: job.gap?.missing }),
    ...(retry && !waits && { error: explain(retry.error).slice(0, MAX_ERROR_LENGTH) }),
    ...(retry && state === "retrying" && { nextTry: new Date(retry.at).toISOString() }),
  };
}

/** One entry for each key, the longest stuck first. */
export function findStuck(running: Iterable<Attempt>, waiting: readonly Job[], limit: number, now: number): StuckKeys {
  const findings = new Map<object, Finding>();
  for (const finding of [
    ...[...running].flatMap((each) => examineRunning(each, now)),
    ...waiting.flatMap(examineWaiting),
  ]) {
    const { job } = finding;
    const known = findings.get(job.lane ?? job);
    // Of a key's events, the lowest version is the one that the others wait for.
    if (!known || (job.event.version ?? 0) < (known.job.event.version ?? 0)) findings.set(job.lane ?? job, finding);
  }
  const longest = [...findings.values()].sort((a, b) => a.since - b.since).slice(0, limit);
  return { stuck: longest.map(describeFinding), stuckCount: findings.size };
}
