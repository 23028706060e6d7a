import type { Message } from "amqplib";
import { LanebusError } from "../../../errors.ts";
import { FaultSet } from "../../../kit/faults.ts";
import { Reopening } from "../../../kit/reopening.ts";
import type { Delivery, Tap } from "../../../port/transport.ts";
import { Condition, ignore, onAbort } from "../../../support/async.ts";
import { newToken } from "../../../support/token.ts";
import type { Session } from "../client/session.ts";
import { OwnDelivery } from "../storage/message.ts";
import { bindingKey } from "../storage/names.ts";
import { PRIVATE } from "../storage/topology.ts";

const PREFETCH = 128;
/** What the broker keeps for a slow reader. Past it the oldest go, so that no publish is ever refused for a tap. */
const LIMITS = { "x-max-length": 10_000, "x-max-length-bytes": 32 * 1024 * 1024, "x-overflow": "drop-head" };
const MISSED = "The tail is listening again. It has missed what was published while it was cut off; groups have not.";

interface Feed {
  read(): Promise<Message[]>;
  close(): Promise<void>;
}

async function openFeed({ connection, names }: Session, key: string, stop: AbortSignal): Promise<Feed> {
  const queue = names.own(`tap/${newToken()}`);
  const channel = await connection.open();
  const changed = new Condition();
  const arrived: Message[] = [];
  channel.onDelivery = (message): void => {
    arrived.push(message);
    changed.notify();
  };
  const close = async (): Promise<void> => {
    stop.removeEventListener("abort", changed.notify);
    if (!channel.ended.aborted) await channel.race(channel.amqp.deleteQueue(queue)).catch(ignore);
    await channel.close();
  };
  const subscribe = async (): Promise<void> => {
    await channel.amqp.assertQueue(queue, { ...PRIVATE, arguments: { ...PRIVATE.arguments, ...LIMITS } });
    await channel.subscribe(queue, PREFETCH);
    await channel.amqp.bindQueue(queue, names.events, key);
  };
  await channel.race(subscribe()).catch(async (error: unknown) => {
    await close();
    throw error;
  });
  onAbort(stop, changed.notify);
  onAbort(channel.ended, changed.notify);
  return {
    async read(): Promise<Message[]> {
      while (arrived.length === 0 && !stop.aborted && !channel.ended.aborted) await changed.wait();
      channel.ended.throwIfAborted();
      const last = arrived.at(-1);
      if (last) channel.amqp.ack(last, true);
      return arrived.splice(0);
    },
    close,
  };
}

/** A queue of its own, which goes with the connection. So it misses what is published during an outage. */
export async function openTap(session: Session, pattern: string, onGap?: () => void): Promise<Tap> {
  const { closed } = session;
  const key = bindingKey("*", pattern);
  const stopping = new AbortController();
  const { signal } = stopping;
  const stop = (): void => stopping.abort();
  // The first is opened here, so that its failure reaches the caller.
  const opened = [await openFeed(session, key, signal)];
  const reopen = async (): Promise<Feed> => {
    const feed = await openFeed(session, key, signal);
    session.report(new LanebusError("UNAVAILABLE", MISSED));
    onGap?.();
    return feed;
  };
  const next = async (): Promise<Feed> => opened.pop() ?? reopen();
  const feeds = new Reopening(next, signal, new FaultSet(session.report));
  let reading: Promise<Message[] | undefined> | undefined;
  onAbort(closed, stop);
  return {
    async read(): Promise<Delivery[] | undefined> {
      reading = feeds.use((feed) => feed.read());
      const messages = await reading;
      return signal.aborted ? undefined : messages?.map((message) => new OwnDelivery(message));
    },
    async close(): Promise<void> {
      closed.removeEventListener("abort", stop);
      stop();
      await reading;
      await Promise.all([feeds.close(), opened.pop()?.close()]);
    },
  };
}
