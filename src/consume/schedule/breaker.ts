import type { Clock } from "../../support/clock.ts";
import type { Listener } from "../settings.ts";
import type { Job, WaitList } from "./job.ts";
import { oldestOf, type Throttle } from "./throttle.ts";

const MIN_WAITING = 10;
const FAILING_TIME = 10_000;
const MAX_OPEN_TIME = 3_600_000;
export const PROBE_INTERVAL = 1000;
/** Another instance may take a retry, so an event counts as waiting only until shortly after its retry is due. */
const RETRY_SLACK = 2000;
const MAX_TRACKED = 100;
const LEAST_ABSENCE = 5000;
const MOST_ABSENCE = 60_000;

/** A breaker for each handler, so that one which fails holds up no other. */
export class Breakers implements Throttle {
  readonly #clock: Clock;
  readonly #handlers: number;
  readonly #onChange: (pattern: string, news: string) => void;
  /** Only of the handlers that have failed. */
  readonly #byListener = new Map<Listener | undefined, Breaker>();
  readonly #all: Breaker[] = [];

  constructor(clock: Clock, handlers: number, onChange: (pattern: string, news: string) => void) {
    this.#clock = clock;
    this.#handlers = handlers;
    this.#onChange = onChange;
  }

  get isAnyHolding(): boolean {
    return this.#all.some(({ isHolding }) => isHolding);
  }

  get areAllOpen(): boolean {
    return this.#all.filter(({ isOpen }) => isOpen).length >= this.#handlers;
  }

  of({ listener }: Job): Breaker | undefined {
    return this.#all.length === 0 ? undefined : this.#byListener.get(listener);
  }

  /** How long a held event that has to make room stays away: half as long as its breaker has been open. */
  absenceOf(job: Job): number {
    return Math.min(Math.max((this.of(job)?.age ?? 0) / 2, LEAST_ABSENCE), MOST_ABSENCE);
  }

  /** Call when a retryable attempt has failed, before it is counted. */
  failed(job: Job): void {
    const { listener } = job;
    if (!this.#byListener.has(listener)) {
      const breaker = new Breaker(this.#clock, (news) => this.#onChange(listener?.pattern ?? job.event.type, news));
      this.#byListener.set(listener, breaker);
      this.#all.push(breaker);
    }
    this.of(job)?.failed(job);
  }

  succeeded(job: Job): void {
    for (const breaker of this.#all) breaker.othersWork = true;
    this.of(job)?.succeeded();
  }

  /** There is no room for more held events. Those that hold up a handler that works go back to spending attempts. */
  overflowed(): void {
    for (const breaker of this.#all)
      if (breaker.isOpen && breaker.othersWork) breaker.giveUp("is holding up handlers that work");
  }

  admit(job: Job): WaitList | undefined {
    return this.of(job)?.admit();
  }

  release(): Job | number {
    let askIn = Infinity;
    for (const breaker of this.#all) {
      const next = breaker.release();
      if (typeof next !== "number") return next;
      askIn = Math.min(askIn, next);
    }
    return askIn;
  }
}

/** When a handler fails on everything, the cause is not the events. So one a second is tried, and no attempts are spent. */
class Breaker {
  /** Whether another handler has succeeded since this breaker opened. */
  othersWork = false;
  readonly #clock: Clock;
  readonly #onChange: (news: string) => void;
  readonly #held: WaitList = { reason: "breaker", jobs: new Set() };
  readonly #retryDueById = new Map<string, number>();
  /** Since the last success. */
  readonly #failedTypes = new Set<string>();
  #failingSince = 0;
  #openedAt: number | undefined;
  #nextProbeAt = 0;
  #probed = new WeakSet<Job>();
  /** It has given up, and opens again only after a success. */
  #spent = false;

  constructor(clock: Clock, onChange: (news: string) => void) {
    this.#clock = clock;
    this.#onChange = onChange;
  }

  get isOpen(): boolean {
    return this.#openedAt !== undefined;
  }

  /** Whether it is open, and not merely for lack of an event to try. */
  get isHolding(): boolean {
    const since = this.#clock.elapsed() - RETRY_SLACK;
    return this.isOpen && (this.#held.jobs.size > 0 || [...this.#retryDueById.values()].some((due) => due >= since));
  }

  /** The time that it has been open. */
  get age(): number {
    return this.#clock.elapsed() - (this.#openedAt ?? Infinity);
  }

  admit(): WaitList | undefined {
    if (this.#openedAt === undefined) return undefined;
    if (this.#held.jobs.size === 0) this.#nextProbeAt = this.#clock.elapsed() + PROBE_INTERVAL;
    return this.#held;
  }

  release(): Job | number {
    const oldest = oldestOf(this.#held);
    if (!oldest || this.#openedAt === undefined) return oldest ?? Infinity;
    const now = this.#clock.elapsed();
    if (now < this.#nextProbeAt) return this.#nextProbeAt - now;
    if (this.age >= MAX_OPEN_TIME) {
      this.giveUp("has been failing for an hour");
      return oldest;
    }
    const probe = this.#newestUntried() ?? oldest;
    this.#probed.add(probe);
    this.#nextProbeAt = now + PROBE_INTERVAL;
    return probe;
  }

  giveUp(why: string): void {
    this.#spent = true;
    this.#close(`${why}, and its events now spend their attempts again`);
  }

  succeeded(): void {
    if (this.#retryDueById.size > 0) this.#retryDueById.clear();
    if (this.#failedTypes.size > 0) this.#failedTypes.clear();
    this.#spent = false;
    if (this.#openedAt !== undefined) this.#close("is back at full speed");
  }

  /** A probe that never reached a handler has shown nothing, so the next need not wait. */
  passedOver(job: Job): void {
    if (this.#openedAt !== undefined && this.#probed.has(job)) this.#nextProbeAt = 0;
  }

  failed(job: Job): void {
    const now = this.#clock.elapsed();
    if (this.#failedTypes.size < MAX_TRACKED) this.#failedTypes.add(job.event.type);
    for (const [id, due] of this.#retryDueById) {
      if (due + RETRY_SLACK < now && id !== job.event.id) this.#retryDueById.delete(id);
    }
    if (this.#retryDueById.size === 0) this.#failingSince = now;
    if (this.isOpen || this.#spent || now - this.#failingSince < FAILING_TIME) return;
    if (this.#retryDueById.size < MIN_WAITING) return;
    this.#openedAt = now;
    this.othersWork = false;
    this.#onChange("is failing on every event, and now tries one a second");
  }

  willRetry({ event }: Job, delay: number): void {
    const due = this.#retryDueById;
    due.delete(event.id);
    due.set(event.id, this.#clock.elapsed() + delay);
    if (due.size > MAX_TRACKED) due.delete(due.keys().next().value as string);
  }

  gaveUp({ event }: Job): void {
    this.#retryDueById.delete(event.id);
  }

  /** It is the likeliest to succeed. An event that comes back through the broker is not new, however late it was read. */
  #newestUntried(): Job | undefined {
    const untried = [...this.#held.jobs].filter((job) => !this.#probed.has(job) && job.note?.due === undefined);
    // A handler for a pattern may fail on one type alone.
    const ofAnotherType = untried.findLast(({ event }) => !this.#failedTypes.has(event.type));
    return ofAnotherType ?? untried.findLast(({ attempts }) => attempts === 0) ?? untried.at(-1);
  }

  #close(news: string): void {
    this.#openedAt = undefined;
    this.#probed = new WeakSet();
    this.#onChange(news);
  }
}
