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
/** A route that has had no room for this many checks is stalled. */
const CHECKS_BEFORE_STALL = 6;
/** Each key that has a queue takes some memory. So an outage makes queues for no more keys than this many windows hold. */
const WINDOWS_OF_KEYS = 4;

interface SpillSetup {
  readonly clock: Clock;
  readonly scheduler: Scheduler;
  readonly parking: Parking;
  readonly prefetch: Prefetch;
  readonly breakers: Breakers;
}

/** Makes room in a window that is full of the events of failing or slow keys, so that the route is read past them. */
export class Spill {
  readonly #setup: SpillSetup;
  #checksWithNoRoom = 0;
  #cancelCheck: Cancel | undefined;

  constructor(setup: SpillSetup) {
    this.#setup = setup;
  }

  /** The route should be read, and no room could be made. While every handler fails, that is the breakers' news. */
  get isStalled(): boolean {
    return this.#checksWithNoRoom >= CHECKS_BEFORE_STALL && !this.#setup.breakers.areAllOpen;
  }

  /** Call when the route is not being read. */
  readonly watch = (): void => {
    const { route } = this.#setup.prefetch;
    if (this.#cancelCheck || route.fullness <= CROWDED) return;
    const [done, readAt] = [route.counts.done, route.readAt];
    this.#cancelCheck = this.#setup.clock.after(CHECK_INTERVAL, () => {
      this.#cancelCheck = undefined;
      const isWanted = this.#isWanted() && route.counts.done - done < route.window.events / 2;
      if (isWanted) this.#makeRoom();
      const hasNoRoom = isWanted && route.readAt === readAt && this.#setup.prefetch.isBlocked;
      this.#checksWithNoRoom = hasNoRoom ? this.#checksWithNoRoom + 1 : 0;
      if (this.isStalled) this.#setup.breakers.overflowed();
      this.watch();
    });
  };

  stop(): void {
    this.#cancelCheck?.();
    this.#checksWithNoRoom = 0;
  }

  /** The queues' events may take half of their window by design, and are known to be there or not. */
  #isWanted(): boolean {
    const { parking, prefetch } = this.#setup;
    const { route } = prefetch;
    const isCrowded =
      route === parking.catchUp ? route.fullness >= FULL && parking.claim.isAwaited : route.fullness > CROWDED;
    return isCrowded && prefetch.isWanted;
  }

  #makeRoom(): void {
    const { scheduler, parking, prefetch } = this.#setup;
    const { route } = prefetch;
    const isRoomy = (): boolean =>
      Math.max(route.jobs / route.window.events, route.bytes / route.window.bytes) <= ROOMY;
    const lanes = scheduler.lanes.filter((each) => this.#isStuck(each)).sort((a, b) => b.size - a.size);
    for (const lane of lanes) {
      if (isRoomy()) return;
      if (parking.journal.open < WINDOWS_OF_KEYS * route.window.events || route === parking.catchUp)
        parking.spill(lane);
    }
    // Each key has kept its first event.
    for (const lane of route === parking.catchUp ? lanes : []) if (!isRoomy()) this.#shelve(lane);
  }

  #shelve(lane: Lane<Job>): void {
    const { parking, breakers, clock } = this.#setup;
    const [first, ...others] = lane.all;
    const wait = first?.wait;
    if (!wait || others.length > 0 || first.stage !== "handler" || first.route !== parking.catchUp) return;
    if (wait.list.reason === "retry") parking.shelve(first, wait.until - clock.elapsed());
    else if (wait.list.reason === "breaker") parking.shelve(first, breakers.absenceOf(first));
  }

  #isStuck({ key, jobs }: Lane<Job>): boolean {
    const { parking, prefetch } = this.#setup;
    const [first] = jobs;
    if (!first || first.state === "ready" || first.wait?.list.reason === "batch") return false;
    return jobs.some(({ route }) => route === prefetch.route) && !parking.isPreparing(key);
  }
}
