import { Condition, ignore } from "../../../support/async.ts";
import { endsWithin } from "../../../support/time.ts";
import { newToken } from "../../../support/token.ts";
import type { ManagedChannel } from "../client/managed-channel.ts";
import type { Session } from "../client/session.ts";
import { PRIVATE } from "../storage/topology.ts";

const TELLING_TIME = 300;
/** The routing keys on which a group hears that its instances have changed, and buses are asked for their counts. */
export const REBALANCE_KEY = "seats";
export const STATS_KEY = "census";

/** Binds a private queue to the control exchange, and gives its deliveries to the channel. */
export async function listenTo({ names }: Session, { amqp }: ManagedChannel, keys: readonly string[]): Promise<void> {
  const queue = names.own(`inbox/${newToken()}`);
  await amqp.assertQueue(queue, PRIVATE);
  for (const key of keys) await amqp.bindQueue(queue, names.control, key);
  await amqp.consume(queue, ignore, { noAck: true });
}

/** For news that only saves time, so its loss is no fault. */
export async function tell({ names, publisher }: Session, key: string, value: unknown): Promise<void> {
  await endsWithin(TELLING_TIME, publisher.sendJson(names.control, key, value, { persistent: false }));
}

/** Puts a question to whoever listens on `key`, and passes on the answers until `hear` is true or the time is up. */
export function ask<Answer>(
  session: Session,
  key: string,
  time: number,
  hear: (answer: Answer) => boolean,
): Promise<void> {
  const asking = session.connection.use(async (channel) => {
    const replyKey = `census/${newToken()}`;
    const complete = new Condition();
    channel.onDelivery = ({ content }): void => {
      if (hear(JSON.parse(content.toString()))) complete.notify();
    };
    await listenTo(session, channel, [replyKey]);
    const answered = channel.race(complete.wait()).catch(ignore);
    await session.publisher.sendJson(session.names.control, key, replyKey, { persistent: false });
    await endsWithin(time, answered);
  });
  return asking.catch(ignore);
}

/** Answers `ask` on `key`, through a private queue that the channel consumes already. */
export async function answer(
  session: Session,
  channel: ManagedChannel,
  queue: string,
  key: string,
  compose: () => Promise<unknown>,
): Promise<void> {
  channel.onDelivery = (message): void => {
    if (channel.ended.aborted) return;
    channel.amqp.ack(message);
    compose()
      .then((value) => tell(session, JSON.parse(message.content.toString()), value))
      .catch(ignore);
  };
  await channel.amqp.bindQueue(queue, session.names.control, key);
}
