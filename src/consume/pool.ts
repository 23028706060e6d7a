import { scheduler } from "node:timers/promises";
import { ChurnSet } from "../support/churn.ts";
import type { RateLimit } from "./flow/rate-limit.ts";
import type { Job } from "./job.ts";
import { ReadyJobs } from "./ready-jobs.ts";

/** How long handlers may follow one another before timers and sockets get a turn. */
const TIME_SLICE = 10;
/** The pool wants this much work in hand beyond its slots, to cover a trip to the broker. */
const LOOKAHEAD_TIME = 20;
const MAX_LOOKAHEAD = 2048;

/** A group's `concurrency` slots. */
export class Pool {
  readonly running: ChurnSet<Job> = new ChurnSet();
  readonly #size: number;
  readonly #start: (job: Job) => void;
  readonly #onHungry: () => void;
  readonly #limit: RateLimit | undefined;
  readonly #ready: ReadyJobs;
  #paused = false;
  #filling = false;
  #renewal: Promise<void> | undefined;
  #wasStocked = false;
  #sliceEndsAt: number | undefined;
  #meanTime = Infinity;

  constructor(size: number, start: (job: Job) => void, onHungry: () => void, limit: RateLimit | undefined) {
    this.#limit = limit;
    this.#onHungry = onHungry;
    this.#size = size;
    this.#ready = new ReadyJobs(size);
    this.#start = start;
  }

  /** Jobs beyond `size` that would get a slot in no time. It is 0 for slow handlers, which must not hoard events. */
  get lookahead(): number {
    return Math.min(MAX_LOOKAHEAD, Math.floor((this.#size * LOOKAHEAD_TIME) / this.#meanTime));
  }

  /** Jobs that have a slot, or lack only that. */
  get busy(): number {
    return this.running.size + this.waiting;
  }

  /** Jobs that lack only a slot. */
  get waiting(): number {
    return this.#ready.length;
  }

  /** Whether every slot has its next job waiting. After a yes, `onHungry` tells when that is over. */
  isStocked(): boolean {
    if (this.waiting < this.#size) return false;
    this.#wasStocked = true;
    return true;
  }

  get paused(): boolean {
    return this.#paused;
  }

  set paused(paused: boolean) {
    this.#paused = paused;
    this.fill();
  }

  /** Nothing starts until `fill`. */
  offer(job: Job): void {
    job.route.busy++;
    this.#ready.add(job);
  }

  release(job: Job): void {
    this.running.delete(job);
    this.#ready.ended(job);
    job.route.running--;
    job.route.busy--;
    const time = Math.max(0, performance.now() - job.startedAt);
    this.#meanTime = this.#meanTime === Infinity ? time : this.#meanTime + (time - this.#meanTime) / 8;
  }

  /** Takes back jobs that have not started. */
  withdraw(chosen: (job: Job) => boolean): Job[] {
    const withdrawn = this.#ready.withdraw(chosen);
    for (const { route } of withdrawn) route.busy--;
    return withdrawn;
  }

  fill(): void {
    if (this.#filling) return;
    this.#filling = true;
    while (this.waiting > 0 && this.running.size < this.#size && !this.#paused) {
      if (this.#limit && this.#limit.free() <= 0) break;
      const now = performance.now();
      if (this.#sliceEndsAt === undefined) {
        this.#sliceEndsAt = now + TIME_SLICE;
        // Not `setImmediate`: a test runner's fake would never end the slice.
        void scheduler.yield().then(this.#endSlice);
      } else if (now > this.#sliceEndsAt) break;
      if (this.#awaitsRenewal(this.#ready.peek() as Job)) break;
      const job = this.#ready.take(now);
      job.startedAt = now;
      job.route.running++;
      this.running.add(job);
      this.#limit?.reserve(job);
      this.#start(job);
    }
    this.#filling = false;
    if (!this.#wasStocked || this.waiting >= this.#size) return;
    this.#wasStocked = false;
    this.#onHungry();
  }

  #awaitsRenewal({ route }: Job): boolean {
    const renewal = route.claim.renewal?.();
    if (!renewal) return false;
    if (renewal !== this.#renewal) void renewal.then(() => this.fill());
    this.#renewal = renewal;
    return true;
  }

  readonly #endSlice = (): void => {
    this.#sliceEndsAt = undefined;
    this.fill();
  };
}
