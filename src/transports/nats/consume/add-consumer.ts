import type { ConsumerConfig, ConsumerInfo } from "@nats-io/jetstream";
import { ignore } from "../../../support/async.ts";
import { ApiCode, hasApiCode } from "../client/errors.ts";
import type { Session } from "../client/session.ts";
import { hasDefaultConsumerLimit } from "../compat.ts";
import { isEventStream } from "../storage/names.ts";

/** Stands for no limit, which a stream cannot ask for. */
const MANY_CONSUMERS = 100_000;

/** Lifts the server's default limit from an event stream that meets it. A stream's or an account's own limit stays. */
export async function addConsumer(
  session: Session,
  stream: string,
  config: Partial<ConsumerConfig>,
): Promise<ConsumerInfo> {
  const add = (): Promise<ConsumerInfo> => session.call(() => session.jsm.consumers.add(stream, config));
  try {
    return await add();
  } catch (error) {
    if (!hasApiCode(error, ApiCode.consumerLimit) || !isEventStream(stream) || !hasDefaultConsumerLimit(session))
      throw error;
    await session.call(() => liftDefaultLimit(session, stream)).catch(ignore);
    return add();
  }
}

/** The server refuses this if the account has a limit. */
async function liftDefaultLimit({ jsm }: Session, stream: string): Promise<void> {
  const { config } = await jsm.streams.info(stream);
  const lifted = { ...config, max_consumers: MANY_CONSUMERS };
  if (config.max_consumers <= 0) await jsm.streams.update(stream, lifted);
}
