import { hasCode } from "../../errors.ts";
import type { LogDriver, Positions, QueueProgress } from "../../port/driver.ts";
import { type StoreCounts, withStores } from "../../port/route-store.ts";
import type { GroupStats } from "../../port/transport.ts";
import { readInstances } from "../membership/reports.ts";
import { liveMembers, readRoster } from "../membership/roster.ts";
import { keys } from "../state/keys.ts";
import { readCheckpoint } from "./consume/checkpoint.ts";
import { floorOf } from "./consume/progress.ts";
import type { GroupDefinition } from "./groups/definition.ts";
import type { Registry } from "./groups/registry.ts";
import { scanCounts } from "./scan-counts.ts";

/** A broadcast instance that is cut off for this many leases no longer holds retention back. */
const BROADCAST_PATIENCE = 100;

interface GroupProgress extends QueueProgress {
  /** Of the group's queue alone, if it is there. */
  readonly queueFloors: Positions | undefined;
  readonly stores: (StoreCounts | undefined)[];
}

export async function readStats(driver: LogDriver, registry: Registry): Promise<GroupStats[]> {
  const [counts, definitions] = await Promise.all([driver.counts?.() ?? scanCounts(driver), registry.all()]);
  const backlogOf = async (definition: GroupDefinition): Promise<Pick<GroupStats, "backlog" | "parked">> => {
    if (definition.record.mode === "broadcast") return withStores(0, []);
    const { positions, pending, stores } = await progressOf(registry, definition);
    const [[inSource, sourceStore], ...parts] = await Promise.all([
      sourceBacklog(registry, definition),
      ...positions.map((position, route) => definition.count(counts, route, position)),
      driver.countDelayed?.(definition.record.name) ?? 0,
    ]);
    const backlog = parts.reduce((sum, count) => sum + count, pending + inSource);
    return withStores(backlog, [...stores, sourceStore]);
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
  const { floors, queueFloors } = await progressOf(registry, definition);
  if (!queueFloors) return floors;
  // A missing source is its own group's problem, and must not stop retention for the rest.
  const source = record.mode === "unordered" ? await registry.sourceOf(record).catch(() => undefined) : undefined;
  await registry.storeFloors(definition, queueFloors, (await source?.queue.progress())?.floors).catch((error) => {
    // Old floors only repeat more, and a full broker needs its trimming most.
    if (!hasCode(error, "BROKER_FULL")) throw error;
  });
  return floors;
}

async function progressOf(registry: Registry, definition: GroupDefinition): Promise<GroupProgress> {
  const { start, queueRoutes, ownedRoutes } = definition;
  const [queue, checkpoints] = await Promise.all([
    registry.queueOf(definition)?.progress(),
    Promise.all(ownedRoutes.map((route) => readCheckpoint(registry.checkpointOf(definition, route)))),
  ]);
  const stored = queue?.floors ?? (await registry.storedFloors(definition))?.queue ?? start.slice(0, queueRoutes);
  return {
    floors: [...stored, ...checkpoints.map(floorOf)],
    positions: [...(queue?.positions ?? stored), ...checkpoints.map(({ position }) => position)],
    pending: checkpoints.reduce((sum, { pending }) => sum + pending.length, queue?.pending ?? 0),
    queueFloors: queue?.floors,
    stores: checkpoints.map(({ journal }) => journal?.counts),
  };
}

async function sourceBacklog(
  registry: Registry,
  definition: GroupDefinition,
): Promise<[number, (StoreCounts | undefined)?]> {
  const source = await registry.sourceOf(definition.record).catch(() => undefined);
  if (!source) return [0];
  if (definition.record.mode === "ordered") {
    const { position, pending, journal } = await readCheckpoint(registry.checkpointOf(definition, "source"));
    return [pending.length + (await source.count(position)), journal?.counts];
  }
  const progress = await source.queue.progress();
  return [(progress?.pending ?? 0) + (await source.count(progress?.positions[0] ?? 0))];
}
