import { DeliverPolicy } from "@nats-io/jetstream";
import type { FetchLimit } from "../../../port/transport.ts";
import { endsWithin } from "../../../support/time.ts";
import type { Session } from "../client/session.ts";
import { type Received, stampOf } from "../consume/entry.ts";
import { Puller } from "../consume/puller.ts";
import { addReader, removeReader } from "../state/slice.ts";

const ROOM: FetchLimit = { events: 1024, bytes: 4 * 1024 * 1024 };
const SILENCE_LIMIT = 500;

export interface Sequenced {
  readonly sequence: number;
  readonly message: Received;
}

/**
 * A subject's messages after a sequence, through a throwaway consumer, which is far quicker than asking for each.
 * It leaves none out, but stops at any trouble, so its end says nothing.
 */
export async function* sweep(
  session: Session,
  stream: string,
  subject: string,
  after: number,
): AsyncGenerator<Sequenced> {
  const filter = subject === ">" ? {} : { filter_subject: subject };
  const config = { ...filter, deliver_policy: DeliverPolicy.StartSequence, opt_start_seq: after + 1 };
  const reader = await addReader(session, stream, config).catch(() => undefined);
  if (!reader) return;
  const stop = new AbortController();
  const puller = new Puller(session, stream, reader.name, stop.signal);
  try {
    for (let delivered = 0; delivered < reader.num_pending; ) {
      const pull = puller.pull(ROOM).catch(() => []);
      const messages = (await endsWithin(SILENCE_LIMIT, pull)) ? await pull : [];
      if (messages.length === 0) return;
      for (const message of messages) {
        const { sequence, consumerSequence } = stampOf(message.reply as string);
        if (consumerSequence !== ++delivered) return;
        yield { sequence, message };
      }
    }
  } finally {
    stop.abort();
    await puller.close(false);
    removeReader(session, stream, reader.name);
  }
}
