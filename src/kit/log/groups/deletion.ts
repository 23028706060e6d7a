import type { LogDriver, StateStore } from "../../../port/driver.ts";
import type { Connection } from "../../../port/transport.ts";
import { sleep } from "../../../support/time.ts";
import { liveMembers, readRoster } from "../../membership/roster.ts";
import { keys } from "../../state/keys.ts";
import type { Namespace } from "./namespace.ts";
import type { Registry } from "./registry.ts";

const POLL_INTERVAL = 200;
/** In leases: long enough for a standby to take a dead leader's place, and so show itself. */
const SILENCE = 1.5;

export function namespaceDeletion(
  driver: LogDriver,
  namespace: Namespace,
  registry: Registry,
): Required<Pick<Connection, "isInUse" | "deleteNamespace">> {
  return {
    async isInUse() {
      const { groups } = await namespace.read();
      // A bus that only publishes is in no group, but it runs for leader.
      return hasHeartbeat(driver.stateStore, [keys.leader, ...groups.map(keys.roster)]);
    },

    async deleteNamespace() {
      const { groups } = await namespace.read();
      // An external group's queue is on a source that is not the namespace's.
      await Promise.all(groups.map((group) => registry.delete(group)));
      await driver.deleteNamespace();
    },
  };
}

/** Watches the rosters until a member beats, or all have been silent for too long. */
async function hasHeartbeat(stateStore: StateStore, rosterKeys: readonly string[]): Promise<boolean> {
  const readBeats = async (): Promise<string[]> => {
    const rosters = await Promise.all(rosterKeys.map((key) => readRoster(stateStore, key)));
    return rosters.flatMap((roster) => liveMembers(roster, stateStore, SILENCE)).map(({ id, beat }) => `${id} ${beat}`);
  };
  const first = await readBeats();
  for (let beats = first; beats.length > 0; beats = await readBeats()) {
    if (stateStore.leaseTime === Infinity || beats.some((beat) => !first.includes(beat))) return true;
    await sleep(POLL_INTERVAL);
  }
  return false;
}
