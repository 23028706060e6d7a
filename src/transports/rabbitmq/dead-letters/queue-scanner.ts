import type { Message } from "amqplib";
import type { LanebusError } from "../../../errors.ts";
import { unavailable } from "../../../port/errors.ts";
import { Condition, ignore, onAbort } from "../../../support/async.ts";
import { endsWithin } from "../../../support/time.ts";
import { tagged } from "../client/internals.ts";
import { awaitVacancy } from "../client/lock.ts";
import { MAX_PREFETCH, type ManagedChannel } from "../client/managed-channel.ts";
import type { ManagedConnection } from "../client/managed-connection.ts";

const SILENCE_LIMIT = 10_000;
/** To settle one delivery, the broker walks through all that its channel holds. So they are spread over several. */
const CHANNELS = 64;
const LEAST_PER_CHANNEL = 2048;
const TAGS = 2 ** 32;

/** Stands for a delivery that is held: its channel and its tag. */
export type Handle = number;

/**
 * AMQP cannot peek, and a queue does not keep its order through readings that are cut short. So this takes delivery of
 * a whole queue and keeps none of it. The broker holds each message meanwhile, and sends any of them again on request.
 */
export class QueueScanner {
  readonly #connection: ManagedConnection;
  readonly #queue: string;
  /** Ends with any of the others, and they with it. */
  readonly #main: ManagedChannel;
  readonly #channels: ManagedChannel[] = [];
  readonly #acked = new Set<ManagedChannel>();
  #onDelivery: (message: Message, handle: Handle) => void = ignore;
  /** The queue's length when the visit began. */
  #total: Promise<number> | undefined;
  #held = 0;
  #removed = 0;

  private constructor(connection: ManagedConnection, main: ManagedChannel, queue: string) {
    this.#connection = connection;
    this.#main = main;
    this.#queue = queue;
  }

  /** What `work` does not remove goes back to the queue. Nothing else may read the queue meanwhile. */
  static use<T>(connection: ManagedConnection, queue: string, work: (scanner: QueueScanner) => Promise<T>): Promise<T> {
    return connection.use((main) => {
      const scanner = new QueueScanner(connection, main, queue);
      return work(scanner).finally(() => scanner.#close());
    });
  }

  /** With the messages that it holds. Until it has them all, some are on their way, so it counts as at the start. */
  async count(): Promise<number> {
    const total = await this.#length();
    if (this.#held + this.#removed < total) return total - this.#removed;
    const { messageCount } = await this.#main.check(this.#queue);
    return this.#channels.length > 0 ? messageCount + this.#held : total - this.#removed;
  }

  /** Shows every message that is there now, in no known order. */
  async visitAll(visit: (message: Message, handle: Handle) => void): Promise<void> {
    const total = await this.#length();
    const share = Math.min(Math.max(Math.ceil(total / CHANNELS), LEAST_PER_CHANNEL), MAX_PREFETCH);
    for (let left = total; left > 0; left -= share) {
      const channel = await this.#addChannel();
      const arrival = this.#receive(Math.min(left, share), (message, handle) => {
        visit(message, handle);
        return true;
      });
      await Promise.all([arrival, channel.subscribe(this.#queue, share)]);
    }
  }

  /**
   * Has messages sent again, under new handles. A message that is given back goes ahead of those that have come since,
   * and frees the credit for its own delivery. `accept` must be true for each of them.
   */
  fetch(handles: readonly Handle[], accept: (message: Message, handle: Handle) => boolean): Promise<void> {
    for (const handle of handles) this.#channelOf(handle).amqp.nack(tagged(handle % TAGS));
    return this.#receive(handles.length, (message, handle) => {
      const isBack = message.fields.redelivered && accept(message, handle);
      if (isBack) this.#held--;
      return isBack;
    });
  }

  remove(handle: Handle): void {
    const channel = this.#channelOf(handle);
    channel.amqp.ack(tagged(handle % TAGS));
    this.#acked.add(channel);
    this.#held--;
    this.#removed++;
  }

  #length(): Promise<number> {
    this.#total ??= awaitVacancy(this.#main, this.#queue).then((length) => length || this.#recount());
    return this.#total;
  }

  #channelOf(handle: Handle): ManagedChannel {
    this.#main.ended.throwIfAborted();
    return this.#channels[Math.floor(handle / TAGS)] as ManagedChannel;
  }

  async #addChannel(): Promise<ManagedChannel> {
    const channel = await this.#connection.open();
    const base = (this.#channels.push(channel) - 1) * TAGS;
    channel.onDelivery = (message): void => {
      this.#held++;
      this.#onDelivery(message, base + message.fields.deliveryTag);
    };
    onAbort(this.#main.ended, () => void channel.close());
    onAbort(channel.ended, () => {
      if (this.#channels.length > 0) void this.#main.close(channel.ended.reason as LanebusError);
    });
    return channel;
  }

  /** A quorum queue that is slow to answer is counted as empty, so a zero is put to the test. */
  async #recount(): Promise<number> {
    const first = await this.#connection.use((channel) => channel.get(this.#queue));
    return first ? first.fields.messageCount + 1 : 0;
  }

  /** Waits until `accept` has been true `count` times. Other deliveries are only held. */
  async #receive(count: number, accept: (message: Message, handle: Handle) => boolean): Promise<void> {
    const complete = new Condition();
    let left = count;
    this.#onDelivery = (message, handle): void => {
      if (left > 0 && accept(message, handle) && --left === 0) complete.notify();
    };
    for (let before = -1; left > 0; await endsWithin(SILENCE_LIMIT, this.#main.race(complete.wait()))) {
      this.#main.ended.throwIfAborted();
      if (left === before) throw unavailable(`Other software is consuming "${this.#queue}", or the queue has stalled`);
      before = left;
    }
  }

  async #close(): Promise<void> {
    this.#onDelivery = ignore;
    await Promise.all([...this.#acked].map((channel) => channel.race(channel.awaitAcks(this.#queue))));
    await Promise.all(this.#channels.splice(0).map((channel) => channel.close()));
  }
}
