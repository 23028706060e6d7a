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
  /** Of those jobs, the ones that failed under an earlier owner. */
  failedBefore = 0;
  /** Of those bytes, the ones that wait for a version. */
  earlyBytes = 0;
  /** The slots that its jobs have. A batch's slot counts for the route of its first job. */
  slots = 0;
  /** When its last read came back. */
  readAt = 0;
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
