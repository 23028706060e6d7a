import { hasCode, LanebusError } from "../errors.ts";
import { asBrokerError, unknownNamespace } from "../port/errors.ts";
import type { Store, StoreSession } from "../port/store.ts";
import type { Connection, OpenSettings, Transport } from "../port/transport.ts";
import { ignore } from "../support/async.ts";
import { checkOptions, oneOf } from "../support/options.ts";
import { homeTarget } from "./storage.ts";

export interface DeleteNamespaceOptions {
  /**
   * What becomes of the namespace's outbox and inbox rows. By default they are deleted, but the call is refused if the
   * outbox holds events, or if buses on another broker seem to use them.
   */
  storeRows?: "delete" | "keep";
}

export interface NamespaceParts {
  readonly settings: Pick<OpenSettings, "namespace" | "service" | "report">;
  readonly home: Transport;
  /** Those of the bus's groups. */
  readonly others: readonly Transport[];
  readonly store: Store | undefined;
  /** Whether a store that has no tables is a mistake. */
  readonly storeMustExist: boolean;
}

export function checkDeleteOptions(options: DeleteNamespaceOptions): void {
  checkOptions("deleteNamespace()", options, { storeRows: oneOf("delete", "keep") });
}

/**
 * Every check comes before the first deletion. It opens connections of its own, since an ordinary one creates again
 * whatever it finds missing. The bus's own broker goes last, so that a call which is cut short can be made again.
 */
export async function deleteNamespace(parts: NamespaceParts, { storeRows }: DeleteNamespaceOptions): Promise<void> {
  const { namespace } = parts.settings;
  const session = storeRows === "keep" ? undefined : parts.store?.session(namespace, true);
  const connections: Connection[] = [];
  try {
    const groups: string[] = [];
    let exists = false;
    for (const transport of [...parts.others, parts.home]) {
      const settings = { ...parts.settings, partitions: undefined, retention: undefined };
      const connection = await transport.open({ ...settings, mustExist: true, deleting: true }).catch(unlessAbsent);
      if (!connection) continue;
      connections.push(connection);
      exists ||= transport === parts.home;
      groups.push(...(await idleGroups(connection, `Namespace "${namespace}" on ${transport.name}`)));
    }
    const users = await session?.users().catch(parts.storeMustExist ? undefined : unlessAbsent);
    const hasRows = users !== undefined && users.targets.length + users.groups.length > 0;
    // Rows can outlive their namespace, if it was deleted without its store.
    if (!exists && !(hasRows && storeRows === "delete")) throw unknownNamespace(namespace);
    // Dedupe values and schedules name no user, and go all the same.
    if (session && users) {
      if (hasRows && storeRows === undefined) await checkDispensable(parts, session, users, groups);
      await session.clear();
    }
    for (const connection of connections) await connection.deleteNamespace();
  } catch (error) {
    throw asBrokerError(error);
  } finally {
    await Promise.all([...connections, session].map((each) => each?.close().catch(ignore)));
  }
}

function unlessAbsent(error: unknown): undefined {
  if (!hasCode(error, "UNKNOWN_NAMESPACE")) throw error;
}

/** Gives the groups' names. A running bus would take a deletion for damage, and repair it. */
async function idleGroups(connection: Connection, subject: string): Promise<string[]> {
  const inUse = await connection.isInUse?.();
  const groups = await connection.stats();
  const running = groups.filter(({ instances }) => instances > 0).map(({ name }) => name);
  if (!(inUse ?? running.length > 0)) return groups.map(({ name }) => name);
  const users = running.length > 0 ? `running instances of ${quoted(running)}` : "a bus that is still connected";
  throw new LanebusError(
    "CONFLICT",
    `${subject} is in use by ${users}, so nothing was deleted. Stop its services first.`,
  );
}

/** A store does not record whose broker a namespace is on, so rows that this one cannot account for are the only sign. */
async function checkDispensable(
  { settings, home }: NamespaceParts,
  session: StoreSession,
  users: Awaited<ReturnType<StoreSession["users"]>>,
  groups: readonly string[],
): Promise<void> {
  const refusal = (reason: string): LanebusError =>
    new LanebusError(
      "CONFLICT",
      `The store of namespace "${settings.namespace}" ${reason}, so nothing was deleted. Say what becomes of its rows: set storeRows, or --store-rows, to "delete" or "keep".`,
    );
  const strangers = users.groups.filter((group) => !groups.includes(group));
  if (strangers.length > 0) throw refusal(`has the inbox of ${quoted(strangers)}, which this broker does not know`);
  if (users.targets.some((target) => target !== homeTarget({ transport: home }) && !groups.includes(target)))
    throw refusal("has an outbox for another broker");
  const { depth, delayed, refused } = await session.outbox.stats();
  if (depth + delayed + refused > 0)
    throw refusal(`has unsent events in its outbox (${depth} due, ${delayed} delayed and ${refused} refused)`);
}

function quoted(groups: readonly string[]): string {
  return `${groups.length === 1 ? "group" : "groups"} ${groups.map((name) => `"${name}"`).join(", ")}`;
}
