import { createHash } from "node:crypto";
import { LanebusError } from "../../errors.ts";
import { partitionOf } from "../../event/partition.ts";
import type { RouteStore } from "../../port/route-store.ts";
import type { Connection } from "../../port/transport.ts";
import { Lines } from "../../support/async.ts";
import { type Cancel, endsWithin } from "../../support/time.ts";
import { newToken } from "../../support/token.ts";
import { findStuck } from "../observe/stuck.ts";
import type { Job } from "../schedule/job.ts";
import type { Lane } from "../schedule/lane.ts";
import { Route } from "../schedule/route.ts";
import type { Scheduler } from "../schedule/scheduler.ts";
import type { ConsumerSettings } from "../settings.ts";
import { CatchUpClaim } from "./catch-up.ts";
import { Journal } from "./journal.ts";
import { addPage, isFinished, type Slot } from "./key-queue.ts";
import { LowerVersions, versionOfJob } from "./lower-versions.ts";
import { paginate, writePage } from "./pages.ts";
import type { Persist } from "./persist.ts";
import { Shelf } from "./shelf.ts";

/** The events that are in hand from a route's key queues may take this many of its windows. */
const CATCH_UP_WINDOWS = 4;
/** An event behind a queue that is running waits this long for it to end, before it is added to it. */
const PATIENCE = 500;
const COMMIT_TIME = 2500;
const LETTER_WRITERS = 4;
const RELEASES_REMEMBERED = 10_000;

interface ParkingSetup {
  readonly settings: ConsumerSettings;
  readonly connection: Connection;
  readonly scheduler: Scheduler;
  readonly route: Route;
  readonly store: RouteStore;
  readonly persist: Persist;
  readonly stop: AbortController;
  /** A queue has events that can run, so `catchUp` has to be read. */
  onOpen(): void;
  /** A letter is to be replayed or removed by this instance. */
  onLetterDue(): void;
}

function digestOf({ event, delivery }: Job): string {
  return createHash("sha256").update(event.id).update(delivery.body).digest("base64url").slice(0, 11);
}

/**
 * Stands between an owned route and the scheduler. A key that has a queue gets its events through that queue, and the
 * route's copies are acked once the queue has them. The key takes them from the route again only when the broker knows
 * that its queue is finished, since a crash before that would run old events after newer ones.
 */
export class Parking {
  readonly journal: Journal;
  readonly claim: CatchUpClaim;
  /** Answers for the jobs that come from the queues. */
  readonly catchUp: Route;
  /** The keys of letters that are to be removed, by their tokens. */
  readonly stray: Map<string, string> = new Map();
  /** The tokens whose letters are gone, and for which a drop has been sent. */
  readonly orphans: Set<string> = new Set();
  readonly shelf: Shelf;
  readonly #setup: ParkingSetup;
  /** For an early version whose time is up, the `givenOf` at which its queue has been read as far as it then went. */
  readonly #readTargets = new WeakMap<Job, number>();
  /** By key, the jobs that were read for a queue and are not in it yet. */
  readonly #diverted = new Map<string, Job[]>();
  /** The keys whose diverted jobs go into the next commit. */
  readonly #due = new Set<string>();
  /** The keys whose dead letter is being stored. */
  readonly #preparing = new Map<string, { job: Job; token: string }>();
  readonly #lower = new LowerVersions();
  readonly #keysByToken = new Map<string, string>();
  /** The tokens whose replays are known to be repeats. */
  readonly #released = new Set<string>();
  readonly #letterWriters = new Lines(LETTER_WRITERS);
  #cancelPatience: Cancel | undefined;

  constructor(text: string, setup: ParkingSetup) {
    const { route, settings, store, persist, stop, connection } = setup;
    const { claim } = route;
    const window = { events: CATCH_UP_WINDOWS * route.window.events, bytes: CATCH_UP_WINDOWS * route.window.bytes };
    const report = (error: LanebusError): void => settings.reporter.report("error", error);
    this.#setup = setup;
    this.journal = new Journal(text, { store, persist, stop, beforeCommit: this.#writeDue, onFinished: this.#finish });
    const { journal } = this;
    this.claim = new CatchUpClaim({ claim, store, persist, connection, journal, window, isOpen: this.#isOpen, report });
    this.shelf = new Shelf(settings.clock, (key) => this.open(key));
    this.catchUp = new Route(this.claim, window);
    this.catchUp.parking = route.parking = this;
  }

  /** Takes up what the last owner left. */
  start(): void {
    for (const { key, preparing, parkedBy, releasedBy, replayDue } of this.journal.queues.values()) {
      if (preparing !== undefined) this.#abandon(key, preparing);
      if (releasedBy !== undefined) this.#released.add(releasedBy);
      if (parkedBy === undefined) this.open(key);
      else if (this.#setup.settings.parkKeys) this.#keysByToken.set(parkedBy, key);
      else this.#unpark(key);
      if (replayDue) this.#setup.onLetterDue();
    }
  }

  /** Takes a job that was read from the route. */
  readonly admit = (job: Job): void => {
    const { key } = job.event;
    if (job.note?.releases !== undefined && this.#release(job, job.note.releases)) return;
    const { queues } = this.journal;
    const queue = key === undefined || queues.size === 0 ? undefined : queues.get(key);
    if (!queue) this.#setup.scheduler.add(job);
    else if (job.crashes > 0 && queue.parkedEvent === digestOf(job)) this.#ackAfterCommit(job);
    else if (queue.missing === undefined || versionOfJob(job) !== queue.missing) this.#divert(queue.key, job);
    else {
      this.write(queue.key, [job], "front");
      this.journal.edit(queue.key, (each) => Object.assign(each, { missing: undefined, replayDue: true }));
      this.journal.afterCommit(this.#setup.onLetterDue);
    }
  };

  /** Takes a job that was read from its key's queue. */
  readonly admitQueued = (job: Job): void => {
    this.#lower.read(job);
    this.#setup.scheduler.add(job);
  };

  /** For a job that has begun to wait. The version that it waits for may be further back in its key's queue. */
  readPast({ event, wait }: Job): void {
    const key = event.key as string;
    if (wait?.list.reason === "version" || this.#lower.has(key)) this.open(key);
  }

  /** Whether a dead letter of the job would park its key. */
  parks({ lane }: Job): boolean {
    const { settings, connection, route } = this.#setup;
    if (!lane || !settings.parkKeys) return false;
    // If other software has put it on the wrong route, a replay would not come this way.
    return settings.external !== undefined || partitionOf(lane.key, connection.partitions) === route.claim.partition;
  }

  /**
   * Has `storeLetter` called with the token that the letter must carry, and parks the key. False if the broker would not
   * have it. The token is stored first, so that after a crash the next owner can tell a letter whose event will come again.
   */
  async park(job: Job, storeLetter: (token: string) => Promise<boolean>): Promise<boolean> {
    const { key } = job.lane as Lane<Job>;
    const token = this.#prepare(job);
    const isKnown = await endsWithin(COMMIT_TIME, new Promise<void>((resolve) => this.journal.afterCommit(resolve)));
    const isStored = isKnown && (await this.#letterWriters.run(() => job.route.claim.held() && storeLetter(token)));
    if (!isStored || this.#preparing.get(key)?.job !== job) return false;
    const missing = job.failure?.reason === "version-gap" ? job.gap?.missing : undefined;
    this.#preparing.delete(key);
    const parkedEvent = job.route === this.catchUp ? undefined : digestOf(job);
    this.journal.edit(key, (queue) =>
      Object.assign(queue, { preparing: undefined, parkedBy: token, parkedEvent, missing }),
    );
    if (job.route === this.catchUp) job.ack();
    else this.#ackAfterCommit(job);
    this.claim.forget(key);
    this.journal.hurry();
    this.#readmit(key);
    return true;
  }

  #prepare(job: Job): string {
    const { scheduler } = this.#setup;
    const lane = job.lane as Lane<Job>;
    const token = this.#preparing.get(lane.key)?.token ?? newToken();
    this.#preparing.set(lane.key, { job, token });
    this.#keysByToken.set(token, lane.key);
    this.journal.edit(lane.key, (queue) => Object.assign(queue, { preparing: token }));
    const behind = lane.all.filter((other) => other !== job && this.covers(other));
    scheduler.withdraw(lane, behind);
    for (const other of behind) if (!this.claim.letGo(other.delivery)) this.#divert(lane.key, other);
    return token;
  }

  /** The letter with this token may exist, but its event was not settled. */
  #abandon(key: string, token: string): void {
    this.#released.add(token);
    this.stray.set(token, key);
    this.#setup.onLetterDue();
  }

  /** The letter is known to be gone. */
  strayRemoved(token: string): void {
    const key = this.stray.get(token) as string;
    this.stray.delete(token);
    if (this.journal.queues.get(key)?.preparing !== token) return;
    this.journal.edit(key, (queue) => Object.assign(queue, { preparing: undefined }));
  }

  /** Moves a lane into its key's queue. Only the jobs that are running or waiting stay in memory, as the queue's. */
  spill(lane: Lane<Job>): void {
    const jobs = lane.all.filter((job) => this.covers(job) && !job.acked);
    const behind = jobs.filter(({ state }) => state === "queued");
    const unqueued = jobs.filter(({ route }) => route !== this.catchUp);
    const slots = this.write(lane.key, unqueued, "back");
    this.#setup.scheduler.withdraw(lane, behind);
    for (const job of behind) this.claim.letGo(job.delivery);
    this.#setup.onOpen();
    unqueued.forEach((job, index) => {
      if (job.state === "done") return;
      this.claim.adopt(lane.key, job.delivery, slots[index] as Slot, job.crashes);
      this.#setup.scheduler.transfer(job, this.catchUp);
    });
    // There is no ack to come that would ask for more.
    if (behind.length === jobs.length) this.open(lane.key);
  }

  /** Lets go of a key's last job in memory, which is from its queue and is waiting. */
  shelve(job: Job, ms: number): void {
    const { scheduler, connection } = this.#setup;
    const lane = job.lane as Lane<Job>;
    const [stuck] = findStuck([], [job], 1, connection.now()).stuck;
    this.shelf.put(lane.key, ms, { stuck, isHeld: job.wait?.list.reason === "breaker" });
    scheduler.withdraw(lane, [job]);
    this.claim.letGo(job.delivery);
  }

  /** For an early version whose time is up: whether the missing one may yet be among the events that its key had by then. */
  mayHaveMissing(job: Job): boolean {
    const { lane } = job;
    if (!lane || !this.journal.queues.has(lane.key)) return false;
    if (lane.jobs.some((other) => versionOfJob(other) === job.gap?.missing)) return true;
    const [given, outside] = [this.claim.givenOf(lane.key), this.countOutside(lane)];
    const target = this.#readTargets.get(job) ?? given + outside;
    this.#readTargets.set(job, target);
    return outside > 0 && given < target;
  }

  /** Adds jobs to a key's queue, and acks them where they were read once that is stored. */
  write(key: string, jobs: readonly Job[], at: "front" | "back"): Slot[] {
    const { store, connection } = this.#setup;
    const pages = paginate(jobs);
    const slots = (at === "front" ? pages.toReversed() : pages).map((members) => {
      const { length } = members;
      const name = this.journal.edit(key, (queue) => addPage(queue, length, at));
      const parts = writePage(name, members, connection.now(), store.pageSize);
      const page = { name, length, parts: parts.length };
      this.journal.putPages(parts);
      return members.map((_, index) => ({ page, index }));
    });
    for (const job of jobs) if (!job.acked) this.#ackAfterCommit(job);
    return (at === "front" ? slots.toReversed() : slots).flat();
  }

  /** Has the key's queue read, if it may run. */
  open(key: string): void {
    if (!this.#isOpen(key) || this.journal.queues.get(key)?.size === 0) return;
    this.#setup.onOpen();
    this.claim.want(key);
  }

  covers({ route }: Job): boolean {
    return route.parking === this;
  }

  /** The events of a lane's key that are not in the lane: those in its queue, and on their way there. */
  countOutside(lane: Lane<Job>): number {
    const inHand = lane.all.filter((job) => job.route === this.catchUp && !job.acked).length;
    const queued = this.journal.queues.get(lane.key)?.size ?? 0;
    return Math.max(0, queued - inHand) + (this.#diverted.get(lane.key)?.length ?? 0);
  }

  isPreparing(key: string): boolean {
    return this.#preparing.has(key);
  }

  /** For a route that has closed. A job of it that was about to park its key never will. */
  leave(route: Route): void {
    for (const [key, { job, token }] of this.#preparing) {
      if (job.route !== route) continue;
      this.#preparing.delete(key);
      this.#keysByToken.delete(token);
      if (route !== this.#setup.route) this.#abandon(key, token);
      this.#readmit(key);
      this.open(key);
    }
    if (route !== this.#setup.route) return;
    this.#cancelPatience?.();
    this.shelf.clear();
  }

  readonly #isOpen = (key: string): boolean => {
    const queue = this.journal.queues.get(key);
    if (!queue || queue.parkedBy !== undefined || queue.running) return false;
    return !this.#preparing.has(key) && !this.shelf.get(key);
  };

  /** False if the job is no more than an event. */
  #release(job: Job, token: string): boolean {
    const key = this.#keysByToken.get(token);
    const isSpent = job.note?.drops || this.#released.has(token);
    if (key === undefined) {
      if (isSpent) this.#ackAfterCommit(job);
      else if (this.#setup.settings.parkKeys) this.#refuseLate(job);
      else return false;
      return true;
    }
    if (this.#preparing.has(key)) {
      this.#divert(key, job);
      return true;
    }
    this.#keysByToken.delete(token);
    this.#unpark(key);
    if (this.orphans.delete(token) && isSpent) {
      const { group, reporter } = this.#setup.settings;
      reporter.log("warn", `In group "${group}", the dead letter of parked key "${key}" is gone, so the key goes on.`);
    }
    if (isSpent) this.#ackAfterCommit(job);
    else {
      // Even with nothing behind it: left on the route, it would look late to the next owner.
      this.write(key, [job], "front");
      this.journal.edit(key, (queue) => Object.assign(queue, { releasedBy: token }));
      this.open(key);
    }
    this.#released.add(token);
    if (this.#released.size > RELEASES_REMEMBERED)
      this.#released.delete(this.#released.values().next().value as string);
    return true;
  }

  /**
   * The key has gone on, so the replay would run behind later events. Most likely it is a repeat, but that is not known:
   * the key may have been freed without it. So it is neither run nor thrown away.
   */
  #refuseLate(job: Job): void {
    const message = `Key "${job.event.key}" had gone on when this replay came. If a replay was interrupted, the event has probably run: drop this letter. Replay it to run it behind the later events.`;
    job.giveUp("dead-letter", "late-replay", new LanebusError("LATE_REPLAY", message));
    this.#setup.scheduler.add(job);
  }

  #unpark(key: string): void {
    const unparked = { parkedBy: undefined, parkedEvent: undefined, missing: undefined, replayDue: undefined };
    this.journal.edit(key, (queue) => Object.assign(queue, unparked));
    this.open(key);
  }

  #divert(key: string, job: Job): void {
    const { route, settings } = this.#setup;
    const jobs = this.#diverted.get(key);
    if (jobs) jobs.push(job);
    else this.#diverted.set(key, [job]);
    job.route.divert(job, 1);
    if (this.journal.queues.get(key)?.parkedBy !== undefined || route.fullness > 1 / 4) this.#makeDue(key);
    if (route.closed) return;
    this.#cancelPatience ??= settings.clock.after(PATIENCE, () => {
      this.#cancelPatience = undefined;
      for (const each of this.#diverted.keys()) this.#makeDue(each);
    });
  }

  #makeDue(key: string): void {
    this.#due.add(key);
    this.journal.hurry();
  }

  readonly #writeDue = (): void => {
    for (const key of this.#due) {
      const queue = this.journal.queues.get(key);
      if (!queue || isFinished(queue) || this.#preparing.has(key)) continue;
      const first = this.#setup.scheduler.laneOf(key)?.jobs[0];
      const shelved = this.shelf.get(key)?.stuck;
      const hasFailed = Boolean(first?.retry ?? shelved);
      const { front, back } = this.#lower.place(
        key,
        this.#takeDiverted(key),
        (first?.event ?? shelved)?.version,
        hasFailed,
      );
      this.write(key, front, "front");
      this.write(key, back, "back");
      if (front.length > 0) this.shelf.take(key);
      // While a job of the key's is under way, its ack asks for more.
      if (!first || (hasFailed && this.#lower.has(key))) this.open(key);
    }
    this.#due.clear();
  };

  readonly #finish = (key: string): void => {
    this.claim.forget(key);
    this.#lower.forget(key);
    this.#readmit(key);
    this.#setup.scheduler.dispatch();
    this.#setup.route.changed();
  };

  #readmit(key: string): void {
    for (const job of this.#takeDiverted(key)) if (!job.route.closed) this.admit(job);
  }

  #takeDiverted(key: string): Job[] {
    const jobs = this.#diverted.get(key) ?? [];
    this.#diverted.delete(key);
    for (const job of jobs) job.route.divert(job, -1);
    return jobs;
  }

  #ackAfterCommit(job: Job): void {
    const { route, delivery } = job;
    route.divert(job, 1);
    this.journal.afterCommit(() => {
      route.claim.ack(delivery);
      route.divert(job, -1);
      route.counts.done++;
      route.changed();
    });
  }
}
