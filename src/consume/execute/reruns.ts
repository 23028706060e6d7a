import type { Job } from "../schedule/job.ts";
import type { Route } from "../schedule/route.ts";

/** What the last owner had in hand is among the first keys of a route: a window, and the acks that it had not stored. */
const WINDOWS_INHERITED = 4;

/**
 * A handler may save a version and then fail, or its process may die. The route's next owner finds the version stored,
 * yet the rest of the handler never ran. So it runs that version again, and then whatever was stored after it, since a
 * key that steps back must not skip.
 */
export class Reruns {
  /** For each key that has stepped back, the version that it has reached again. */
  readonly #reached = new Map<string, number>();
  /** For the route's first keys, the version that the gate last let through by itself. */
  readonly #passed = new Map<string, number>();
  readonly #mostKeys: number;

  constructor({ window }: Route) {
    this.#mostKeys = WINDOWS_INHERITED * window.events;
  }

  /** Whether a job that looks like a duplicate must run all the same. `current` is its key's stored version. */
  includes(job: Job, current: number): boolean {
    const [key, version] = [job.event.key as string, job.event.version as number];
    const follows = version > (this.#reached.get(key) ?? Infinity);
    if (!follows && !(job.failedBefore && job.listener?.batch) && !this.#wasCutShort(job, current)) return false;
    // An early version was read and handled first. It will not run again, so nothing may overwrite it.
    if (version < (this.#passed.get(key) ?? -Infinity)) return false;
    this.#reached.set(key, version);
    return true;
  }

  passed({ event, listener, crashes }: Job): void {
    const [key, version] = [event.key as string, event.version as number];
    if (version > (this.#reached.get(key) ?? Infinity)) this.#reached.delete(key);
    if ((listener?.batch || crashes > 0) && this.#passed.size < this.#mostKeys) this.#passed.set(key, version);
  }

  /** A crash cuts short the call that saved last. Of a batch, that is a run of versions which ends at the stored one. */
  #wasCutShort({ event, listener, crashes, lane }: Job, current: number): boolean {
    const [key, version] = [event.key as string, event.version as number];
    if (crashes === 0 || this.#passed.has(key) || this.#reached.has(key)) return false;
    if (this.#passed.size + this.#reached.size >= this.#mostKeys) return false;
    if (version === current || !listener?.batch) return version === current;
    const later = lane?.jobs.map((job) => job.event.version ?? version).filter((n) => n > version && n <= current);
    return new Set(later).size === current - version;
  }
}

/**
 * A lower version that is queued behind the job and has to run again. Its handler may have saved before it failed, so
 * the gate takes the job for the next one. Only a job that was held, or one on an inherited route, can be ahead of it.
 */
export function awaitedRerun(job: Job): number | undefined {
  const { lane, gap, route, event } = job;
  if (!lane || (!gap && route.failedBefore === 0)) return undefined;
  const isAwaited = (other: Job): boolean =>
    (other.failedBefore || other.tried === "here") && (other.event.version ?? Infinity) < (event.version as number);
  const at = lane.jobs.findLastIndex(isAwaited);
  return at >= 0 && at > lane.jobs.indexOf(job) ? lane.jobs[at]?.event.version : undefined;
}

/** A stored attempt makes the next owner rerun a gated batch's event, so one that no handler had must not be stored. */
export function mayStoreAttempt({ listener, tried }: Job): boolean {
  return tried === "here" || !(listener?.batch && listener.gate);
}

/** For a call that did not succeed. It may have saved the version, which the next owner must not take for a duplicate. */
export function markForRerun({ listener, tried, stage, route, delivery, attempts }: Job): void {
  if (listener?.gate && tried === "here" && stage === "handler")
    route.claim.recordAttempts(delivery, Math.max(1, attempts));
}
