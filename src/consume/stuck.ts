import { explain } from "../support/describe.ts";
import type { Batches } from "./flow/index.ts";
import type { Job } from "./job.ts";

const SLOW_TIME = 10_000;
const MAX_ERROR_LENGTH = 500;

/** Why a job was last put off. Times are by the broker's clock. */
export interface Setback {
  readonly error: unknown;
  /** The first time that this instance put it off. */
  readonly since: number;
  readonly nextTry: number;
}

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
  /** The key's other events that this instance holds. */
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

interface Finding {
  readonly job: Job;
  readonly state: StuckKey["state"];
  readonly since: number;
}

function examine(job: Job, now: number): Finding | undefined {
  if (job.gap && job.route.early.has(job)) return { job, state: "waiting-for-version", since: job.gap.since };
  const ranFor = job.turn ? performance.now() - job.startedAt : 0;
  if (job.turn && ranFor >= SLOW_TIME) {
    job.turn.since ??= now - ranFor;
    return { job, state: "running", since: job.turn.since };
  }
  return job.setback && { job, state: "retrying", since: job.setback.since };
}

function describeFinding({ job, state, since }: Finding): StuckKey {
  const { event, lane, setback } = job;
  const held = lane ? lane.queue.length + (lane.early?.length ?? 0) + (lane.active ? 1 : 0) : 1;
  const waits = state === "waiting-for-version";
  return {
    key: event.key,
    eventId: event.id.slice(0, 256),
    type: event.type.slice(0, 256),
    version: event.version,
    state,
    since: new Date(since).toISOString(),
    attempts: job.attempts,
    behind: held - 1,
    ...(waits && { missingVersion: job.gap?.missing }),
    ...(setback && !waits && { error: explain(setback.error).slice(0, MAX_ERROR_LENGTH) }),
    ...(setback && state === "retrying" && { nextTry: new Date(setback.nextTry).toISOString() }),
  };
}

/** One entry for each key, the longest stuck first. */
export function findStuck(jobs: Iterable<Job>, batches: Batches | undefined, limit: number, now: number): StuckKeys {
  const findings = new Map<object, Finding>();
  for (const examined of jobs) {
    const finding = examine(examined, now);
    if (!finding) continue;
    for (const job of batches?.jobsWith(examined) ?? [examined]) {
      const known = findings.get(job.lane ?? job);
      // Of a key's events, the lowest version is the one that the others wait for.
      if (!known || (job.event.version ?? 0) < (known.job.event.version ?? 0))
        findings.set(job.lane ?? job, { ...finding, job });
    }
  }
  const longest = [...findings.values()].sort((a, b) => a.since - b.since).slice(0, limit);
  return { stuck: longest.map(describeFinding), stuckCount: findings.size };
}
