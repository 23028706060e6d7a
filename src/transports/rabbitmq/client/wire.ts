import { setMaxListeners } from "node:events";
import type { Channel, Message } from "amqplib";
import { LanebusError } from "../../../errors.ts";
import { unavailable } from "../../../port/errors.ts";
import { ignore } from "../../../support/async.ts";
import { afterUnref, endsWithin } from "../../../support/time.ts";
import { translate } from "./errors.ts";

const CLOSE_TIME = 3000;
const SUBSCRIBE_TIME = 10_000;

type Labels = Pick<Message, "fields" | "properties">;

/** A channel, and why it ended. */
export class Wire<Kind extends Channel = Channel> {
  readonly channel: Kind;
  readonly #ended = new AbortController();
  /** Its reason is a `LanebusError`. */
  readonly ended: AbortSignal = this.#ended.signal;
  /** Resolves once the broker has closed it too, or the connection has gone. That can be long after `close`. */
  readonly gone: Promise<void>;
  /** Gets the deliveries of all the channel's consumers. */
  onDelivery: (message: Message) => void = ignore;
  #closing: Promise<unknown> | undefined;

  constructor(channel: Kind) {
    this.channel = channel;
    this.gone = new Promise((resolve) => channel.once("close", resolve));
    setMaxListeners(0, this.ended);
    // A quorum queue may deliver after a consumer's cancel is confirmed, which amqplib's own listeners take for a fault.
    channel.removeAllListeners("delivery").removeAllListeners("cancel");
    let previous: Labels | undefined;
    channel.on("delivery", (message: Message) => {
      // A body that fits one frame is a view, which would keep all that came with it from the socket.
      if (message.content.length < message.content.buffer.byteLength) message.content = Buffer.from(message.content);
      if (previous) shareStrings(message, previous);
      previous = { fields: message.fields, properties: message.properties };
      this.onDelivery(message);
    });
    channel.on("cancel", () => void this.close(cancelled()));
    channel.on("error", (error) => this.#closed(translate(error)));
    channel.on("close", () => this.#closed(unavailable("The connection to RabbitMQ was lost")));
  }

  /** Gives the consumer's tag. */
  async subscribe(queue: string, prefetch: number, tag?: string): Promise<string> {
    // A request that reaches a queue while it recovers can go unanswered, and a new one then works.
    const cancel = afterUnref(
      SUBSCRIBE_TIME,
      () => void this.close(unavailable(`The queue "${queue}" did not answer`)),
    );
    const steps = Promise.all([
      this.channel.prefetch(prefetch),
      this.channel.consume(queue, ignore, { consumerTag: tag }),
    ]);
    const [, { consumerTag }] = await this.race(steps).finally(cancel);
    return consumerTag;
  }

  /**
   * A close drops the acks that a busy quorum queue has not taken yet. Adding and removing a consumer waits for the
   * queue. Where one consumer is active, the new one gets nothing.
   */
  async awaitAcks(queue: string): Promise<void> {
    await this.channel.cancel(await this.subscribe(queue, 1));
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
    this.#closing ??= endsWithin(CLOSE_TIME, this.channel.close());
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

function cancelled(): LanebusError {
  return new LanebusError(
    "RESOURCE_LOST",
    "RabbitMQ cancelled a consumer: its queue was deleted or is out of reach, or a delivery outlasted consumer_timeout. It subscribes again.",
  );
}

/** All that amqplib needs of a message to settle it. */
export function tagged(deliveryTag: number): Message {
  return { fields: { deliveryTag } } as Message;
}
