import type { Clock } from "../../support/clock.ts";
import { Fifo } from "../../support/fifo.ts";
import type { Cancel } from "../../support/time.ts";
import type { Job } from "../job.ts";
import type { Route } from "../route.ts";

interface BinSetup {
  readonly size: number;
  readonly wait: number;
  readonly clock: Clock;
  /** Whether a job that is queued behind one of the bin's own belongs here too. */
  fits(job: Job): boolean;
  onDue(): void;
}

/**
 * Jobs that could run now, and wait to go in one batch. Each brings along those queued right behind it in its lane.
 * The oldest leads: it alone queues for a slot, and takes the others only once it has one, so a batch that had to
 * wait is a full one.
 */
export class Bin {
  leader: Job | undefined;
  readonly #setup: BinSetup;
  readonly #waiting = new Fifo<{ readonly job: Job; readonly due: number }>();
  #cancelTimer: Cancel | undefined;

  constructor(setup: BinSetup) {
    this.#setup = setup;
  }

  add(job: Job): void {
    job.route.gathered++;
    this.#waiting.push({ job, due: this.#setup.clock.elapsed() + this.#setup.wait });
  }

  /** Gives a new leader, if there is none and a batch is full or has waited long enough. */
  elect(): Job | undefined {
    const oldest = this.#waiting.at(0);
    if (this.leader || !oldest) return undefined;
    const { clock, onDue } = this.#setup;
    const left = oldest.due - clock.elapsed();
    if (left > 0 && !this.#isFull()) {
      this.#cancelTimer ??= clock.after(left, () => {
        this.#cancelTimer = undefined;
        onDue();
      });
      return undefined;
    }
    this.#stopTimer();
    this.leader = this.#shift();
    return this.leader;
  }

  /** The leader's batch. A key's jobs are side by side, in order, and all but the first stay in their lane's queue. */
  take(leader: Job): Job[] {
    const batch: Job[] = [];
    this.#addRun(leader, batch);
    while (batch.length < this.#setup.size && this.#waiting.length > 0) this.#addRun(this.#shift(), batch);
    return batch;
  }

  /** Takes back the route's jobs. A leader is not among them: it is with the pool or the breaker. */
  withdraw(route: Route): Job[] {
    if (this.leader?.route === route) this.leader = undefined;
    const withdrawn: Job[] = [];
    for (const entry of this.#waiting.takeAll()) {
      if (entry.job.route === route) withdrawn.push(entry.job);
      else this.#waiting.push(entry);
    }
    route.gathered -= withdrawn.length;
    this.#stopTimer();
    return withdrawn;
  }

  #isFull(): boolean {
    const { size } = this.#setup;
    if (this.#waiting.length >= size) return true;
    const batch: Job[] = [];
    for (let index = 0; index < this.#waiting.length; index++) this.#addRun(this.#waiting.at(index)?.job as Job, batch);
    return batch.length >= size;
  }

  #addRun(head: Job, batch: Job[]): void {
    const { size, fits } = this.#setup;
    batch.push(head);
    for (const job of head.lane?.queue ?? []) {
      if (batch.length >= size || job.route !== head.route || !fits(job)) break;
      batch.push(job);
    }
  }

  #shift(): Job {
    const job = this.#waiting.shift()?.job as Job;
    job.route.gathered--;
    return job;
  }

  #stopTimer(): void {
    this.#cancelTimer?.();
    this.#cancelTimer = undefined;
  }
}
