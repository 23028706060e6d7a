import { earliest } from "../../support/time.ts";

/** Events that come back within one such step share a record, so an outage takes no memory for each. */
const STEP = 1000;

/** The age of the events that this instance has sent back to wait on the broker, which dates them by their return. */
export class Requeued {
  /** By the time of their return, when the oldest first became due. */
  readonly #due = new Map<number, number>();
  #sweptAt = 0;

  add(due: number, delay: number, now: number): void {
    if (Math.abs(now - this.#sweptAt) >= STEP) this.#sweep(now);
    const back = Math.ceil((now + delay) / STEP) * STEP;
    this.#due.set(back, Math.min(due, this.#due.get(back) ?? due));
  }

  oldest(now: number): number | undefined {
    this.#sweep(now);
    return earliest([...this.#due.values()]);
  }

  #sweep(now: number): void {
    this.#sweptAt = now;
    for (const back of this.#due.keys()) if (back < now) this.#due.delete(back);
  }
}
