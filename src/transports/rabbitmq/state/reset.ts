import { busStopped, LanebusError, unknownGroup } from "../../../errors.ts";
import { checkResettable } from "../../../kit/group-rules.ts";
import { unsupported } from "../../../port/errors.ts";
import type { ResetPlan, ResetPoint } from "../../../port/transport.ts";
import { sleep } from "../../../support/time.ts";
import { newToken } from "../../../support/token.ts";
import { withLock } from "../client/lock.ts";
import type { ManagedChannel } from "../client/managed-channel.ts";
import { InstanceCounter } from "../membership/instance-counter.ts";
import type { Services } from "../services.ts";
import { readerLock } from "../storage/names.ts";
import type { GroupRecord } from "./layout.ts";
import { readStats } from "./stats.ts";

/** An instance gives its handlers 20 s, and an aborted one 30 s more. */
const STOPPING_TIME = 55_000;
const POLL_INTERVAL = 100;

function alone(services: Services, name: string, work: (lock: ManagedChannel) => Promise<void>): Promise<void> {
  return withLock(services.connection, services.names.ofGroup(name, "reset"), work, services.closed);
}

export async function planReset(services: Services, name: string, from: ResetPoint): Promise<ResetPlan> {
  checkResettable(await services.registry.get(name));
  if (from !== "now")
    throw unsupported("RabbitMQ", "a reset to the past", `The broker keeps no settled events. Reset to "now".`);
  const stats = (await readStats(services)).find((group) => group.name === name);
  if (!stats) throw unknownGroup(name);
  const run: ResetPlan["run"] = (whileStopped) =>
    alone(services, name, (lock) => reset(services, name, lock, whileStopped));
  return { repeat: 0, skip: stats.backlog + stats.parked.events, run };
}

/** A reset that was cut short is given up. Finishing it would skip all that has been published since. */
export async function awaitReset(services: Services, name: string): Promise<void> {
  await alone(services, name, async () => void (await services.registry.amend(name, { resetting: undefined })));
}

/** The queues stay bound throughout, so nothing that is published later is missed. */
async function reset(
  services: Services,
  name: string,
  lock: ManagedChannel,
  whileStopped: () => Promise<void>,
): Promise<void> {
  const { registry, connection } = services;
  const group = await registry.amend(name, { resetting: true });
  const { queues, rescued, journal, stores } = registry.topologyOf(group);
  const purge = async (...some: (string | undefined)[]): Promise<void> => {
    for (const queue of some) if (queue) await connection.tryUse((amqp) => lock.race(amqp.purgeQueue(queue)));
  };
  const deadline = performance.now() + STOPPING_TIME;
  await awaitStop(services, group, deadline);
  // Before any purge, since it can be refused.
  await whileStopped();
  // A purge leaves the deliveries that are in hand, and an instance that was just starting may have taken some.
  do {
    await awaitStop(services, group, deadline);
    lock.ended.throwIfAborted();
    await purge(...queues, rescued, group.external);
    if (journal) await withLock(connection, readerLock(journal), () => purge(journal));
    await purge(...stores.map(({ pages }) => pages));
  } while (await isConsumed(services, group));
  await registry.amend(name, { resetting: undefined, reset: newToken() });
}

async function awaitStop(services: Services, group: GroupRecord, deadline: number): Promise<void> {
  while (await isConsumed(services, group)) {
    if (services.closed.aborted) throw busStopped();
    if (performance.now() > deadline) return giveUp(services, group.name);
    await sleep(POLL_INTERVAL);
  }
}

async function isConsumed(services: Services, group: GroupRecord): Promise<boolean> {
  const instances = new InstanceCounter(services, group.name);
  if ((await instances.total()) > 0) return true;
  const { queues, rescued, stores } = services.registry.topologyOf(group);
  // Other software may read a source too, but not one that is read in order.
  const source = rescued && group.external ? [rescued, group.external] : [];
  for (const queue of [...queues, ...source, ...stores.map(({ pages }) => pages), instances.finishingQueue])
    if ((await services.connection.findQueue(queue))?.consumerCount) return true;
  return false;
}

async function giveUp({ registry }: Services, name: string): Promise<never> {
  await registry.amend(name, { resetting: undefined });
  throw new LanebusError(
    "CONFLICT",
    `Group "${name}" was not reset, because something still consumed its queues after ${STOPPING_TIME} ms. Stop any instance of lanebus 0.1.0 and any other consumer, and try again.`,
  );
}
