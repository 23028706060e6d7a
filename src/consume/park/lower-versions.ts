import { versionOf } from "../../event/define.ts";
import type { Job } from "../schedule/job.ts";

/** Screening has not yet worked out a version that only the consumer defines. */
export function versionOfJob({ event, listener }: Job): number | undefined {
  try {
    return event.version ?? (listener?.definition && versionOf(listener.definition, event.data));
  } catch {
    return undefined;
  }
}

/**
 * As in a lane, a lower version passes an event that may have failed only because it came early. In a queue it does so by
 * going to the front, where it must not pass a still lower one that is unread.
 */
export class LowerVersions {
  /** By key: the lowest of those that are unread, and the one that will be read last. */
  readonly #unread = new Map<string, { lowest: number; last: number }>();

  has(key: string): boolean {
    return this.#unread.has(key);
  }

  /** Says where each job goes in a queue whose first event has the version `first`. */
  place(
    key: string,
    jobs: readonly Job[],
    first: number | undefined,
    hasFailed: boolean,
  ): Record<"front" | "back", Job[]> {
    const versionOr = (job: Job): number => versionOfJob(job) ?? Infinity;
    const lower = first === undefined ? [] : jobs.filter((job) => versionOr(job) < first);
    if (lower.length === 0) return { front: [], back: [...jobs] };
    const unread = this.#unread.get(key);
    const lowest = unread?.lowest ?? Infinity;
    const front = new Set(hasFailed ? lower.filter((job) => versionOr(job) < lowest) : []);
    const lastAtBack = lower.findLast((job) => !front.has(job));
    this.#unread.set(key, {
      lowest: lower.reduce((least, job) => Math.min(least, versionOr(job)), lowest),
      last: lastAtBack ? versionOr(lastAtBack) : (unread?.last ?? versionOr(lower.at(-1) as Job)),
    });
    return { front: [...front], back: jobs.filter((job) => !front.has(job)) };
  }

  /** Call for each job that a queue gives. */
  read(job: Job): void {
    const key = job.event.key as string;
    if (this.has(key) && this.#unread.get(key)?.last === versionOfJob(job)) this.forget(key);
  }

  forget(key: string): void {
    this.#unread.delete(key);
  }
}
