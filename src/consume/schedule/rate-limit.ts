import type { Clock } from "../../support/clock.ts";
import { Fifo } from "../../support/fifo.ts";
import type { RateLimitOptions } from "../settings.ts";
import type { Job, WaitList } from "./job.ts";
import { oldestOf, type Throttle } from "./throttle.ts";

/**
 * Allows `max` handler calls in any `per` milliseconds. A job reserves a call when it passes and spends it when its
 * handler starts, so a slow filter cannot bunch calls up, and an event that reaches no handler costs nothing.
 */
export class RateLimit implements Throttle {
  readonly #options: RateLimitOptions;
  readonly #clock: Clock;
  readonly #held: WaitList = { reason: "rate-limit", jobs: new Set() };
  readonly #reserved = new Set<Job>();
  /** When each recent call stops counting. */
  readonly #expiries = new Fifo<number>();

  constructor(options: RateLimitOptions, clock: Clock) {
    this.#options = options;
    this.#clock = clock;
  }

  get waiting(): number {
    return this.#held.jobs.size;
  }

  /** The calls that could be reserved now. */
  free(): number {
    const now = this.#clock.elapsed();
    while ((this.#expiries.at(0) ?? Infinity) <= now) this.#expiries.shift();
    return this.#options.max - this.#expiries.length - this.#reserved.size;
  }

  admit(job: Job): WaitList | undefined {
    if (this.waiting > 0 || this.free() <= 0) return this.#held;
    this.#reserved.add(job);
    return undefined;
  }

  /** It asks for a timer even if no job waits, since a route may be waiting to read. */
  release(): Job | number {
    if (this.free() <= 0) return (this.#expiries.at(0) ?? Infinity) - this.#clock.elapsed();
    const oldest = oldestOf(this.#held);
    if (oldest) this.#reserved.add(oldest);
    return oldest ?? Infinity;
  }

  spend(job: Job): void {
    this.#reserved.delete(job);
    this.#expiries.push(this.#clock.elapsed() + this.#options.per);
  }

  left(job: Job): boolean {
    return this.#reserved.delete(job);
  }
}
