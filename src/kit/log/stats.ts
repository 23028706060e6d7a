import { hasCode } from "../../errors.ts";
import type { LogDriver, Positions } from "../../port/driver.ts";
import { type StoreCounts, withStores } from "../../port/route-store.ts";
import type { GroupStats } from "../../port/transport.ts";
import { earliest } from "../../support/time.ts";
import { readInstances } from "../membership/reports.ts";
import { liveMembers, readRoster } from "../membership/roster.ts";
import { keys } from "../state/keys.ts";
import type { GroupDefinition } from "./groups/definition.ts";
import type { Registry } from "./groups/registry.ts";
import { readRoutes, readSource } from "./groups/standing.ts";
import { countsOf } from "./scan-counts.ts";

/** A broadcast instance that is cut off for this many leases no longer holds retention back. */
const BROADCAST_PATIENCE = 100;

/** What is left on one route, or in a source. */
interface Remainder {
  readonly count: number;
  readonly oldest: number | undefined;
  readonly stored: StoreCounts | undefined;
}

export async function readStats(driver: LogDriver, registry: Registry): Promise<GroupStats[]> {
  const [counts, definitions] = await Promise.all([countsOf(driver), registry.all()]);
  const backlogOf = async (definition: GroupDefinition): Promise<Pick<GroupStats, "backlog" | "oldest" | "parked">> => {
    if (definition.record.mode === "broadcast") return withStores(0, []);
    const { routes } = await readRoutes(registry, definition);
    const [delayed, ...remainders] = await Promise.all([
      driver.countDelayed?.(definition.record.name) ?? 0,
      leftInSource(registry, definition),
      ...routes.map(async ({ floor, position, pending, stored }, route): Promise<Remainder> => {
        const count = pending.length + (await definition.count(counts, route, position));
        const isBehind = count > 0 || floor < position;
        return { count, stored, oldest: isBehind ? await definition.oldest(counts, route, floor) : undefined };
      }),
    ]);
    const backlog = remainders.reduce((sum, { count }) => sum + count, delayed);
    const stores = remainders.map(({ stored }) => stored);
    return { ...withStores(backlog, stores), oldest: earliest(remainders.map(({ oldest }) => oldest)) };
  };
  return Promise.all(
    definitions.map(async (definition) => {
      const { name } = definition.record;
      const reads = [backlogOf(definition), counts.dead(name), readInstances(driver.stateStore, name)] as const;
      const [backlog, dead, { instances, reports }] = await Promise.all(reads);
      return { name, ...backlog, dead, instances, bindings: definition.bindings, reports };
    }),
  );
}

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

async function leftInSource(registry: Registry, definition: GroupDefinition): Promise<Remainder> {
  const source = await registry.sourceOf(definition.record).catch(() => undefined);
  if (!source) return { count: 0, oldest: undefined, stored: undefined };
  const { floor, position, pending, stored } = await readSource(registry, definition, source);
  const count = pending.length + (await source.count(position));
  return { count, stored, oldest: count > 0 ? (await source.first(floor))?.time : undefined };
}
