import { type Entry, type LogDriver, routeOf } from "../../port/driver.ts";
import { readCheckpoint } from "./consume/checkpoint.ts";
import type { Registry } from "./groups/registry.ts";
import { countsOf, headOf, scan } from "./scan-counts.ts";

interface BacklogReading {
  readonly group: string;
  readonly partition: number;
  readonly stop: AbortSignal;
  visit(entry: Entry): void;
}

/** As `Connection.peek`. A queue does not say which of its entries are settled, so only an owned route is read. */
export async function peekRoute(
  driver: LogDriver,
  registry: Registry,
  { group, partition, stop, visit }: BacklogReading,
): Promise<boolean> {
  const route = routeOf(partition);
  const definition = await registry.get(group);
  if (stop.aborted || !definition.ownedRoutes.includes(route)) return false;
  const log = driver.route(route);
  const { position, pending } = await readCheckpoint(registry.checkpointOf(definition, route));
  if (pending.length > 0) for (const entry of await log.fetch(pending)) visit(entry);
  // A reader waits at the route's end, and a head need not be any entry's position.
  let left = await definition.count(await countsOf(driver), route, position);
  if (left === 0) return true;
  const head = await headOf(driver, route);
  for await (const entries of scan(log, position, stop, definition.interestAfter(route, position))) {
    const collected = entries.filter((entry) => definition.matches(entry));
    for (const entry of collected) visit(entry);
    left -= collected.length;
    if (left <= 0 || (entries.at(-1)?.position ?? 0) >= head) return true;
  }
  return false;
}
