import { setMaxListeners } from "node:events";
import type { Channel, GetMessage, Message, Replies } from "amqplib";
import { LanebusError } from "../../../errors.ts";
import { unavailable } from "../../../port/errors.ts";
import { ignore } from "../../../support/async.ts";
import { afterUnref, endsWithin } from "../../../support/time.ts";
import { translate } from "./errors.ts";
import { takeOverConsumers } from "./internals.ts";

export const MAX_PREFETCH = 65_535;
const CLOSE_TIME = 3000;
const ANSWER_TIME = 10_000;

type Labels = Pick<Message, "fields" | "properties">;

/** A channel, and why it ended. */
export class ManagedChannel<Kind extends Channel = Channel> {
  readonly amqp: Kind;
  readonly #ended = new AbortController();
  /** Its reason is a `LanebusError`. */
  readonly ended: AbortSignal = this.#ended.signal;
  /** Resolves once the broker has closed it too, or the connection has gone. That can be long after `close`. */
  readonly gone: Promise<void>;
  /** Gets the deliveries of all the channel's consumers. */
  onDelivery: (message: Message) => void = ignore;
  #closing: Promise<unknown> | undefined;

  constructor(amqp: Kind) {
    this.amqp = amqp;
    this.gone = new Promise((resolve) => amqp.once("close", resolve));
    setMaxListeners(0, this.ended);
    let previous: Labels | undefined;
    const deliver = (message: Message): void => {
      // A body that fits one frame is a view, which would keep all that came with it from the socket.
      if (message.content.length < message.content.buffer.byteLength) message.content = Buffer.from(message.content);
      if (previous) shareStrings(message, previous);
      previous = { fields: message.fields, properties: message.properties };
      this.onDelivery(message);
    };
    takeOverConsumers(amqp, deliver, () => void this.close(cancelled()));
    amqp.on("error", (error) => this.#closed(translate(error)));
    amqp.on("close", () => this.#closed(unavailable("The connection to RabbitMQ was lost")));
  }

  /** Gives the consumer's tag. */
  async subscribe(queue: string, prefetch: number, tag?: string): Promise<string> {
    const steps = Promise.all([this.amqp.prefetch(prefetch), this.amqp.consume(queue, ignore, { consumerTag: tag })]);
    // A request that reaches a queue while it recovers can go unanswered, and a new one then works.
    return (await this.answerOf(queue, ANSWER_TIME, steps))[1].consumerTag;
  }

  /** Not for a channel that has acks on their way: the close after a long silence would drop them. */
  check(queue: string): Promise<Replies.AssertQueue> {
    return this.answerOf(queue, ANSWER_TIME, this.amqp.checkQueue(queue));
  }

  /** The message goes back to the head of the queue when the channel closes. */
  get(queue: string, patience: number = ANSWER_TIME): Promise<GetMessage | false> {
    return this.answerOf(queue, patience, this.amqp.get(queue));
  }

  /** A channel that waits for an answer hears nothing else, not even that its consumer is cancelled. So it is closed. */
  answerOf<T>(queue: string, patience: number, request: Promise<T>): Promise<T> {
    const cancel = afterUnref(patience, () => void this.close(silent(queue)));
    return this.race(request).finally(cancel);
  }

  /**
   * A close drops the acks that a busy quorum queue has not taken yet. Adding and removing a consumer waits for the
   * queue. Where one consumer is active, the new one gets nothing.
   */
  async awaitAcks(queue: string): Promise<void> {
    await this.amqp.cancel(await this.subscribe(queue, 1));
  }

  /** Rejects as soon as the channel ends, and with the reason. */
  race<T>(work: Promise<T>): Promise<T> {
    return new Promise((resolve, reject) => {
      const fail = (): void => reject(this.ended.reason);
      if (this.ended.aborted) fail();
      this.ended.addEventListener("abort", fail);
      work
        .then(resolve, (error: unknown) => reject(translate(error)))
        .finally(() => this.ended.removeEventListener("abort", fail));
    });
  }

  /** What is not acked goes back to the head of its queue, in order. */
  async close(reason?: LanebusError): Promise<void> {
    this.#closing ??= endsWithin(CLOSE_TIME, this.amqp.close());
    if (!this.ended.aborted) this.#ended.abort(reason ?? unavailable("The channel is closed"));
    await this.#closing;
  }

  #closed(reason: LanebusError): void {
    this.#closing ??= Promise.resolve();
    this.#ended.abort(reason);
  }
}

/** Thousands of deliveries wait their turn, and their copies of the same names would be a fifth of their heap. */
function shareStrings({ fields, properties }: Message, like: Labels): void {
  if (fields.consumerTag === like.fields.consumerTag) fields.consumerTag = like.fields.consumerTag;
  if (fields.exchange === like.fields.exchange) fields.exchange = like.fields.exchange;
  if (fields.routingKey === like.fields.routingKey) fields.routingKey = like.fields.routingKey;
  if (properties.contentType === like.properties.contentType) properties.contentType = like.properties.contentType;
  if (properties.type === like.properties.type) properties.type = like.properties.type;
}

function silent(queue: string): LanebusError {
  return new LanebusError(
    "UNAVAILABLE",
    `The queue "${queue}" did not answer. If that lasts, see whether it has a leader, with "rabbitmq-queues quorum_status".`,
  );
}

function cancelled(): LanebusError {
  return new LanebusError(
    "RESOURCE_LOST",
    "RabbitMQ cancelled a consumer: its queue was deleted or is out of reach, or a delivery outlasted consumer_timeout. It subscribes again.",
  );
}
