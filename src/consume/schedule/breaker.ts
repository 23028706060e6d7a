import type { Clock } from "../../support/clock.ts";
import type { Job, WaitList } from "./job.ts";
import { oldestOf, type Throttle } from "./throttle.ts";

const MIN_WAITING = 10;
const FAILING_TIME = 10_000;
const MAX_OPEN_TIME = 3_600_000;
export const PROBE_INTERVAL = 1000;
/** Another instance may take a retry, so an event counts as waiting only until shortly after its retry is due. */
const RETRY_SLACK = 2000;
const MAX_TRACKED = 100;

/** When everything fails, the cause is not the events. So it lets through one a second, and no attempts are spent. */
export class Breaker implements Throttle {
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
  /** It stayed open for the longest time allowed, and opens again only after a success. */
  #spent = false;

  constructor(clock: Clock, onChange: (news: string) => void) {
    this.#clock = clock;
    this.#onChange = onChange;
  }

  get isOpen(): boolean {
    return this.#openedAt !== undefined;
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
    if (now - this.#openedAt >= MAX_OPEN_TIME) {
      this.#spent = true;
      this.#close("has been failing for an hour, and its events now spend their attempts again");
      return oldest;
    }
    const probe = this.#newestUntried() ?? oldest;
    this.#probed.add(probe);
    this.#nextProbeAt = now + PROBE_INTERVAL;
    return probe;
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

  /** Call when a retryable attempt has failed, before it is counted. */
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
    const ofAnotherType = untried.findLast(({ event }) => !this.#failedTypes.has(event.type));
    return ofAnotherType ?? untried.findLast(({ attempts }) => attempts === 0) ?? untried.at(-1);
  }

  #close(news: string): void {
    this.#openedAt = undefined;
    this.#probed = new WeakSet();
    this.#onChange(news);
  }
}
