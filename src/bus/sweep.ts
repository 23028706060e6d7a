import type { Reporter } from "../consume/observe/reporter.ts";
import { hasCode } from "../errors.ts";
import { asBrokerError } from "../port/errors.ts";
import { afterUnref, sleep } from "../support/time.ts";

const SHORTEST_INTERVAL = 1000;
const LONGEST_INTERVAL = 60_000;

/** A store's table whose rows expire. */
export interface Sweepable {
  readonly retention?: number;
  sweep(): Promise<boolean>;
}

/** Deletes old rows until `stop` aborts. */
export async function keepSwept(table: Sweepable, reporter: Reporter, stop: AbortSignal): Promise<void> {
  const interval = Math.min(Math.max(table.retention ?? Infinity, SHORTEST_INTERVAL), LONGEST_INTERVAL);
  while (!stop.aborted) {
    const more = await table.sweep().catch((error) => {
      if (!stop.aborted && !hasCode(error, "UNAVAILABLE")) reporter.report("warn", asBrokerError(error));
    });
    if (!more) await sleep(interval, stop, afterUnref);
  }
}
