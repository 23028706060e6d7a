import type { LanebusError } from "../errors.ts";
import { ignore } from "../support/async.ts";

type Report = (error: LanebusError) => void;

/** The client reports an outage once, as it begins. This keeps everything that runs into it from saying so again. */
export function exceptOutage(report: Report, inOutage: () => unknown, closed?: AbortSignal): Report {
  return (error) => {
    const isKnown = error.code === "BUS_STOPPED" || (error.code === "UNAVAILABLE" && inOutage());
    if (!isKnown && !closed?.aborted) report(error);
  };
}

/** Where a claim says that it cannot read, and that it can again. */
export interface Faults {
  set(source: object, error: LanebusError): void;
  clear(source: object): void;
}

/** Reports the first fault of each outage, however many readers run into it. */
export class FaultSet<Source = object> {
  readonly #report: Report;
  readonly #kindOf: (error: LanebusError) => unknown;
  readonly #faults = new Map<Source, LanebusError>();

  /** With `kindOf`, the first of each kind is reported. */
  constructor(report: Report, kindOf: (error: LanebusError) => unknown = ignore) {
    this.#kindOf = kindOf;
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
    const kind = this.#kindOf(error);
    if (![...this.#faults.values()].some((known) => this.#kindOf(known) === kind)) this.#report(error);
    this.#faults.set(source, error);
  }

  clear(source: Source): void {
    this.#faults.delete(source);
  }
}
