import type { Clock } from "../../support/clock.ts";
import type { Cancel } from "../../support/time.ts";
import type { Breakers } from "../schedule/breaker.ts";
import type { Job } from "../schedule/job.ts";
import type { Lane } from "../schedule/lane.ts";
import type { Prefetch } from "../schedule/prefetch.ts";
import type { Scheduler } from "../schedule/scheduler.ts";
import type { Parking } from "./parking.ts";

/** A crowded route that settles less than half of its window in this time is held up. */
const CHECK_INTERVAL = 500;
const CROWDED = 1 / 2;
const ROOMY = 1 / 4;
/** A route is not read past this while it has work in hand. */
const FULL = 3 / 4;

interface SpillSetup {
  readonly clock: Clock;
  readonly scheduler: Scheduler;
  readonly parking: Parking;
  readonly prefetch: Prefetch;
  readonly breakers: Breakers;
}

/** Makes room in a window that is full of the events of failing or slow keys, so that the route is read past them. */
export class Spill {
  /** The route should be read, and no room could be made. */
  isStalled = false;
  readonly #setup: SpillSetup;
  #cancelCheck: Cancel | undefined;

  constructor(setup: SpillSetup) {
    this.#setup = setup;
  }

  /** Call when the route is not being read. */
  readonly watch = (): void => {
    const { route } = this.#setup.prefetch;
    if (this.#cancelCheck || route.fullness <= CROWDED) return;
    const before = route.counts.done;
    this.#cancelCheck = this.#setup.clock.after(CHECK_INTERVAL, () => {
      this.#cancelCheck = undefined;
      this.#check(route.counts.done - before);
      this.watch();
    });
  };

  stop(): void {
    this.#cancelCheck?.();
    this.isStalled = false;
  }

  #check(settled: number): void {
    const { scheduler, parking, prefetch, breakers } = this.#setup;
    const { route } = prefetch;
    const isHeldUp = route.fullness > CROWDED && settled < route.window.events / 2;
    const taken = (): number => Math.max(route.jobs / route.window.events, route.bytes / route.window.bytes);
    this.isStalled = false;
    // While every handler fails, there is nothing to read on for.
    if (!isHeldUp || !prefetch.isWanted || breakers.areAllOpen) return;
    for (const lane of scheduler.lanes.filter((each) => this.#isStuck(each)).sort((a, b) => b.size - a.size)) {
      // Each key keeps its first event in memory.
      if (taken() <= ROOMY || (route !== parking.catchUp && parking.catchUp.fullness >= FULL)) break;
      parking.spill(lane);
    }
    this.isStalled = route !== parking.catchUp && taken() >= FULL && route.counts.batch === 0;
    if (this.isStalled) breakers.overflowed();
  }

  #isStuck({ key, jobs }: Lane<Job>): boolean {
    const { parking, prefetch } = this.#setup;
    const [first] = jobs;
    if (!first || first.state === "ready" || first.wait?.list.reason === "batch") return false;
    return jobs.some(({ route }) => route === prefetch.route) && !parking.isPreparing(key);
  }
}
