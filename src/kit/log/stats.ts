import { hasCode } from "../../errors.ts";
import type { Counts, LogDriver, Positions, QueueProgress } from "../../port/driver.ts";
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
}

/** Reads how far the groups have got, for `stats` and for retention. */
export class StatsReader {
  readonly #driver: LogDriver;
  readonly #registry: Registry;

  constructor(driver: LogDriver, registry: Registry) {
    this.#driver = driver;
    this.#registry = registry;
  }

  async stats(): Promise<GroupStats[]> {
    const [counts, definitions] = await Promise.all([
      this.#driver.counts?.() ?? scanCounts(this.#driver),
      this.#registry.all(),
    ]);
    return Promise.all(
      definitions.map(async (definition) => {
        const { name } = definition.record;
        const [backlog, dead, { instances, reports }] = await Promise.all([
          this.#backlog(definition, counts),
          counts.dead(name),
          readInstances(this.#driver.stateStore, name),
        ]);
        return { name, backlog, dead, instances, bindings: definition.bindings, reports };
      }),
    );
  }

  /** What every group has settled. On the way, it stores where each queue stands. */
  async floors(routes: number): Promise<Positions> {
    // The heads come first: a group that is created meanwhile starts at or past them, or asked for what is left.
    const floors = [...(await this.#driver.heads(routes))];
    for (const definition of await this.#registry.all()) {
      for (const positions of await this.#floorsOf(definition)) {
        for (const [route, floor] of floors.entries()) floors[route] = Math.min(floor, positions[route] ?? floor);
      }
    }
    return floors;
  }

  async #floorsOf(definition: GroupDefinition): Promise<Positions[]> {
    const { record } = definition;
    if (record.mode === "broadcast") {
      const roster = await readRoster(this.#driver.stateStore, keys.roster(record.name));
      const members = liveMembers(roster, this.#driver.stateStore, BROADCAST_PATIENCE);
      return members.map((member) => member.floors ?? []);
    }
    const { floors, queueFloors } = await this.#progressOf(definition);
    // A missing source is its own group's problem, and must not stop retention for the rest.
    const source =
      record.mode === "unordered" ? await this.#registry.sourceOf(record).catch(() => undefined) : undefined;
    const sourceFloors = queueFloors && (await source?.queue.progress())?.floors;
    try {
      if (queueFloors) await this.#registry.storeFloors(definition, queueFloors, sourceFloors);
    } catch (error) {
      // Old floors only repeat more, and a full broker needs its trimming most.
      if (!hasCode(error, "BROKER_FULL")) throw error;
    }
    return [floors];
  }

  async #progressOf(definition: GroupDefinition): Promise<GroupProgress> {
    const { start, queueRoutes, ownedRoutes } = definition;
    const [queue, checkpoints] = await Promise.all([
      this.#registry.queueOf(definition)?.progress(),
      Promise.all(ownedRoutes.map((route) => readCheckpoint(this.#registry.checkpointOf(definition, route)))),
    ]);
    const stored =
      queue?.floors ?? (await this.#registry.storedFloors(definition))?.queue ?? start.slice(0, queueRoutes);
    return {
      floors: [...stored, ...checkpoints.map(floorOf)],
      positions: [...(queue?.positions ?? stored), ...checkpoints.map(({ position }) => position)],
      pending: checkpoints.reduce((sum, { pending }) => sum + pending.length, queue?.pending ?? 0),
      queueFloors: queue?.floors,
    };
  }

  async #backlog(definition: GroupDefinition, counts: Counts): Promise<number> {
    if (definition.record.mode === "broadcast") return 0;
    const { positions, pending } = await this.#progressOf(definition);
    const parts = await Promise.all([
      ...positions.map((position, route) => definition.count(counts, route, position)),
      this.#driver.countDelayed?.(definition.record.name) ?? 0,
      this.#sourceBacklog(definition),
    ]);
    return parts.reduce((sum, count) => sum + count, pending);
  }

  async #sourceBacklog(definition: GroupDefinition): Promise<number> {
    const source = await this.#registry.sourceOf(definition.record).catch(() => undefined);
    if (!source) return 0;
    if (definition.record.mode === "ordered") {
      const { position, pending } = await readCheckpoint(this.#registry.checkpointOf(definition, "source"));
      return pending.length + (await source.count(position));
    }
    const progress = await source.queue.progress();
    return (progress?.pending ?? 0) + (await source.count(progress?.positions[0] ?? 0));
  }
}
