import { hasCode } from "../../errors.ts";
import type { LogDriver, Positions } from "../../port/driver.ts";
import { liveMembers, readRoster } from "../membership/roster.ts";
import { keys } from "../state/keys.ts";
import type { GroupDefinition } from "./groups/definition.ts";
import type { Registry } from "./groups/registry.ts";
import { readRoutes } from "./groups/standing.ts";

/** A broadcast instance that is cut off for this many leases no longer holds retention back. */
const BROADCAST_PATIENCE = 100;

/** What every group has settled, for retention. */
export async function readFloors(driver: LogDriver, registry: Registry, routes: number): Promise<Positions> {
  // The heads come first: a group that is created meanwhile starts at or past them, or asked for what is left.
  let floors = await driver.heads(routes);
  const lowerTo = (others: Positions = []): void => {
    floors = floors.map((floor, route) => Math.min(floor, others[route] ?? floor));
  };
  for (const definition of await registry.all()) {
    const { name, mode } = definition.record;
    if (mode === "broadcast") {
      const roster = await readRoster(driver.stateStore, keys.roster(name));
      for (const member of liveMembers(roster, driver.stateStore, BROADCAST_PATIENCE)) lowerTo(member.floors);
    } else lowerTo(await recordFloors(registry, definition));
  }
  return floors;
}

/** Gives a group's floors, and on the way stores where its queues stand. */
async function recordFloors(registry: Registry, definition: GroupDefinition): Promise<Positions> {
  const { record } = definition;
  const { routes, queueFloors } = await readRoutes(registry, definition);
  const floors = routes.map(({ floor }) => floor);
  if (!queueFloors) return floors;
  // A missing source is its own group's problem, and must not stop retention for the rest.
  const source = record.mode === "unordered" ? await registry.sourceOf(record).catch(() => undefined) : undefined;
  await registry.storeFloors(definition, queueFloors, (await source?.queue.progress())?.floors).catch((error) => {
    // Old floors only repeat more, and a full broker needs its trimming most.
    if (!hasCode(error, "BROKER_FULL")) throw error;
  });
  return floors;
}
