import type { Job } from "./job.ts";

/**
 * A batch may save several versions of a key and then fail. The next owner finds them all stored, yet none was handled.
 * It runs them again, and then whatever was stored after them, so that a key which steps back does not skip.
 */
export class Reruns {
  /** For each key that has stepped back, the version that it has reached again. */
  readonly #reached = new Map<string, number>();

  /** Whether a job that the version gate takes for a duplicate must run all the same. */
  includes({ event, failedBefore, listener }: Job): boolean {
    const [key, version] = [event.key as string, event.version as number];
    if (!(failedBefore && listener?.batch) && version <= (this.#reached.get(key) ?? Infinity)) return false;
    this.#reached.set(key, version);
    return true;
  }

  /** The gate has let the job through by itself. */
  passed({ event }: Job): void {
    const [key, version] = [event.key as string, event.version as number];
    if (version > (this.#reached.get(key) ?? Infinity)) this.#reached.delete(key);
  }
}

/** A stored attempt makes the next owner rerun a gated batch's event, so one that no handler had must not be stored. */
export function mayStoreAttempt({ listener, tried }: Job): boolean {
  return tried === "here" || !(listener?.batch && listener.gate);
}
