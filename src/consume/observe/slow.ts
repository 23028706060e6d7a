import { afterUnref, type Cancel } from "../../support/time.ts";
import type { Attempt } from "../execute/attempt.ts";
import type { ConsumerSettings } from "../settings.ts";
import { label } from "./reporter.ts";

const SLOW_HANDLER_TIME = 60_000;
const CHECK_INTERVAL = 5000;

/** Until it is cancelled, logs each handler that has no timeout and runs for over a minute. */
export function watchForSlowHandlers(
  running: Iterable<Attempt>,
  { group, reporter, timeout }: ConsumerSettings,
): Cancel {
  const logged = new WeakSet<Attempt>();
  const check = (): void => {
    for (const attempt of timeout === undefined ? running : []) {
      const { event, startedAt } = attempt.jobs[0];
      if (logged.has(attempt) || performance.now() - startedAt < SLOW_HANDLER_TIME) continue;
      logged.add(attempt);
      reporter.log("warn", `${label(event, group)} has been running for over a minute. Set a timeout.`, event);
    }
    cancel = afterUnref(CHECK_INTERVAL, check);
  };
  let cancel = afterUnref(CHECK_INTERVAL, check);
  return () => cancel();
}
