import type { Claim, FetchLimit } from "../../port/transport.ts";
import { Condition } from "../../support/async.ts";
import { type JobCounts, noJobs } from "./states.ts";

/** The engine's side of a claim: what it holds of the route. Only the scheduler changes the counts. */
export class Route {
  readonly claim: Claim;
  /** The most that it may hold. */
  readonly window: FetchLimit;
  readonly counts: JobCounts = noJobs();
  /** Jobs that are not done, and their bytes. */
  jobs = 0;
  bytes = 0;
  /** Events that were read, and are not acked, but are no jobs of the scheduler's: their keys have queues. */
  readonly diverted: { events: number; bytes: number } = { events: 0, bytes: 0 };
  /** Of the jobs, the ones that failed under an earlier owner. */
  failedBefore = 0;
  /** Of their bytes, the ones that wait for a version. */
  earlyBytes = 0;
  /** The slots that its jobs have. A batch's slot counts for the route of its first job. */
  slots = 0;
  /** When its last read came back. */
  readAt = 0;
  /** What keeps the queues of its keys, if anything does. */
  parking: object | undefined = undefined;
  /** Draining or lost: nothing more starts. */
  closed = false;
  readonly #changed = new Condition();
  #isAwaited: (() => unknown) | undefined;

  constructor(claim: Claim, window: FetchLimit) {
    this.claim = claim;
    this.window = window;
  }

  /** Its slots, and the jobs that will take one as soon as they may. */
  get busy(): number {
    return this.slots + this.counts.ready + this.counts["rate-limit"];
  }

  /** How much of its window is taken, by events or by bytes, from 0 to about 1. */
  get fullness(): number {
    const { window, diverted } = this;
    return Math.max((this.jobs + diverted.events) / window.events, (this.bytes + diverted.bytes) / window.bytes);
  }

  divert({ size }: { readonly size: number }, change: 1 | -1): void {
    this.diverted.events += change;
    this.diverted.bytes += change * size;
  }

  /** One caller at a time. The condition is tested at each change, which is cheaper than waking its caller. */
  async until(condition: () => unknown): Promise<void> {
    this.#isAwaited = condition;
    await this.#changed.wait();
  }

  changed(): void {
    if (!this.#isAwaited?.()) return;
    this.#isAwaited = undefined;
    this.#changed.notify();
  }
}
