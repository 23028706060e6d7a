import { readRoster } from "../../../kit/membership/roster.ts";
import { keys } from "../../../kit/state/keys.ts";
import type { Session } from "../client/session.ts";
import { defaultSubscription, ownStream } from "../storage/names.ts";
import type { GroupAdmin } from "./group-admin.ts";
import type { GroupRecord } from "./registry.ts";

const PARALLEL_DELETES = 16;

/** The namespace's record goes last, since it is what says that the namespace exists. */
export async function deleteNamespace(session: Session, groups: GroupAdmin): Promise<void> {
  const { catalog, namespace, registry, stateStore, streams } = session;
  for (const record of await registry.all()) {
    if (ownsSubscription(namespace, record)) await session.subscriptionsOf(record).source?.delete();
    await groups.delete(record.name, { keepSource: true });
    // 0.1.0 keeps no catalog.
    const roster = keys.roster(record.name);
    const { members = [] } = (await readRoster(stateStore, roster)) ?? {};
    for (const key of [...members.map(({ id }) => keys.report(roster, id)), roster]) await stateStore.remove(key);
  }
  const last = ownStream(namespace, keys.namespace);
  for await (const page of catalog.pages()) {
    for (const names = page.filter((name) => name !== last); names.length > 0; ) {
      await Promise.all(names.splice(0, PARALLEL_DELETES).map((name) => streams.delete(name)));
    }
  }
  for (const name of [catalog.stream, last]) await streams.delete(name);
}

/** One that was there before the group is other software's, and so is one that has appeared since it was deleted. */
function ownsSubscription(namespace: string, { name, subscription, adopted, deleted }: GroupRecord): boolean {
  return !deleted && !(adopted ?? subscription !== defaultSubscription(namespace, name));
}
