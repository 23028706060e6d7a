import { asBrokerError } from "../port/errors.ts";
import { ignore } from "../support/async.ts";
import { Backoff } from "../support/backoff.ts";
import { afterUnref, type Cancel, sleep } from "../support/time.ts";
import type { Faults } from "./faults.ts";

/** A reader that has waited this long without breaking is taken to work. */
const PROVING_TIME = 2000;
const MAX_EARLY_BREAKS = 3;

/** Keeps a reader open through outages. */
export class Reopening<Reader extends { close(): Promise<void> }> {
  readonly #open: () => Promise<Reader>;
  readonly #stop: AbortSignal;
  readonly #faults: Faults;
  readonly #close: (reader: Reader) => Promise<void>;
  #reader: Reader | undefined;

  constructor(
    open: () => Promise<Reader>,
    stop: AbortSignal,
    faults: Faults,
    close = (reader: Reader): Promise<void> => reader.close(),
  ) {
    this.#close = close;
    this.#open = open;
    this.#stop = stop;
    this.#faults = faults;
  }

  get reader(): Reader | undefined {
    return this.#reader;
  }

  /** Undefined only once `stop` has aborted. */
  async use<T>(read: (reader: Reader) => Promise<T>): Promise<T | undefined> {
    let earlyBreaks = 0;
    let backoff: Backoff | undefined;
    while (!this.#stop.aborted) {
      let cancelProof: Cancel | undefined;
      try {
        if (!this.#reader) {
          this.#reader = await this.#open();
          if (earlyBreaks < MAX_EARLY_BREAKS) this.#faults.clear(this);
          cancelProof = afterUnref(PROVING_TIME, () => {
            earlyBreaks = 0;
            this.#faults.clear(this);
          });
        }
        const result = await read(this.#reader);
        if (cancelProof) this.#faults.clear(this);
        return result;
      } catch (error) {
        cancelProof?.();
        // A reader that breaks and reopens is not worth a word, unless it goes on doing so.
        if (!this.#reader || ++earlyBreaks >= MAX_EARLY_BREAKS) this.#faults.set(this, asBrokerError(error));
        await this.#closeReader();
        // The first failure is tried again at once.
        if (backoff) await sleep(backoff.next(), this.#stop);
        backoff ??= new Backoff(50, 500);
      } finally {
        cancelProof?.();
      }
    }
    return undefined;
  }

  close(): Promise<void> {
    this.#faults.clear(this);
    return this.#closeReader();
  }

  async #closeReader(): Promise<void> {
    const reader = this.#reader;
    this.#reader = undefined;
    if (reader) await this.#close(reader).catch(ignore);
  }
}
