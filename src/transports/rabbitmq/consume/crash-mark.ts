import { ignore } from "../../../support/async.ts";
import { endsWithin } from "../../../support/time.ts";
import type { CounterStore } from "../state/counters.ts";

const MARKING_TIME = 5000;

/**
 * Tells crashes from handovers, which the broker counts alike. A reader marks its queue while it has redelivered
 * messages in hand. One that finds the mark there already has followed a reader that vanished with them.
 */
export class CrashMark {
  found = false;
  readonly #counters: CounterStore;
  readonly #key: string;
  #placing: Promise<unknown> | undefined;

  constructor(counters: CounterStore, queue: string) {
    this.#counters = counters;
    this.#key = queue;
  }

  /** While nothing can be stored, as during an alarm, nothing is suspected: consuming must go on. */
  place(): Promise<unknown> {
    const note = (before: number): void => {
      this.found ||= before > 0;
    };
    this.#placing ??= endsWithin(MARKING_TIME, this.#counters.swap(this.#key, 1).then(note));
    return this.#placing;
  }

  /** A mark that is left behind costs only time. */
  async remove(): Promise<void> {
    if (!this.#placing) return;
    this.#placing = undefined;
    this.found = false;
    await this.#counters.swap(this.#key, 0).catch(ignore);
  }
}
