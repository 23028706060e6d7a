import type { LanebusError } from "../../errors.ts";
import type { RouteStore } from "../../port/route-store.ts";
import type { Connection } from "../../port/transport.ts";
import { Condition, ignore, onAbort } from "../../support/async.ts";
import { endsWithin } from "../../support/time.ts";
import type { Breakers } from "../schedule/breaker.ts";
import type { Job } from "../schedule/job.ts";
import { Prefetch, type PrefetchSettings } from "../schedule/prefetch.ts";
import type { Route } from "../schedule/route.ts";
import type { ConsumerSettings } from "../settings.ts";
import { awaitRunning, type HandoverSetup, leaveRunning, type Straggler } from "./handover.ts";
import { LetterKeeper } from "./letter-keeper.ts";
import { LocalStore } from "./local-store.ts";
import { Parking } from "./parking.ts";
import { type Persist, persisting } from "./persist.ts";
import type { Shelf } from "./shelf.ts";
import { Spill } from "./spill.ts";

/** How long a handover waits for running handlers, before the route goes without their keys. */
const HANDOVER_PATIENCE = 750;
/** What is not stored by then is done again by the next owner. */
const LAST_COMMIT_TIME = 2500;

interface OwnedRoutesSetup extends Pick<HandoverSetup, "scheduler" | "interrupt"> {
  readonly settings: ConsumerSettings;
  readonly connection: Connection;
  readonly prefetch: PrefetchSettings;
  /** Notified when a job ends, or a route is lost. */
  readonly jobEnded: Condition;
  /** Reads a route until it closes. */
  read(prefetch: Prefetch, admit: ((job: Job) => void) | undefined, onWait?: () => void): Promise<void>;
  readonly breakers: Breakers;
}

/** Runs the routes whose keys can have queues, from the opening of their stores to their handover. */
export class OwnedRoutes {
  readonly #setup: OwnedRoutesSetup;
  readonly #handover: HandoverSetup;
  readonly #parkings = new Set<Parking>();
  readonly #changed = new Condition();
  readonly #spills = new Set<Spill>();
  readonly #stragglers = new Set<Promise<void>>();
  readonly #localStores = new Map<number | undefined, LocalStore>();
  readonly #faults = new Map<object, LanebusError>();
  readonly #persist: Persist;
  readonly #letters: LetterKeeper;

  constructor(setup: OwnedRoutesSetup) {
    const { settings, connection } = setup;
    this.#setup = setup;
    this.#handover = { ...setup, clock: settings.clock, counter: connection.starts(settings.group) };
    this.#letters = new LetterKeeper(settings, connection, this.#parkings);
    this.#persist = persisting(this.#faults, (error) => {
      // An outage is reported as it begins.
      if (!connection.problem()) settings.reporter.report("warn", error);
    });
  }

  problem(): string | undefined {
    if (this.#faults.size > 0) return this.#faults.values().next().value?.message;
    if (![...this.#spills].some(({ isStalled }) => isStalled)) return undefined;
    return "a route is full of events that fail, are slow or cannot be made dead letters, so its others wait. Fix their cause";
  }

  get shelves(): Shelf[] {
    return [...this.#parkings].map(({ shelf }) => shelf);
  }

  /** Resolves once the route may be handed on. Undefined if the route is none of these. */
  consume(route: Route): Promise<void> | undefined {
    const { settings, connection } = this.#setup;
    const { claim } = route;
    if (!settings.ordered) return undefined;
    if (claim.store) return this.#own(route, claim.store);
    if (settings.external && connection.journals) return this.#follow(route);
    if (!settings.broadcast) return undefined;
    // It outlives the claim, since what it holds has been acked.
    const store = this.#localStores.get(claim.partition) ?? new LocalStore();
    this.#localStores.set(claim.partition, store);
    return this.#own(route, store);
  }

  /** Call when a job has been made a dead letter that parks its key. */
  parked(): void {
    this.#letters.watch();
  }

  /** For a group that has left for good. Waits for the handlers that have outlived their routes. */
  async close(): Promise<void> {
    await Promise.all([...this.#stragglers, ...[...this.#localStores.values()].map((store) => store.clear())]);
  }

  async #own(route: Route, store: RouteStore): Promise<void> {
    const { claim } = route;
    const stop = new AbortController();
    onAbort(claim.lost, () => stop.abort());
    let catchingUp: Promise<void> | undefined;
    const onOpen = (): void => {
      catchingUp ??= this.#read((parking as Parking).catchUp, parking as Parking);
    };
    const { settings, connection, scheduler } = this.#setup;
    const open = async (): Promise<Parking> =>
      new Parking(await store.open(), {
        settings,
        connection,
        scheduler,
        route,
        store,
        persist: this.#persist,
        stop,
        onOpen,
        onLetterDue: this.#letters.takeDue,
      });
    scheduler.open(route);
    const parking = (await this.#persist(open, claim.draining))?.value;
    if (!parking || claim.draining.aborted) return;
    this.#parkings.add(parking);
    this.#changed.notify();
    parking.start();
    awaitRunning(parking, this.#handover);
    if (parking.journal.queues.size > 0) this.#letters.watch();
    await this.#read(route, parking);
    await this.#handOver(route, store, parking);
    stop.abort();
    await catchingUp;
    scheduler.remove(parking.catchUp);
    this.#parkings.delete(parking);
    this.#changed.notify();
    if (this.#parkings.size === 0) this.#letters.stop();
  }

  /** The replays of an external group share the lanes of its source, and so its queues. */
  async #follow(route: Route): Promise<void> {
    const { draining, lost } = route.claim;
    const current = (): Parking | undefined => [...this.#parkings].find(({ claim }) => !claim.draining.aborted);
    for (const signal of [draining, lost]) onAbort(signal, this.#changed.notify);
    while (!current() && !draining.aborted) await this.#changed.wait();
    const parking = current();
    if (!parking) return;
    route.parking = parking;
    await this.#setup.read(new Prefetch(route, this.#setup.prefetch), parking.admit);
    // Its acks may be waiting for a commit.
    if (!parking.claim.draining.aborted) {
      while (route.counts.running > 0 && !lost.aborted) await this.#setup.jobEnded.wait();
      await endsWithin(LAST_COMMIT_TIME, parking.journal.flush());
      parking.leave(route);
    } else while (this.#parkings.has(parking) && !lost.aborted) await this.#changed.wait();
  }

  async #read(route: Route, parking: Parking): Promise<void> {
    const prefetch = new Prefetch(route, this.#setup.prefetch);
    const { settings, scheduler, breakers } = this.#setup;
    const spill = new Spill({ clock: settings.clock, scheduler, breakers, parking, prefetch });
    this.#spills.add(spill);
    await this.#setup.read(prefetch, route === parking.catchUp ? parking.admitQueued : parking.admit, spill.watch);
    spill.stop();
    this.#spills.delete(spill);
  }

  async #handOver(route: Route, store: RouteStore, parking: Parking): Promise<void> {
    const { lost } = route.claim;
    const stragglers: Straggler[] = [];
    while (!(await this.#isQuietSoon(parking))) {
      if (!(await store.hasSuccessor().catch(ignore)) || lost.aborted) continue;
      for (const straggler of leaveRunning(parking, this.#handover)) {
        stragglers.push(straggler);
        this.#stragglers.add(straggler.ended);
        void straggler.ended.then(() => this.#stragglers.delete(straggler.ended));
      }
    }
    parking.leave(route);
    parking.claim.forgetAll();
    const flushed = parking.journal.flush();
    const abort = (): void => {
      for (const { lease } of stragglers) lease.lose(lost.reason as LanebusError);
    };
    // Until the broker knows of the leases, it is the claim that keeps others off their keys.
    onAbort(lost, abort);
    await Promise.race([flushed, Promise.all(stragglers.map(({ ended }) => ended))]);
    if (!lost.aborted) await endsWithin(LAST_COMMIT_TIME, flushed);
    lost.removeEventListener("abort", abort);
  }

  async #isQuietSoon(parking: Parking): Promise<boolean> {
    const { scheduler, jobEnded, settings } = this.#setup;
    const isQuiet = (): boolean =>
      parking.claim.lost.aborted ||
      [...scheduler.routes].every((route) => route.parking !== parking || route.counts.running === 0);
    let isLate = false;
    const cancel = settings.clock.after(HANDOVER_PATIENCE, () => {
      isLate = true;
      jobEnded.notify();
    });
    while (!isQuiet() && !isLate) await jobEnded.wait();
    cancel();
    return isQuiet();
  }
}
