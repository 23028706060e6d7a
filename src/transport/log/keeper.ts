import type { LanebusError } from "../../errors.ts";
import { idlyAfter, sleep } from "../../support/time.ts";
import { together } from "../duty.ts";
import { asBrokerError } from "../errors.ts";
import type { Tenure } from "../port.ts";
import { keys } from "./keys.ts";
import type { Log } from "./log.ts";
import type { Namespace } from "./namespace.ts";
import { Seat } from "./seat.ts";
import type { Survey } from "./survey.ts";

const DEFAULT_RETENTION = 7 * 86_400_000;
const SHORTEST_TRIM_INTERVAL = 1000;
const LONGEST_TRIM_INTERVAL = 15_000;

interface KeeperSetup {
  readonly log: Log;
  readonly namespace: Namespace;
  readonly survey: Survey;
  report(error: LanebusError): void;
}

/** One connection in a namespace does its chores: it forwards delayed events and deletes old ones. The rest stand by. */
export function keeperSeat(setup: KeeperSetup): Seat {
  return new Seat(setup.log.ledger, {
    key: keys.keeper,
    slots: 1,
    standby: true,
    standing: async () => ({ version: 0, complete: true }),
    own: (_, tenure) => together(tenure, (duty) => [setup.log.forwardDelayed(duty), trimOften(setup, duty)]),
    // No event is in hand, so a lapsed lease is no news.
    report: (error) => error.code === "OWNERSHIP_LOST" || setup.report(error),
  });
}

async function trimOften({ log, namespace, survey, report }: KeeperSetup, { draining }: Tenure): Promise<void> {
  let interval = SHORTEST_TRIM_INTERVAL;
  for (await sleep(interval, draining, idlyAfter); !draining.aborted; await sleep(interval, draining, idlyAfter)) {
    try {
      const { retention: stored } = await namespace.read();
      const retention = stored === "forever" ? Infinity : (stored ?? DEFAULT_RETENTION);
      interval = Math.min(Math.max(retention, SHORTEST_TRIM_INTERVAL), LONGEST_TRIM_INTERVAL);
      const floors = await survey.floors(namespace.routes);
      if (retention === Infinity) continue;
      await log.trim({ floors, olderThan: log.ledger.now() - retention, chosen: stored !== undefined });
    } catch (error) {
      if (!draining.aborted) report(asBrokerError(error));
    }
  }
}
