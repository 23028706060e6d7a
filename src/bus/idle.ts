import type { Reporter } from "../consume/observe/reporter.ts";
import { afterUnref, type Cancel } from "../support/time.ts";

/** Two checks are further apart than a killed instance keeps its partitions. */
const CHECK_INTERVAL = 15_000;

/** Logs once for each stretch in which an instance has no partition. */
export function warnIfIdle(group: string, partitions: number, isIdle: () => boolean, reporter: Reporter): Cancel {
  let idleChecks = 0;
  const check = (): void => {
    idleChecks = isIdle() ? idleChecks + 1 : 0;
    cancel = afterUnref(CHECK_INTERVAL, check);
    if (idleChecks !== 2) return;
    reporter.log(
      "warn",
      `This instance of group "${group}" is idle: others have all ${partitions} partitions, so it gets no event with a key until one of them leaves. Unless it lacks a handler that they have, there are too many instances: for more throughput, raise concurrency instead.`,
    );
  };
  let cancel = afterUnref(CHECK_INTERVAL, check);
  return () => cancel();
}
