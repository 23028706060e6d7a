import type { LanebusError } from "../errors.ts";

/** Where a claim says that it cannot read, and that it can again. */
export interface Faults {
  set(source: object, error: LanebusError): void;
  clear(source: object): void;
}

/** Reports the first fault of each outage, however many readers run into it. */
export class FaultSet<Source = object> {
  readonly #report: (error: LanebusError) => void;
  readonly #faults = new Map<Source, LanebusError>();

  constructor(report: (error: LanebusError) => void) {
    this.#report = report;
  }

  /** Of the source that has been failing longest. */
  get problem(): string | undefined {
    return this.#faults.values().next().value?.message;
  }

  get(source: Source): LanebusError | undefined {
    return this.#faults.get(source);
  }

  set(source: Source, error: LanebusError): void {
    if (this.#faults.size === 0) this.#report(error);
    this.#faults.set(source, error);
  }

  clear(source: Source): void {
    this.#faults.delete(source);
  }
}
