import { Bell } from "../support/async.ts";
import type { Claim, Room } from "../transport/port.ts";
import type { Job } from "./job.ts";
import { Pace, type ReadAllowance } from "./pace.ts";
import { Reruns } from "./rerun.ts";

const MIB = 1024 * 1024;

/** The most that an instance holds of one route. The partitions of a group share one budget. */
export function windowOf(claim: Claim, partitions: number, concurrency: number): Room {
  if (claim.partition === undefined) return { events: Math.max(4096, 2 * concurrency), bytes: 16 * MIB };
  const events = Math.min(4096, Math.max(256, Math.ceil(16_384 / partitions)));
  return { events: Math.max(events, Math.ceil((2 * concurrency) / partitions)), bytes: (32 * MIB) / partitions };
}

/** The engine's side of a claim: what it holds of the route, and when to read more. */
export class Route {
  readonly claim: Claim;
  readonly window: Room;
  readonly pace: Pace;
  readonly reruns: Reruns;
  /** Jobs with a timer: those waiting for a retry or for a missing version. */
  readonly waiting: Set<Job> = new Set();
  /** Those of them that wait for a version. */
  readonly early: Set<Job> = new Set();
  earlyBytes = 0;
  jobs = 0;
  /** Jobs that failed under an earlier owner. */
  failedBefore = 0;
  /** Jobs that have a slot, or lack only that. */
  busy = 0;
  running = 0;
  /** Jobs that could run, and wait for a batch to fill. */
  gathered = 0;
  /** Jobs in running batches, whose slots may be those of another route's jobs. */
  batched = 0;
  /** Draining or lost: nothing more starts. */
  closed = false;
  #bytes = 0;
  #wantsRoom = false;
  readonly #changed = new Bell();
  readonly #demand: (route: Route) => number;

  /** `demand` gives the number of events that are wanted now, whatever the window. `share` is the number that keeps this route's part of the slots at work. */
  constructor(claim: Claim, window: Room, share: number, allowance: ReadAllowance, demand: (route: Route) => number) {
    this.claim = claim;
    this.window = window;
    this.reruns = new Reruns(window.events);
    this.pace = new Pace(2 * share, Math.ceil(window.events / 4), allowance);
    this.#demand = demand;
  }

  add(job: Job): void {
    this.jobs++;
    if (job.failedBefore) this.failedBefore++;
    this.#bytes += job.size;
  }

  remove(job: Job): void {
    this.pace.settled();
    this.jobs--;
    if (job.failedBefore) this.failedBefore--;
    this.#bytes -= job.size;
  }

  /** Call after any change to the counts. */
  poke(): void {
    if (this.closed || (this.#wantsRoom && this.#room())) this.#changed.ring();
  }

  /** Undefined once the route is closed. */
  async nextRoom(): Promise<Room | undefined> {
    while (!this.closed) {
      this.pace.measure();
      const room = this.#room();
      this.#wantsRoom = !room;
      if (room) return room;
      await this.#changed.wait();
    }
    return undefined;
  }

  async quiet(): Promise<void> {
    while (this.running + this.batched > 0 && !this.claim.lost.aborted) await this.#changed.wait();
  }

  #room(): Room | undefined {
    const { window } = this;
    const bytes = window.bytes - this.#bytes;
    const free = window.events - this.jobs;
    // While there is work in hand, a small read is not worth the trip.
    if (this.claim.exclusive && this.busy > 0 && (free < window.events / 4 || bytes < window.bytes / 4))
      return undefined;
    const events = Math.min(free, this.#demand(this));
    return events > 0 && bytes > 0 ? { events, bytes, spare: free - events } : undefined;
  }
}
