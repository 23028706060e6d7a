import type { LanebusError } from "../../errors.ts";
import { ignore } from "../../support/async.ts";
import { idlyAfter, sleep } from "../../support/time.ts";
import { together } from "../duty.ts";
import { asBrokerError } from "../errors.ts";
import type { Tenure } from "../port.ts";
import { keys } from "./keys.ts";
import type { Log } from "./log.ts";
import { type Namespace, retentionOf } from "./namespace.ts";
import { Seat } from "./seat.ts";
import type { Survey } from "./survey.ts";

const SHORTEST_TRIM_INTERVAL = 1000;
const LONGEST_TRIM_INTERVAL = 15_000;
const RESCUE_INTERVAL = 5000;

interface KeeperSetup {
  readonly log: Log;
  readonly namespace: Namespace;
  readonly survey: Survey;
  report(error: LanebusError): void;
}

/** One connection in a namespace does its chores: it forwards delayed events and deletes old ones. The rest stand by. */
export function keeperSeat(setup: KeeperSetup): Seat {
  // A broker that is full refuses the lease too, and would stay full if the trimming waited for that.
  let nextRescue = 0;
  const trimIfRefused = (): void => {
    if (!seat.problem() || performance.now() < nextRescue) return;
    nextRescue = performance.now() + RESCUE_INTERVAL;
    trim(setup).catch(ignore);
  };
  const seat = new Seat(setup.log.ledger, {
    key: keys.keeper,
    slots: 1,
    standby: true,
    async standing() {
      trimIfRefused();
      return { version: 0, complete: true };
    },
    own: (_, tenure) => together(tenure, (duty) => [setup.log.forwardDelayed(duty), trimOften(setup, duty)]),
    // No event is in hand, so a lapsed lease is no news.
    report: (error) => error.code === "OWNERSHIP_LOST" || setup.report(error),
  });
  return seat;
}

async function trimOften(setup: KeeperSetup, { draining }: Tenure): Promise<void> {
  let interval = SHORTEST_TRIM_INTERVAL;
  for (await sleep(interval, draining, idlyAfter); !draining.aborted; await sleep(interval, draining, idlyAfter)) {
    try {
      interval = Math.min(Math.max(await trim(setup), SHORTEST_TRIM_INTERVAL), LONGEST_TRIM_INTERVAL);
    } catch (error) {
      if (!draining.aborted) setup.report(asBrokerError(error));
    }
  }
}

/** Gives the retention. Any number of connections may run it at once. */
async function trim({ log, namespace, survey }: KeeperSetup): Promise<number> {
  const record = await namespace.read();
  const retention = retentionOf(record);
  const floors = await survey.floors(namespace.routes);
  const olderThan = log.ledger.clock?.ago(retention) ?? log.ledger.now() - retention;
  if (retention !== Infinity) await log.trim({ floors, olderThan, chosen: record.retention !== undefined });
  return retention;
}
