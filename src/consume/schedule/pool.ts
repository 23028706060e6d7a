import { scheduler } from "node:timers/promises";
import type { Job } from "./job.ts";
import { ReadyQueue } from "./ready-queue.ts";

/** How long handlers may follow one another before timers and sockets get their turn. */
const TIME_SLICE = 10;
/** The pool wants this much work in hand beyond its slots, to cover a trip to the broker. */
const LOOKAHEAD_TIME = 20;
const MAX_LOOKAHEAD = 2048;

/** A group's `concurrency` slots, and the jobs that are ready for one. */
export class Pool {
  readonly size: number;
  readonly ready: ReadyQueue;
  paused = false;
  /** Slots in use. */
  running = 0;
  /** When `take` last gave a job. */
  takenAt = 0;
  readonly #retry: () => void;
  #renewal: Promise<void> | undefined;
  #wasStocked = false;
  #sliceEndsAt: number | undefined;
  #meanTime = Infinity;

  /** `retry` is called when a `take` that gave nothing for the process's sake is worth trying again. */
  constructor(size: number, retry: () => void) {
    this.size = size;
    this.ready = new ReadyQueue(size);
    this.#retry = retry;
  }

  /** Jobs beyond `size` that would get a slot in no time. It is 0 for slow handlers, which must not hoard events. */
  get lookahead(): number {
    return Math.min(MAX_LOOKAHEAD, Math.floor((this.size * LOOKAHEAD_TIME) / this.#meanTime));
  }

  /** Whether every slot has its next job waiting. After a yes, `hasRunLow` tells once when that is over. */
  isStocked(): boolean {
    this.#wasStocked ||= this.ready.length >= this.size;
    return this.ready.length >= this.size;
  }

  hasRunLow(): boolean {
    if (!this.#wasStocked || this.ready.length >= this.size) return false;
    this.#wasStocked = false;
    return true;
  }

  /** Gives a slot to the next ready job, if it can start now. */
  take(): Job | undefined {
    if (this.ready.length === 0 || this.running >= this.size || this.paused) return undefined;
    // Before a slice begins: its end tries again, which would spin for as long as the renewal is late.
    if (this.#awaitsRenewal(this.ready.peek() as Job)) return undefined;
    const now = performance.now();
    if (this.#sliceEndsAt === undefined) {
      this.#sliceEndsAt = now + TIME_SLICE;
      // Not `setImmediate`: a test runner's fake would never end the slice.
      void scheduler.yield().then(this.#endSlice);
    }
    if (now > this.#sliceEndsAt) return undefined;
    this.running++;
    this.takenAt = now;
    return this.ready.take(now);
  }

  release(job: Job): void {
    this.running--;
    this.ready.ended(job);
    const time = Math.max(0, performance.now() - job.startedAt);
    this.#meanTime = this.#meanTime === Infinity ? time : this.#meanTime + (time - this.#meanTime) / 8;
  }

  #awaitsRenewal({ route }: Job): boolean {
    const renewal = route.claim.renewal?.();
    if (!renewal) return false;
    if (renewal !== this.#renewal) void renewal.then(this.#retry);
    this.#renewal = renewal;
    return true;
  }

  readonly #endSlice = (): void => {
    this.#sliceEndsAt = undefined;
    this.#retry();
  };
}
