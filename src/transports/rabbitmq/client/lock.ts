import type { Channel } from "amqplib";
import { unavailable } from "../../../port/errors.ts";
import { ignore } from "../../../support/async.ts";
import { Backoff } from "../../../support/backoff.ts";
import { sleep } from "../../../support/time.ts";
import { PRIVATE } from "../storage/topology.ts";
import { hasReply, Reply, translate } from "./errors.ts";
import { IN_EXCLUSIVE_USE } from "./internals.ts";
import type { ManagedChannel } from "./managed-channel.ts";
import type { ManagedConnection } from "./managed-connection.ts";

/** A holder is alive, or the broker would have dropped it, so it is worth a long wait. */
export const LOCK_WAIT = 60_000;
const ABSENCE_POLL_INTERVAL = 250;
const VACANCY_WAIT = 3000;

/**
 * Undefined if another has the lock; else a channel that holds it until it closes. An exclusive queue shuts out other
 * connections, and an exclusive consumer other buses on the same one.
 */
export async function tryLock(connection: ManagedConnection, name: string): Promise<ManagedChannel | undefined> {
  const channel = await connection.open();
  try {
    await channel.amqp.assertQueue(name, PRIVATE);
    await channel.amqp.consume(name, ignore, { exclusive: true });
    return channel;
  } catch (error) {
    await channel.close();
    // It is not found if its last holder let go between the two steps.
    if (hasReply(error, Reply.locked, Reply.notFound) || IN_EXCLUSIVE_USE.test(String(error))) return undefined;
    throw translate(error);
  }
}

/** Unlike a bare close, this leaves the lock free by the time that it resolves. */
export async function unlock(lock: ManagedChannel, name: string): Promise<void> {
  await lock.race(lock.amqp.deleteQueue(name)).catch(ignore);
  await lock.close();
}

/** Undefined if another still has the lock after `patience`, or at `stop`. */
export async function awaitLock(
  connection: ManagedConnection,
  name: string,
  patience: number,
  stop?: AbortSignal,
): Promise<{ lock: ManagedChannel; waited: boolean } | undefined> {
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
  work: (lock: ManagedChannel) => Promise<T>,
  stop?: AbortSignal,
): Promise<T> {
  const lock = (await awaitLock(connection, name, LOCK_WAIT, stop))?.lock;
  if (!lock) throw unavailable(`Another client has held "${name}" for a minute`);
  return work(lock).finally(() => unlock(lock, name));
}

/**
 * A queue takes back a closed channel's deliveries a moment after that channel's lock is free. This waits for that,
 * and gives the number of messages. The wait is bounded, since a cluster goes on counting a dead node's consumers.
 */
export async function awaitVacancy({ amqp }: ManagedChannel, queue: string): Promise<number> {
  for (const deadline = performance.now() + VACANCY_WAIT; ; await sleep(10)) {
    const { consumerCount, messageCount } = await amqp.checkQueue(queue);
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
      await connection.use(({ amqp }) => check(amqp));
    } catch (error) {
      if (hasReply(error, Reply.notFound)) return true;
      if (!hasReply(error, Reply.locked)) throw error;
    }
    await sleep(ABSENCE_POLL_INTERVAL, stop);
  }
  return false;
}
