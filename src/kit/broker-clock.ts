import { hostOffset } from "../support/clock.ts";
import { every } from "../support/time.ts";

/** A smaller change is taken for drift, or for the error of a reading. */
const SMALLEST_STEP = 2500;
const HOST_CHECK_INTERVAL = 1000;

/**
 * A broker's time, carried from one reading to the next by the monotonic clock, so that no step of this host's moves it.
 * It follows a step of the broker's, as a bus that starts later would, and keeps that out of ages.
 */
export class BrokerClock {
  /** The sum of the broker's steps. Less this, `now` runs evenly. */
  stepped = 0;
  /** The broker's steps forward, oldest first. */
  readonly #skips: { readonly to: number; readonly by: number }[] = [];
  #hostOffset = hostOffset();
  #offset = this.#hostOffset;
  #wasRead = false;

  now(): number {
    return performance.now() + this.#offset;
  }

  set(time: number): void {
    const by = time - this.now();
    if (this.#wasRead && Math.abs(by) > SMALLEST_STEP) {
      this.stepped += by;
      if (by > 0) this.#skips.push({ to: time, by });
    }
    this.#offset += by;
    this.#hostOffset = hostOffset();
    this.#wasRead = true;
  }

  /** For a stamp made since `sentAt`. A slow answer says little, so it moves the clock only if it proves it wrong. */
  observe(stamp: number, sentAt: number): void {
    const now = this.now();
    this.set(this.#wasRead && sentAt + this.#offset <= stamp && stamp <= now ? now : stamp);
  }

  /** What the broker's clock would have shown at `time`, had it been set as it is now. In doubt it errs recent. */
  restate(time: number): number {
    let restated = time;
    for (const { to, by } of this.#skips) if (restated < to) restated = Math.min(restated + by, to);
    // The broker may have gone back with this host, and be stamping by a time that has not been read yet.
    const back = this.#hostOffset - hostOffset();
    if (back > SMALLEST_STEP) restated += back;
    return restated > this.now() + SMALLEST_STEP ? this.now() : restated;
  }

  ageOf(time: number): number {
    return this.now() - this.restate(time);
  }

  /** The latest stamp that is sure to be `ms` old. */
  ago(ms: number): number {
    const time = this.now() - ms + Math.min(0, hostOffset() - this.#hostOffset);
    return this.#skips.reduceRight((stamp, { to, by }) => (stamp < to ? stamp - by : stamp), time);
  }

  /** Calls `read` every `interval`, and when this host's clock steps, since the broker may be on the same machine. */
  keep(read: () => Promise<void>, interval: number, stop: AbortSignal): Promise<void> {
    let [readAt, seen] = [performance.now(), this.#hostOffset];
    return every(HOST_CHECK_INTERVAL, stop, async () => {
      const hasStepped = [seen, this.#hostOffset].some((offset) => Math.abs(hostOffset() - offset) > SMALLEST_STEP);
      if (!hasStepped && performance.now() - readAt < interval) return;
      [readAt, seen] = [performance.now(), hostOffset()];
      await read();
    });
  }
}
