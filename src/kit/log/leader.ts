import type { LanebusError } from "../../errors.ts";
import type { LogDriver } from "../../port/driver.ts";
import { asBrokerError } from "../../port/errors.ts";
import type { Assignment } from "../../port/transport.ts";
import { ignore } from "../../support/async.ts";
import { afterUnref, sleep } from "../../support/time.ts";
import { taskGroup } from "../assignment.ts";
import { GroupMember } from "../membership/group-member.ts";
import { keys } from "../state/keys.ts";
import { readFloors } from "./floors.ts";
import { type Namespace, retentionOf } from "./groups/namespace.ts";
import type { Registry } from "./groups/registry.ts";

const SHORTEST_TRIM_INTERVAL = 1000;
const LONGEST_TRIM_INTERVAL = 15_000;
const RESCUE_INTERVAL = 5000;
/** Seven days of settled events would not fit in memory, so there the default retention keeps only this much. */
const DEFAULT_MEMORY_BUDGET = 32 * 1024 * 1024;

interface LeaderSetup {
  readonly driver: LogDriver;
  readonly namespace: Namespace;
  readonly registry: Registry;
  report(error: LanebusError): void;
}

/** One connection in a namespace forwards delayed events and deletes old ones. The rest stand by. */
export function leaderElection(setup: LeaderSetup): GroupMember {
  // A broker that is full refuses the lease too, and would stay full if the trimming waited for that.
  let nextRescue = 0;
  const trimIfRefused = (): void => {
    if (!member.problem() || performance.now() < nextRescue) return;
    nextRescue = performance.now() + RESCUE_INTERVAL;
    trim(setup).catch(ignore);
  };
  const member = new GroupMember(setup.driver.stateStore, {
    key: keys.leader,
    partitions: 1,
    standby: true,
    async state() {
      trimIfRefused();
      return { version: 0, complete: true };
    },
    own: (_, assignment) =>
      taskGroup(assignment, (controller) =>
        [setup.driver.forwardDelayed?.(controller) ?? [], trimOften(setup, controller)].flat(),
      ),
    // No event is in hand, so a lapsed lease is no news.
    report: (error) => error.code === "OWNERSHIP_LOST" || setup.report(error),
  });
  return member;
}

async function trimOften(setup: LeaderSetup, { draining }: Assignment): Promise<void> {
  let interval = SHORTEST_TRIM_INTERVAL;
  for (await sleep(interval, draining, afterUnref); !draining.aborted; await sleep(interval, draining, afterUnref)) {
    try {
      interval = Math.min(Math.max(await trim(setup), SHORTEST_TRIM_INTERVAL), LONGEST_TRIM_INTERVAL);
    } catch (error) {
      if (!draining.aborted) setup.report(asBrokerError(error));
    }
  }
}

/** Gives the retention. Any number of connections may run it at once. */
async function trim({ driver, namespace, registry }: LeaderSetup): Promise<number> {
  const record = await namespace.read();
  const retention = retentionOf(record);
  const floors = await readFloors(driver, registry, namespace.routes);
  const olderThan = driver.stateStore.clock?.ago(retention) ?? driver.stateStore.now() - retention;
  const memoryBudget = record.retention === undefined ? DEFAULT_MEMORY_BUDGET : Infinity;
  if (retention !== Infinity) await driver.trim({ floors, olderThan, memoryBudget });
  return retention;
}
