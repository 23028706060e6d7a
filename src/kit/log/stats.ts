import type { Entry, LogDriver } from "../../port/driver.ts";
import { type StoreCounts, withStores } from "../../port/route-store.ts";
import type { GroupStats } from "../../port/transport.ts";
import { earliest } from "../../support/time.ts";
import { readInstances } from "../membership/reports.ts";
import type { GroupDefinition } from "./groups/definition.ts";
import type { Registry } from "./groups/registry.ts";
import { readRoutes, readSource } from "./groups/standing.ts";
import { countsOf } from "./scan-counts.ts";

/** What is left on one route, or in a source. */
interface Remainder {
  readonly count: number;
  readonly first: Pick<Entry, "time"> | undefined;
  readonly stored: StoreCounts | undefined;
}

export async function readStats(driver: LogDriver, registry: Registry): Promise<GroupStats[]> {
  const [counts, definitions] = await Promise.all([countsOf(driver), registry.all()]);
  const backlogOf = async (definition: GroupDefinition): Promise<Pick<GroupStats, "backlog" | "oldest" | "parked">> => {
    if (definition.record.mode === "broadcast") return withStores(0, []);
    const { routes } = await readRoutes(registry, definition);
    const [delayed, inSource, ...inRoutes] = await Promise.all([
      driver.countDelayed?.(definition.record.name) ?? 0,
      leftInSource(registry, definition),
      ...routes.map(async ({ floor, position, pending, stored }, route): Promise<Remainder> => {
        const count = pending.length + (await definition.count(counts, route, position));
        const isBehind = count > 0 || floor < position;
        return { count, stored, first: isBehind ? await definition.first(counts, route, floor) : undefined };
      }),
    ]);
    // A queue gives out every type, so what a killed instance has left unacked may all be for other groups.
    const isQueueDone = inRoutes.slice(0, definition.queueRoutes).every(({ first }) => !first);
    const remainders = [inSource, ...inRoutes.slice(isQueueDone ? definition.queueRoutes : 0)];
    const backlog = remainders.reduce((sum, { count }) => sum + count, delayed);
    const stores = remainders.map(({ stored }) => stored);
    return { ...withStores(backlog, stores), oldest: earliest(remainders.map(({ first }) => first?.time)) };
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

async function leftInSource(registry: Registry, definition: GroupDefinition): Promise<Remainder> {
  const source = await registry.sourceOf(definition.record).catch(() => undefined);
  if (!source) return { count: 0, first: undefined, stored: undefined };
  const { floor, position, pending, stored } = await readSource(registry, definition, source);
  const count = pending.length + (await source.count(position));
  return { count, stored, first: count > 0 ? await source.first(floor) : undefined };
}
