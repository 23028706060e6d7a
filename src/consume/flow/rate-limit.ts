import type { Clock } from "../../support/clock.ts";
import { Fifo } from "../../support/fifo.ts";
import type { Cancel } from "../../support/time.ts";
import type { Job } from "../job.ts";
import type { Route } from "../route.ts";
import type { RateLimitOptions } from "../settings.ts";

/**
 * Allows `max` handler calls in any `per` milliseconds. A job reserves a call when it gets its slot and spends it when
 * its handler starts, so a slow filter cannot bunch calls up, and an event that reaches no handler costs nothing.
 */
export class RateLimit {
  readonly #options: RateLimitOptions;
  readonly #clock: Clock;
  readonly #onFree: () => void;
  /** When each recent call stops counting. */
  readonly #expiries = new Fifo<number>();
  readonly #reserved = new Set<Job>();
  #cancelWake: Cancel | undefined;

  /** `onFree` is called when time has made room for a call. */
  constructor(options: RateLimitOptions, clock: Clock, onFree: () => void) {
    this.#options = options;
    this.#clock = clock;
    this.#onFree = onFree;
  }

  /** The calls that could be reserved now. */
  free(): number {
    const now = this.#clock.elapsed();
    while ((this.#expiries.at(0) ?? Infinity) <= now) this.#expiries.shift();
    const free = this.#options.max - this.#expiries.length - this.#reserved.size;
    const next = this.#expiries.at(0);
    if (free <= 0 && next !== undefined) this.#cancelWake ??= this.#clock.after(next - now, this.#wake);
    return free;
  }

  reserve(job: Job): void {
    this.#reserved.add(job);
  }

  spend(job: Job): void {
    this.#reserved.delete(job);
    this.#expiries.push(this.#clock.elapsed() + this.#options.per);
    this.free();
  }

  /** Whether the job still had its reservation. */
  refund(job: Job): boolean {
    return this.#reserved.delete(job);
  }

  /** How many of a shared route's events could start at once, given that `waiting` jobs lack only a slot. */
  demand(route: Route, waiting: number): number {
    // A keyed backlog takes every call as it comes free, so the shared route keeps one event in the same queue.
    const keepsItsPlace = waiting > 0 && route.busy === route.running;
    return Math.max(this.free() - waiting, keepsItsPlace ? 1 : 0);
  }

  rest(): void {
    this.#cancelWake?.();
    this.#cancelWake = undefined;
  }

  readonly #wake = (): void => {
    this.#cancelWake = undefined;
    this.#onFree();
  };
}
