/**
 * Lets a handler run on after its route has changed hands. Its instance raises a counter as a heartbeat, and ends by
 * writing the result there. The route's new owner watches the counter, and holds the key back meanwhile.
 */
import { LanebusError } from "../../errors.ts";
import { type Claim, type Delivery, LEASE_TIME, type StartCounter } from "../../port/transport.ts";
import { ignore } from "../../support/async.ts";
import type { Clock } from "../../support/clock.ts";
import { type Cancel, sleep } from "../../support/time.ts";
import { newWord } from "../../support/token.ts";

const BEAT_INTERVAL = LEASE_TIME / 4;
const RETRY_INTERVAL = 250;
/** The holder gives up before the watcher does, so no two clocks need agree. */
const TRUST_TIME = LEASE_TIME - 1000;
const POLL_INTERVAL = 250;

/** How many of the jobs were settled, from the first on. If none was, their failed attempts. */
export type RunResult = { readonly settled: number } | { readonly attempts: number };

/** Heartbeats are odd, and results are even. */
const countOf = (result: RunResult): number => ("settled" in result ? 4 * result.settled : 4 * result.attempts + 2);
const resultOf = (count: number): RunResult =>
  count % 4 === 0 ? { settled: count / 4 } : { attempts: (count - 2) / 4 };

/** What answers for the running jobs of one key, in place of their route's claim. */
export class RunLease implements Claim {
  readonly id: string = newWord(16);
  readonly exclusive = true;
  readonly partition = undefined;
  readonly draining: AbortSignal = AbortSignal.abort();
  readonly #lost = new AbortController();
  readonly lost: AbortSignal = this.#lost.signal;
  readonly #counter: StartCounter;
  readonly #clock: Clock;
  #trustedUntil = 0;
  #cancelLapse: Cancel | undefined;

  constructor(counter: StartCounter, clock: Clock) {
    this.#counter = counter;
    this.#clock = clock;
    this.#renew(clock.elapsed());
  }

  held(): boolean {
    if (this.#clock.elapsed() >= this.#trustedUntil) this.#lapse();
    return !this.lost.aborted;
  }

  lose(reason: LanebusError): void {
    this.#lost.abort(reason);
  }

  /** Keeps the lease until `ended`, and then stores the result. */
  async keep(ended: AbortSignal, result: () => RunResult): Promise<void> {
    const timer: Clock["after"] = (ms, action) => this.#clock.after(ms, action);
    await sleep(BEAT_INTERVAL, ended, timer);
    for (let beat = 1; this.held(); beat += 2) {
      const [sentAt, isLast] = [this.#clock.elapsed(), ended.aborted];
      const stored = await this.#counter.write(this.id, isLast ? countOf(result()) : beat).then(() => true, ignore);
      if (stored && isLast) break;
      if (stored && this.held()) this.#renew(sentAt);
      await (stored ? sleep(BEAT_INTERVAL, ended, timer) : sleep(RETRY_INTERVAL, this.lost, timer));
    }
    this.#cancelLapse?.();
  }

  async read(): Promise<readonly Delivery[]> {
    return [];
  }

  ack(): void {}

  history(): undefined {}

  recordAttempts(): void {}

  mustKeep(): boolean {
    return true;
  }

  #renew(from: number): void {
    this.#trustedUntil = from + TRUST_TIME;
    this.#cancelLapse?.();
    this.#cancelLapse = this.#clock.after(this.#trustedUntil - this.#clock.elapsed(), () => this.#lapse());
  }

  #lapse(): void {
    const message =
      "This instance was cut off from the broker, or frozen, while it finished an event of a partition that it had handed over. The event will be delivered again.";
    if (!this.lost.aborted) this.lose(new LanebusError("OWNERSHIP_LOST", message));
  }
}

/** Gives the result that the lease ended with. Undefined if it ran out, or at `stop`. */
export async function awaitLeaseEnd(
  counter: StartCounter,
  id: string,
  clock: Clock,
  stop: AbortSignal,
): Promise<RunResult | undefined> {
  let last: number | undefined;
  let since = 0;
  while (!stop.aborted) {
    const askedAt = clock.elapsed();
    const count = await counter.read(id).catch(() => undefined);
    if (count && count % 2 === 0) return resultOf(count);
    if (count === undefined || count !== last) [last, since] = [count, clock.elapsed()];
    else if (askedAt - since >= LEASE_TIME) break;
    await sleep(POLL_INTERVAL, stop, (ms, action) => clock.after(ms, action));
  }
  return undefined;
}
