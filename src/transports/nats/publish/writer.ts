import { JetStreamApiError, type PubAck } from "@nats-io/jetstream";
import type { Msg, MsgHdrs, Subscription } from "@nats-io/transport-node";
import { LanebusError } from "../../../errors.ts";
import { unavailable } from "../../../port/errors.ts";
import type { Body } from "../../../port/transport.ts";
import { ChurnMap } from "../../../support/churn.ts";
import { afterUnref, type Cancel } from "../../../support/time.ts";
import { noJetStream, translate } from "../client/errors.ts";
import { isPubAck, PooledHeaders } from "../client/internals.ts";
import { REQUEST_TIMEOUT, type Session } from "../client/session.ts";

export interface Message {
  readonly subject: string;
  readonly body: Body;
  readonly headers: MsgHdrs | undefined;
}

export function headersOf(values: Record<string, string | number | undefined>): MsgHdrs {
  const result = new PooledHeaders();
  for (const name in values) if (values[name] !== undefined) result.append(name, String(values[name]));
  return result;
}

/** The stream's answer, left unparsed since few callers want its sequence. */
export type PublishResult = Msg | LanebusError;

interface Batch {
  readonly messages: readonly Message[];
  readonly results: PublishResult[];
  readonly sentAt: number;
  missing: number;
  resolve(results: PublishResult[]): void;
}

/** Reply subjects end in `batch * MAX_BATCH + index`. */
const MAX_BATCH = 4096;
const TOO_LARGE = "The message and its headers exceed max_payload. Raise that on the server.";

/** Publishes to streams over one reply subscription, which is several times faster than a request for each. */
export class StreamWriter {
  readonly #session: Session;
  readonly #onNoStream: () => void;
  readonly #replyPrefix: string;
  readonly #replies: Subscription;
  readonly #batches = new ChurnMap<number, Batch>();
  #nextBatch = 0;
  #cancelExpiry: Cancel | undefined;

  constructor(session: Session, onNoStream: () => void) {
    this.#session = session;
    this.#onNoStream = onNoStream;
    this.#replyPrefix = `${session.inbox()}.`;
    this.#replies = session.nc.subscribe(`${this.#replyPrefix}*`, {
      callback: (error, reply) => (error ? this.#failAll(translate(error)) : this.#answered(reply)),
    });
    session.faultListeners.add(this.#failAll);
  }

  /** Up to `MAX_BATCH` messages. Never rejects. */
  write(messages: readonly Message[]): Promise<PublishResult[]> {
    const { nc, outage } = this.#session;
    if (outage || messages.length === 0) return Promise.resolve(messages.map(() => outage as LanebusError));
    return new Promise((resolve) => {
      const id = this.#nextBatch++;
      const results = new Array<PublishResult>(messages.length);
      this.#batches.set(id, { messages, results, sentAt: performance.now(), missing: messages.length, resolve });
      this.#cancelExpiry ??= afterUnref(REQUEST_TIMEOUT, this.#expire);
      messages.forEach(({ subject, body, headers }, index) => {
        try {
          const bytes = typeof body === "string" ? Buffer.from(body) : body;
          nc.publish(subject, bytes, { reply: this.#replyPrefix + (id * MAX_BATCH + index), headers });
        } catch (cause) {
          this.#record(
            id,
            index,
            nc.isClosed() || nc.isDraining()
              ? translate(cause)
              : new LanebusError("EVENT_TOO_LARGE", TOO_LARGE, { cause }),
          );
        }
      });
    });
  }

  async writeOne(message: Message): Promise<PubAck> {
    const [result] = await this.write([message]);
    if (result instanceof LanebusError) throw result;
    return (result as Msg).json<PubAck>();
  }

  close(): void {
    this.#cancelExpiry?.();
    this.#replies.unsubscribe();
  }

  #answered(reply: Msg): void {
    const slot = Number(reply.subject.slice(this.#replyPrefix.length));
    this.#record(Math.floor(slot / MAX_BATCH), slot % MAX_BATCH, isPubAck(reply) ? reply : this.#parse(reply));
  }

  #parse(reply: Msg): PublishResult {
    if (reply.data.length === 0) {
      this.#onNoStream();
      return noJetStream("No NATS stream took the message");
    }
    try {
      const { error, seq } = reply.json<{ error?: ConstructorParameters<typeof JetStreamApiError>[0]; seq?: number }>();
      if (error) return translate(new JetStreamApiError(error));
      if (seq) return reply;
    } catch {
      // Some other subscriber has answered in the stream's place.
    }
    return unavailable("The message was answered by something that is not a NATS stream");
  }

  #record(id: number, index: number, result: PublishResult): void {
    const batch = this.#batches.get(id);
    if (!batch || batch.results[index]) return;
    batch.results[index] = result;
    if (--batch.missing > 0) return;
    this.#batches.delete(id);
    batch.resolve(batch.results);
  }

  #fail(id: number, { messages }: Batch, error: LanebusError, only?: string): void {
    messages.forEach(({ subject }, index) => {
      if (only === undefined || only === subject) this.#record(id, index, error);
    });
  }

  readonly #failAll = (error: LanebusError, subject?: string): void => {
    for (const [id, batch] of this.#batches) this.#fail(id, batch, error, subject);
  };

  readonly #expire = (): void => {
    this.#cancelExpiry = undefined;
    // After a freeze, timers run before the answers that are waiting in the socket.
    setImmediate(() => {
      for (const [id, batch] of this.#batches) {
        const left = batch.sentAt + REQUEST_TIMEOUT - performance.now();
        if (left <= 0) this.#fail(id, batch, unavailable(`NATS confirmed nothing in ${REQUEST_TIMEOUT} ms`));
        else this.#cancelExpiry ??= afterUnref(left, this.#expire);
      }
    });
  };
}
