import type { ExternalSource, Positions, QueueProgress } from "../../../port/driver.ts";
import type { StoreCounts } from "../../../port/route-store.ts";
import { readCheckpoint } from "../consume/checkpoint.ts";
import { floorOf } from "../consume/progress.ts";
import type { GroupDefinition } from "./definition.ts";
import type { Registry } from "./registry.ts";

/** How far a group has got on one route, or in its source. */
export interface Standing {
  /** Everything up to here is settled. */
  readonly floor: number;
  readonly position: number;
  /** The positions up to there that are not settled. A queue gives only their number, so they are put just past its floor. */
  readonly pending: number[];
  readonly stored?: StoreCounts | undefined;
}

function inQueue({ floors, positions, pending }: QueueProgress): Standing[] {
  const busy = floors.findIndex((floor, route) => floor < (positions[route] as number));
  return floors.map((floor, route) => ({
    floor,
    position: positions[route] as number,
    pending: new Array<number>(route === Math.max(0, busy) ? pending : 0).fill(floor + 1),
  }));
}

function atRest(floors: Positions): QueueProgress {
  return { floors, positions: floors, pending: 0 };
}

async function atCheckpoint(registry: Registry, group: GroupDefinition, route: number | "source"): Promise<Standing> {
  const checkpoint = await readCheckpoint(registry.checkpointOf(group, route));
  const { position, pending, journal } = checkpoint;
  return { floor: floorOf(checkpoint), position, pending, stored: journal?.counts };
}

/** `queueFloors` are those of the group's queue alone, if it is there. */
export async function readRoutes(
  registry: Registry,
  group: GroupDefinition,
): Promise<{ routes: Standing[]; queueFloors: Positions | undefined }> {
  const { start, queueRoutes, ownedRoutes, record } = group;
  const [queue, owned] = await Promise.all([
    // Until a reset is over, the queue may be the old one.
    record.resetting ? undefined : registry.queueOf(group)?.progress(),
    Promise.all(ownedRoutes.map((route) => atCheckpoint(registry, group, route))),
  ]);
  const progress = queue ?? atRest((await registry.storedFloors(group))?.queue ?? start.slice(0, queueRoutes));
  return { routes: [...inQueue(progress), ...owned], queueFloors: queue?.floors };
}

export async function readSource(
  registry: Registry,
  group: GroupDefinition,
  source: ExternalSource,
): Promise<Standing> {
  if (group.record.mode === "ordered") return atCheckpoint(registry, group, "source");
  return inQueue((await source.queue.progress()) ?? atRest([0]))[0] as Standing;
}
