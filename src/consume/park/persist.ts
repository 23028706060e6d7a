import type { LanebusError } from "../../errors.ts";
import { asBrokerError } from "../../port/errors.ts";
import { Backoff } from "../../support/backoff.ts";
import { sleep } from "../../support/time.ts";

/** Makes a call of the store until it works. Undefined if `stop` aborts first. */
export type Persist = <T>(call: () => Promise<T>, stop: AbortSignal) => Promise<{ value: T } | undefined>;

/** Keeps the faults of the calls that are failing in `faults`, and reports the first of each outage. */
export function persisting(faults: Map<object, LanebusError>, report: (error: LanebusError) => void): Persist {
  return async (call, stop) => {
    try {
      for (const backoff = new Backoff(50, 1000); !stop.aborted; await sleep(backoff.next(), stop)) {
        try {
          return { value: await call() };
        } catch (thrown) {
          const error = asBrokerError(thrown);
          if (faults.size === 0 && !stop.aborted) report(error);
          faults.set(call, error);
        }
      }
      return undefined;
    } finally {
      faults.delete(call);
    }
  };
}
