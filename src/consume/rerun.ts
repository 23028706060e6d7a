import type { Job } from "./job.ts";

/**
 * A batch may save several versions of a key and then fail. The next owner finds them all stored, yet none was handled.
 * It runs them again, and then whatever was stored after them, so that a key which steps back does not skip.
 */
export class Reruns {
  /** For each key that has stepped back, the version that it has reached again. */
  readonly #reached = new Map<string, number>();
  /** For the first keys of a route, among which are any that it inherits: the version that a batch has let through. */
  readonly #batched = new Map<string, number>();
  readonly #mostKeys: number;

  constructor(mostKeys: number) {
    this.#mostKeys = mostKeys;
  }

  /** Whether a job that the version gate takes for a duplicate must run all the same. */
  includes({ event, failedBefore, listener }: Job): boolean {
    const [key, version] = [event.key as string, event.version as number];
    if (!(failedBefore && listener?.batch) && version <= (this.#reached.get(key) ?? Infinity)) return false;
    // An early version was read and handled first. It will not run again, so nothing may overwrite it.
    if (version < (this.#batched.get(key) ?? -Infinity)) return false;
    this.#reached.set(key, version);
    return true;
  }

  /** The gate has let the job through by itself. */
  passed({ event, listener }: Job): void {
    const [key, version] = [event.key as string, event.version as number];
    if (version > (this.#reached.get(key) ?? Infinity)) this.#reached.delete(key);
    if (listener?.batch && this.#batched.size < this.#mostKeys) this.#batched.set(key, version);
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
  const at = lane.queue.findLastIndex(isAwaited);
  return at >= 0 && at > lane.queue.indexOf(job) ? lane.queue[at]?.event.version : undefined;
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
