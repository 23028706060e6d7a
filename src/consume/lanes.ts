import { ChurnMap } from "../support/churn.ts";
import type { Clock } from "../support/clock.ts";
import type { Cancel } from "../support/time.ts";
import type { Job } from "./job.ts";
import type { Route } from "./route.ts";

/** The events of one key. */
export interface Lane {
  readonly key: string;
  /** The one job that is on offer or running. */
  active: Job | undefined;
  queue: Job[];
  /** Early versions, which the queue goes past. */
  early: Job[] | undefined;
}

/** Milliseconds, or a promise that never rejects. */
export type Wait = number | Promise<void>;

function lowestVersion(jobs: readonly Job[], below: number): number {
  let index = -1;
  let lowest = below;
  jobs.forEach(({ event: { version } }, at) => {
    if (version !== undefined && version < lowest) [index, lowest] = [at, version];
  });
  return index;
}

function onceResolved(promise: Promise<void>, action: () => void): Cancel {
  let cancelled = false;
  void promise.then(() => cancelled || action());
  return () => {
    cancelled = true;
  };
}

/** Keeps each key's events in order, by offering only one of them at a time. A job with no key is offered at once. */
export class Lanes {
  readonly #lanes = new ChurnMap<string, Lane>();
  readonly #offer: (job: Job) => void;
  readonly #afterTimer: () => void;
  readonly #clock: Clock;

  /** `afterTimer` follows the offers that no call led to. */
  constructor(offer: (job: Job) => void, afterTimer: () => void, clock: Clock) {
    this.#clock = clock;
    this.#offer = offer;
    this.#afterTimer = afterTimer;
  }

  add(job: Job, key: string | undefined): void {
    job.route.add(job);
    if (key !== undefined) {
      job.lane = this.#lanes.get(key);
      if (!job.lane) {
        job.lane = { key, active: job, queue: [], early: undefined };
        this.#lanes.set(key, job.lane);
      }
    }
    if (!job.lane || job.lane.active === job) this.#offer(job);
    else this.#enqueue(job, "back");
  }

  /** The active job is settled, or left to the broker. */
  finish(job: Job): void {
    job.route.remove(job);
    const { lane } = job;
    if (!lane) return;
    lane.active = undefined;
    const awaited = lane.early?.[lowestVersion(lane.early, Infinity)];
    if (awaited) {
      this.#endWait(awaited);
      lane.queue.unshift(awaited);
    }
    this.#advance(lane);
  }

  /** A queued job is settled, having run in the active one's batch. */
  remove(job: Job): void {
    const { queue } = job.lane as Lane;
    const index = queue.indexOf(job);
    if (index === 0) queue.shift();
    else if (index > 0) queue.splice(index, 1);
    job.route.remove(job);
  }

  /** The active job waits at the head of its lane. */
  rest(job: Job, wait: Wait): void {
    this.#startWait(job, wait, () => (job.lane ? this.#advance(job.lane) : this.#offer(job)));
    if (!job.lane) return;
    job.lane.active = undefined;
    this.#enqueue(job, "front");
  }

  /** The active job steps aside until another of its key is done. After `ms` it rejoins, behind all that were read. */
  hold(job: Job, lane: Lane, ms: number): void {
    this.#startWait(job, ms, () => this.#enqueue(job, "back"));
    lane.active = undefined;
    lane.early ??= [];
    lane.early.push(job);
    job.route.early.add(job);
    job.route.earlyBytes += job.size;
    this.#advance(lane);
  }

  /** Takes a held job out of its lane for good. */
  detach(held: Job): void {
    this.#endWait(held);
    const lane = held.lane as Lane;
    held.lane = undefined;
    this.#advance(lane);
  }

  /** Forgets the route's jobs, but for the active ones. */
  evict(route: Route): void {
    for (const job of route.waiting) this.#endWait(job);
    for (const lane of this.#lanes.values()) {
      if (lane.queue.some((job) => job.route === route)) lane.queue = lane.queue.filter((job) => job.route !== route);
      this.#advance(lane);
    }
  }

  #enqueue(job: Job, end: "front" | "back"): void {
    const lane = job.lane as Lane;
    if (end === "front") lane.queue.unshift(job);
    else lane.queue.push(job);
    this.#advance(lane);
  }

  #advance(lane: Lane): void {
    if (lane.active) return;
    const head = lane.queue[0];
    if (!head) {
      if (!lane.early?.length) this.#lanes.delete(lane.key);
      return;
    }
    lane.active = head.cancelWait ? this.#takeLowerVersion(lane, head) : lane.queue.shift();
    if (lane.active) this.#offer(lane.active);
  }

  /** A head that waits for a retry may have failed only because it came early. */
  #takeLowerVersion({ queue }: Lane, head: Job): Job | undefined {
    const index = head.event.version === undefined ? -1 : lowestVersion(queue, head.event.version);
    return index < 0 || queue[index]?.cancelWait ? undefined : queue.splice(index, 1)[0];
  }

  #startWait(job: Job, wait: Wait, then: () => void): void {
    const end = (): void => {
      this.#endWait(job);
      then();
      this.#afterTimer();
    };
    job.route.waiting.add(job);
    job.cancelWait = typeof wait === "number" ? this.#clock.after(wait, end) : onceResolved(wait, end);
  }

  #endWait(job: Job): void {
    const { route, lane } = job;
    job.cancelWait?.();
    job.cancelWait = undefined;
    route.waiting.delete(job);
    if (!route.early.delete(job)) return;
    route.earlyBytes -= job.size;
    lane?.early?.splice(lane.early.indexOf(job), 1);
  }
}
