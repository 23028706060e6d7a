import { ignore } from "../../../support/async.ts";
import { every } from "../../../support/time.ts";
import { tryLock, unlock } from "../client/lock.ts";
import { levelsTo } from "../delays/levels.ts";
import { GroupJournal } from "../route-store/journal.ts";
import type { Services } from "../services.ts";
import { readerLock } from "./names.ts";
import { storeNames } from "./topology.ts";

/** Several may fail in a row. */
const RENEWALS_PER_EXPIRY = 8;

/**
 * For a broker whose policy deletes unused queues. A quorum queue counts only reading as use, so it would delete even
 * a full one of those that no instance consumes: dead letters, parked keys, delay levels and counts.
 */
export async function keepRenewing(services: Services, expiry: number): Promise<void> {
  // At once too, since a process may never live for a whole interval.
  await renew(services).catch(ignore);
  await every(expiry / RENEWALS_PER_EXPIRY, services.closed, () => renew(services));
}

async function renew(services: Services): Promise<void> {
  const { connection, names, registry, counters } = services;
  const touch = (queue: string): Promise<unknown> => connection.tryUse((_, channel) => channel.get(queue));
  // Under the layout's lock, since two buses that each took a message could put them back the other way round.
  const { groups } = await registry.hold(async ({ value }) => {
    const levels = levelsTo(value.longestWait ?? 0).map((wait) => names.level(wait));
    if (levels.length > 0) for (const queue of [names.due, ...levels]) await touch(queue);
    return value;
  });
  for (const group of groups) {
    const { dead, journal } = registry.topologyOf(group);
    // Whoever has the lock is reading the queue already.
    const lock = await tryLock(connection, readerLock(dead));
    if (lock) await touch(dead).finally(() => unlock(lock));
    const routes = journal ? await new GroupJournal(services, () => group).read().catch(ignore) : undefined;
    for (const route of routes?.keys() ?? []) await touch(storeNames(names, group.name, route).pages);
  }
  await counters.under("");
}
