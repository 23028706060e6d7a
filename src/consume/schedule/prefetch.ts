import { type Claim, type FetchLimit, MAX_WINDOW, partitionWindow } from "../../port/transport.ts";
import type { ConsumerSettings } from "../settings.ts";
import type { RateLimit } from "./rate-limit.ts";
import { type ReadAllowance, Throughput } from "./read-budget.ts";
import type { Route } from "./route.ts";
import type { Scheduler } from "./scheduler.ts";

const MIB = 1024 * 1024;
const SMALLEST_READ = 8;

export interface PrefetchSettings extends Pick<ConsumerSettings, "concurrency" | "largestBatch" | "external"> {
  readonly partitions: number;
  readonly scheduler: Scheduler;
  readonly rateLimit: RateLimit | undefined;
  readonly allowance: ReadAllowance;
}

/** The most that an instance holds of one route. The partitions of a group share one budget. */
export function windowOf(claim: Claim, { partitions, concurrency }: PrefetchSettings): FetchLimit {
  if (claim.partition === undefined) return { events: Math.max(MAX_WINDOW, 2 * concurrency), bytes: 16 * MIB };
  const events = partitionWindow(partitions);
  return { events: Math.max(events, Math.ceil((2 * concurrency) / partitions)), bytes: (32 * MIB) / partitions };
}

/** Says when to read a route, and how much. */
export class Prefetch {
  readonly route: Route;
  readonly #settings: PrefetchSettings;
  readonly #throughput = new Throughput();
  /** Twice what keeps this route's part of the slots at work. */
  readonly #leastRead: number;
  #readSize = 0;
  #measuredDone = 0;

  constructor(route: Route, settings: PrefetchSettings) {
    const { claim } = route;
    const { concurrency, largestBatch, partitions } = settings;
    const share = Math.ceil((concurrency * (largestBatch || 1)) / (claim.partition === undefined ? 1 : partitions));
    this.route = route;
    this.#settings = settings;
    this.#leastRead = Math.max(2 * share, SMALLEST_READ);
  }

  /** Waits until a read is worth making. Undefined once the route is closed. */
  async next(onWait?: () => void): Promise<FetchLimit | undefined> {
    while (!this.route.closed) {
      this.#measure();
      const limit = this.#limit();
      if (limit) return limit;
      onWait?.();
      await this.route.until(() => this.route.closed || this.#limit());
    }
    return undefined;
  }

  /** Whether the slots could use more of this route's events, room or no room. */
  get isWanted(): boolean {
    return !this.#settings.scheduler.pool.paused && this.#demandIfOwned() > 0;
  }

  get isBlocked(): boolean {
    return this.#limit() === undefined;
  }

  /** Sizes reads by how fast the route gets through them, and by how much of the bus's work other groups do. */
  #measure(): void {
    const { counts, window } = this.route;
    const [done, now] = [counts.done - this.#measuredDone, performance.now()];
    const wanted = Math.ceil(this.#throughput.add(done, now) * this.#settings.allowance(done, now));
    this.#measuredDone = counts.done;
    this.#readSize = Math.min(Math.max(wanted, this.#leastRead), Math.ceil(window.events / 4));
  }

  #limit(): FetchLimit | undefined {
    const { route } = this;
    const { window, claim } = route;
    const bytes = window.bytes - route.bytes - route.diverted.bytes;
    const free = window.events - route.jobs - route.diverted.events;
    // While there is work in hand, a small read is not worth the trip.
    if (claim.exclusive && route.busy > 0 && (free < window.events / 4 || bytes < window.bytes / 4)) return undefined;
    const events = Math.min(free, claim.exclusive ? this.#demandIfOwned() : this.#demandIfShared());
    return events > 0 && bytes > 0 ? { events, bytes, spare: free - events } : undefined;
  }

  /**
   * The window is for reading past slow keys, and is filled only when they leave slots short of work. Events that are
   * read early outlive the young heap, which costs both time and several times their size.
   */
  #demandIfOwned(): number {
    const { route } = this;
    const { pool, routes } = this.#settings.scheduler;
    const limited = this.#settings.rateLimit?.waiting ?? 0;
    const fairShare = (pool.running + pool.ready.length + limited) / routes.size;
    const hasItsShare = route.jobs >= this.#readSize / 2 && route.busy >= fairShare / 2;
    return hasItsShare && (pool.isStocked() || limited >= pool.size) ? 0 : this.#readSize;
  }

  /** Takes only what will start soon, since another instance may be free for the rest. */
  #demandIfShared(): number {
    const { route } = this;
    const { concurrency, largestBatch, external, rateLimit, scheduler } = this.#settings;
    // With no key, an external event that waits for a retry keeps its slot, so that one slot keeps the source's order.
    const most = external && !external.key ? concurrency * (largestBatch || 1) - route.jobs : Infinity;
    const { lookahead } = scheduler.pool;
    const idle = concurrency + lookahead - route.busy;
    let slots = most !== Infinity ? most : idle >= lookahead / 2 ? idle : 0;
    if (rateLimit) {
      // A keyed backlog takes every call as it comes free, so the shared route keeps one event in the same line.
      const needsAPlace = rateLimit.waiting + scheduler.pool.ready.length > 0 && route.busy === route.slots;
      slots = Math.min(slots, Math.max(rateLimit.free() - rateLimit.waiting, needsAPlace ? 1 : 0));
    }
    if (largestBatch === 0) return slots;
    const batches = slots - Math.floor(route.counts.batch / largestBatch);
    return batches > 0 ? Math.min(Math.max(batches, largestBatch), most) : 0;
  }
}
