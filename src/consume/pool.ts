import { scheduler } from "node:timers/promises";
import { ChurnSet } from "../support/churn.ts";
import { Fifo } from "../support/fifo.ts";
import type { RateLimit } from "./flow/rate-limit.ts";
import type { Job } from "./job.ts";

/** How long handlers may follow one another before timers and sockets get a turn. */
const TIME_SLICE = 10;
/** The pool wants this much work in hand beyond its slots, to cover a trip to the broker. */
const LOOKAHEAD_TIME = 20;
const MAX_LOOKAHEAD = 2048;
/** A job is behind once it has waited this many times as long as is usual, and long enough to matter. */
const BEHIND_FACTOR = 1.5;
const LEAST_TIME_BEHIND = 50;
const WAITS_AVERAGED = 256;

/**
 * A group's `concurrency` slots, given out in the order that jobs were offered. Taking turns, a key that has fallen
 * behind would never catch up. So such keys go first, but at every other start and on a quarter of the slots at most.
 */
export class Pool {
  readonly running: ChurnSet<Job> = new ChurnSet();
  readonly #size: number;
  readonly #start: (job: Job) => void;
  readonly #onHungry: () => void;
  readonly #limit: RateLimit | undefined;
  readonly #ready = new Fifo<Job>();
  readonly #readyAndBehind = new Fifo<Job>();
  /** The jobs that were put first, until they give up their slots. */
  readonly #favoured = new ChurnSet<Job>();
  #favouredLast = false;
  #meanWait = 0;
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
    return this.#ready.length + this.#readyAndBehind.length;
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
    const mayFavour = job.lane && this.#ready.length > 0 && this.#favoured.size < this.#size >> 2;
    if (mayFavour && performance.now() - job.readAt > Math.max(BEHIND_FACTOR * this.#meanWait, LEAST_TIME_BEHIND)) {
      this.#favoured.add(job);
      this.#readyAndBehind.push(job);
    } else this.#ready.push(job);
  }

  release(job: Job): void {
    this.running.delete(job);
    this.#favoured.delete(job);
    job.route.running--;
    job.route.busy--;
    const time = Math.max(0, performance.now() - job.startedAt);
    this.#meanTime = this.#meanTime === Infinity ? time : this.#meanTime + (time - this.#meanTime) / 8;
  }

  /** Takes back jobs that have not started. */
  withdraw(chosen: (job: Job) => boolean): Job[] {
    const withdrawn: Job[] = [];
    for (const job of [...this.#readyAndBehind.takeAll(), ...this.#ready.takeAll()]) {
      this.#favoured.delete(job);
      if (!chosen(job)) this.#ready.push(job);
      else {
        job.route.busy--;
        withdrawn.push(job);
      }
    }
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
      const isTheirTurn = this.#readyAndBehind.length > 0 && (!this.#favouredLast || this.#ready.length === 0);
      const line = isTheirTurn ? this.#readyAndBehind : this.#ready;
      if (this.#awaitsRenewal(line.at(0) as Job)) break;
      const job = line.shift() as Job;
      this.#favouredLast = isTheirTurn;
      this.#meanWait += (now - job.readAt - this.#meanWait) / WAITS_AVERAGED;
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
