import type { Channel } from "amqplib";
import { unavailable } from "../../../port/errors.ts";
import { ignore } from "../../../support/async.ts";
import { Backoff } from "../../../support/backoff.ts";
import { sleep } from "../../../support/time.ts";
import { PRIVATE } from "../storage/topology.ts";
import { hasReply, Reply, translate } from "./errors.ts";
import { IN_USE } from "./internals.ts";
import type { ManagedChannel } from "./managed-channel.ts";
import type { ManagedConnection } from "./managed-connection.ts";

/** A holder is alive, or the broker would have dropped it, so it is worth a long wait. */
export const LOCK_WAIT = 60_000;
const ABSENCE_POLL_INTERVAL = 250;
const VACANCY_WAIT = 3000;
/** A lock moves to a spare queue while its own is stranded. Five nodes can do without two. */
const SPARES = ["@1", "@2"];
/** The broker looks at a stranded queue again several times in this. */
const RECHECK_TIME = 250;

/** A channel that holds a lock until it closes, as the consumer of `queue`. */
export type Lock = ManagedChannel & { readonly queue: string };

/** Undefined if another has the lock. */
export async function tryLock(connection: ManagedConnection, name: string): Promise<Lock | undefined> {
  const channel = await connection.open();
  const queue = await takeLock(connection, name, channel, channel).catch(async (error: unknown) => {
    await channel.close();
    throw error;
  });
  if (queue !== undefined) return Object.assign(channel, { queue });
  await channel.close();
  return undefined;
}

/**
 * As `tryLock`, but a channel that is open already holds it. Gives the tag of the consumer to cancel. Only a race with
 * another bus on the same connection can close that channel.
 */
export async function tryLockOn(
  connection: ManagedConnection,
  name: string,
  holder: ManagedChannel,
): Promise<string | undefined> {
  const asker = await connection.open();
  return takeLock(connection, name, asker, holder).finally(() => asker.close());
}

/**
 * An exclusive queue shuts out other connections, and an exclusive consumer other buses on the same one. Gives the
 * queue's name, which is the consumer's tag too. A refusal closes the channel `asker`.
 */
async function takeLock(
  { exclusiveQueues }: ManagedConnection,
  name: string,
  asker: ManagedChannel,
  holder: ManagedChannel,
): Promise<string | undefined> {
  const queues = [name, ...SPARES.map((spare) => name + spare)];
  const stranded = queues.filter((queue) => exclusiveQueues.isStranded(queue));
  const [own, ...others] = queues.filter((queue) => !stranded.includes(queue));
  if (own === undefined) return undefined;
  let asked = own;
  let consuming = false;
  try {
    if ((await asker.amqp.assertQueue(own, PRIVATE)).consumerCount > 0) return undefined;
    await holder.amqp.consume(own, ignore, { exclusive: true, consumerTag: own });
    consuming = true;
    // Each taker holds its own queue before it looks at the others, so two cannot miss each other.
    // Unlike a check, this closes no channel over a queue that is absent.
    for (asked of others) await asker.amqp.deleteQueue(asked, { ifUnused: true });
    if (stranded.length > 0) await sleep(RECHECK_TIME);
    if (stranded.every((queue) => exclusiveQueues.isStranded(queue))) return own;
  } catch (error) {
    if (hasReply(error, Reply.locked)) exclusiveQueues.check(asked).catch(ignore);
    // A queue that never had a consumer would stay, and be locked, for as long as the connection.
    if (!consuming && !asker.ended.aborted) await asker.amqp.deleteQueue(own, { ifUnused: true }).catch(ignore);
    if (!isLockTaken(error)) {
      await holder.close(translate(error));
      throw translate(error);
    }
  }
  if (consuming && holder !== asker) await holder.race(holder.amqp.cancel(own));
  return undefined;
}

/** Its queue is not found if the last holder let go between two steps. */
export function isLockTaken(error: unknown): boolean {
  return hasReply(error, Reply.locked, Reply.notFound) || IN_USE.test(String(error));
}

/** Unlike a bare close, this leaves the lock free by the time that it resolves. */
export async function unlock(lock: Lock): Promise<void> {
  await lock.race(lock.amqp.deleteQueue(lock.queue)).catch(ignore);
  await lock.close();
}

/** Undefined if another still has the lock after `patience`, or at `stop`. */
export async function awaitLock(
  connection: ManagedConnection,
  name: string,
  patience: number,
  stop?: AbortSignal,
): Promise<{ lock: Lock; waited: boolean } | undefined> {
  const deadline = performance.now() + patience;
  const backoff = new Backoff(20, 500);
  for (let tries = 0; performance.now() < deadline && !stop?.aborted; tries++) {
    const lock = await tryLock(connection, name);
    if (lock) return { lock, waited: tries > 0 };
    await sleep(backoff.nextWithJitter(), stop);
  }
  return undefined;
}

export async function withLock<T>(
  connection: ManagedConnection,
  name: string,
  work: (lock: Lock) => Promise<T>,
  stop?: AbortSignal,
): Promise<T> {
  const lock = (await awaitLock(connection, name, LOCK_WAIT, stop))?.lock;
  if (!lock) throw unavailable(`Another client has held "${name}" for a minute`);
  return work(lock).finally(() => unlock(lock));
}

/**
 * A queue takes back a closed channel's deliveries a moment after that channel's lock is free. This waits for that,
 * and gives the number of messages. The wait is bounded, since a cluster goes on counting a dead node's consumers.
 */
export async function awaitVacancy(channel: ManagedChannel, queue: string): Promise<number> {
  for (const deadline = performance.now() + VACANCY_WAIT; ; await sleep(10)) {
    const { consumerCount, messageCount } = await channel.check(queue);
    if (consumerCount === 0 || performance.now() > deadline) return messageCount;
  }
}

/** Waits until `check` no longer finds its queue or exchange. False if it still does after `patience`, or at `stop`. */
export async function awaitAbsence(
  connection: ManagedConnection,
  check: (amqp: Channel) => Promise<unknown>,
  patience: number,
  stop?: AbortSignal,
): Promise<boolean> {
  for (const deadline = performance.now() + patience; performance.now() < deadline && !stop?.aborted; ) {
    try {
      await connection.useInTurn(({ amqp }) => check(amqp));
    } catch (error) {
      if (hasReply(error, Reply.notFound)) return true;
      throw error;
    }
    await sleep(ABSENCE_POLL_INTERVAL, stop);
  }
  return false;
}
