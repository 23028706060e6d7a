import type { Channel } from "amqplib";
import { LanebusError } from "../../../errors.ts";
import { unknownNamespace } from "../../../port/errors.ts";
import { withLock } from "../client/lock.ts";
import type { Session } from "../client/session.ts";
import { type GroupRecord, LAYOUT_KEY, type Layout, STARTS_KEY } from "../state/layout.ts";
import type { Held } from "../state/record-queue.ts";
import {
  declareCopiesExchange,
  declareDueExchange,
  declareDueQueue,
  declareRecordQueue,
  GroupTopology,
} from "./topology.ts";

type HoldLayout = (work: (held: Held<Layout>) => Promise<void>) => Promise<void>;

/** Declares the exchanges and record queues that a namespace's groups share: at first, and again when one is gone. */
export async function ensureNamespace(session: Session, mustExist: boolean, hold: HoldLayout): Promise<void> {
  const { connection, names } = session;
  if (await isWhole(session)) return;
  if (mustExist && !(await connection.hasQueues([names.own(LAYOUT_KEY)]))) throw unknownNamespace(names.namespace);
  await withLock(connection, names.setupLock, () => declareNamespace(session, hold));
}

function isWhole({ connection, names }: Session): Promise<unknown> {
  return connection.tryUse(async (amqp, channel) => {
    await amqp.checkExchange(names.events);
    await amqp.checkExchange(names.control);
    await channel.check(names.own(LAYOUT_KEY));
    return amqp.checkExchange(names.whole);
  });
}

async function declareNamespace(session: Session, hold: HoldLayout): Promise<void> {
  const { connection, names, report } = session;
  if (await isWhole(session)) return;
  await connection.use(async ({ amqp }) => {
    await amqp.deleteExchange(names.whole);
    await amqp.assertExchange(names.control, "direct");
    for (const key of [STARTS_KEY, LAYOUT_KEY]) await declareRecordQueue(session, amqp, key);
  });
  await hold(async (held) => {
    const { amqp } = held.channel;
    const groups = held.value.groups.filter((group) => !group.deleted);
    await declareExchange(session, amqp, { ...held.value, groups });
    if (held.value.longestWait !== undefined) await declareDueQueue(amqp, names);
    if (groups.length === 0) return;
    // Broadcast instances bind their queues again when they hear of a change.
    await held.write(held.value);
    const message = `An exchange of namespace "${names.namespace}" was gone from the broker. It is declared again, with its bindings. Find out what deleted it.`;
    report(new LanebusError("RESOURCE_LOST", message));
  });
  await connection.use(({ amqp }) => amqp.assertExchange(names.whole, "fanout"));
}

/**
 * An exchange takes publishes from the moment that it exists, and drops what it has no binding for yet. So the groups
 * are first bound to a stand-in. That is the new exchange's alternate until its first binding, which passes everything
 * on to the stand-in. A queue that is reached both ways gets one copy.
 */
async function declareExchange(
  { connection, names }: Session,
  amqp: Channel,
  { groups, partitions, quickFailover }: Layout,
): Promise<void> {
  const topologyOf = (group: GroupRecord): GroupTopology => new GroupTopology({ connection, names }, partitions, group);
  const { standIn } = names;
  const restoring = groups.length > 0;
  const copies = groups.some(({ mode }) => mode === "broadcast") && (await declareCopiesExchange(amqp, names));
  if (restoring) {
    await amqp.assertExchange(standIn, "topic");
    if (copies) await amqp.bindExchange(copies, standIn, "#");
    for (const group of groups) {
      await topologyOf(group).declare(quickFailover);
      await topologyOf(group).rebind(amqp, group.bindings, standIn);
    }
    await declareDueExchange(amqp, names, standIn);
  }
  if (!(await connection.tryUse((other) => other.checkExchange(names.events))))
    await amqp.assertExchange(names.events, "topic", restoring ? { alternateExchange: standIn } : {});
  if (restoring) await amqp.bindExchange(standIn, names.events, "#");
  // This one stays, since nothing tells when the last broadcast instance has bound its queue again.
  if (copies) await amqp.bindExchange(copies, names.events, "#");
  await declareDueExchange(amqp, names);
  for (const group of groups) await topologyOf(group).rebind(amqp, group.bindings);
  await amqp.deleteExchange(standIn);
}
