import type { Channel } from "amqplib";
import { unavailable } from "../../../port/errors.ts";
import { ignore } from "../../../support/async.ts";
import { Backoff } from "../../../support/backoff.ts";
import { sleep } from "../../../support/time.ts";
import { PRIVATE } from "../storage/topology.ts";
import { hasReply, Reply, translate } from "./errors.ts";
import type { Line } from "./line.ts";
import type { Wire } from "./wire.ts";

/** A holder is alive, or the broker would have dropped it, so it is worth a long wait. */
export const LOCK_WAIT = 60_000;
const ABSENCE_POLL_INTERVAL = 250;
const VACANCY_WAIT = 3000;

/**
 * Undefined if another has the lock; else a channel that holds it until it closes. An exclusive queue shuts out other
 * connections, and an exclusive consumer other buses on the same one.
 */
export async function tryLock(line: Line, name: string): Promise<Wire | undefined> {
  const wire = await line.open();
  try {
    await wire.channel.assertQueue(name, PRIVATE);
    await wire.channel.consume(name, ignore, { exclusive: true });
    return wire;
  } catch (error) {
    await wire.close();
    // It is not found if its last holder let go between the two steps.
    if (hasReply(error, Reply.locked, Reply.notFound) || /in exclusive use/.test(String(error))) return undefined;
    throw translate(error);
  }
}

/** Unlike a bare close, this leaves the lock free by the time that it resolves. */
export async function unlock(lock: Wire, name: string): Promise<void> {
  await lock.race(lock.channel.deleteQueue(name)).catch(ignore);
  await lock.close();
}

/** Undefined if another still has the lock after `patience`, or at `stop`. */
export async function awaitLock(
  line: Line,
  name: string,
  patience: number,
  stop?: AbortSignal,
): Promise<{ lock: Wire; waited: boolean } | undefined> {
  const deadline = performance.now() + patience;
  const backoff = new Backoff(20, 500);
  for (let tries = 0; performance.now() < deadline && !stop?.aborted; tries++) {
    const lock = await tryLock(line, name);
    if (lock) return { lock, waited: tries > 0 };
    await sleep(backoff.nextWithJitter(), stop);
  }
  return undefined;
}

export async function withLock<T>(
  line: Line,
  name: string,
  work: (lock: Wire) => Promise<T>,
  stop?: AbortSignal,
): Promise<T> {
  const lock = (await awaitLock(line, name, LOCK_WAIT, stop))?.lock;
  if (!lock) throw unavailable(`Another client has held "${name}" for a minute`);
  return work(lock).finally(() => unlock(lock, name));
}

/**
 * A queue takes back a closed channel's deliveries a moment after that channel's lock is free. This waits for that,
 * and gives the number of messages. The wait is bounded, since a cluster goes on counting a dead node's consumers.
 */
export async function awaitVacancy({ channel }: Wire, queue: string): Promise<number> {
  for (const deadline = performance.now() + VACANCY_WAIT; ; await sleep(10)) {
    const { consumerCount, messageCount } = await channel.checkQueue(queue);
    if (consumerCount === 0 || performance.now() > deadline) return messageCount;
  }
}

/** Waits until `check` no longer finds its queue or exchange. False if it still does after `patience`, or at `stop`. */
export async function awaitAbsence(
  line: Line,
  check: (channel: Channel) => Promise<unknown>,
  patience: number,
  stop?: AbortSignal,
): Promise<boolean> {
  for (const deadline = performance.now() + patience; performance.now() < deadline && !stop?.aborted; ) {
    try {
      await line.use(({ channel }) => check(channel));
    } catch (error) {
      if (hasReply(error, Reply.notFound)) return true;
      if (!hasReply(error, Reply.locked)) throw error;
    }
    await sleep(ABSENCE_POLL_INTERVAL, stop);
  }
  return false;
}
