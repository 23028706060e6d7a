import type { Message } from "amqplib";
import { LanebusError } from "../../../errors.ts";
import { damagedRecord, formatRecord, type RecordKind } from "../../../kit/state/state-store.ts";
import { unavailable } from "../../../port/errors.ts";
import { Condition, ignore, Mutex } from "../../../support/async.ts";
import { fieldsOf } from "../../../support/fields.ts";
import { endsWithin } from "../../../support/time.ts";
import { newToken } from "../../../support/token.ts";
import { LOCK_WAIT } from "../client/lock.ts";
import type { ManagedChannel } from "../client/managed-channel.ts";
import type { Session } from "../client/session.ts";
import { returnsOf } from "../storage/message.ts";
import { declareRecordQueue } from "../storage/topology.ts";

const MAX_COPIES = 100;
/** The broker keeps a queue's log back to its oldest message, and every reading adds to that log. */
const READINGS_PER_COPY = 200;

export interface Versioned {
  version: number;
}

/** The record, while no other client can read or write it. */
export interface Held<Value> {
  readonly value: Value;
  readonly channel: ManagedChannel;
  write(value: Value): Promise<void>;
}

export function parseRecord<Value extends Versioned>({ content }: Message): Value | undefined {
  const fields = fieldsOf(content.toString());
  return typeof fields.version === "number" ? (fields as Value) : undefined;
}

/**
 * A record, kept as the one message of a queue with a single active consumer. To be given the message is to hold its
 * lock; closing the channel passes both on. Of several copies, the first with the highest version counts.
 */
export class RecordQueue<Value extends Versioned> {
  readonly queue: string;
  readonly #session: Session;
  readonly #key: string;
  readonly #kind: RecordKind<Value>;
  readonly #first: () => Value;
  readonly #turns = new Mutex();

  constructor(session: Session, key: string, kind: RecordKind<Value>, first: () => Value) {
    this.queue = session.names.own(key);
    this.#session = session;
    this.#key = key;
    this.#kind = kind;
    this.#first = first;
  }

  declare({ amqp }: ManagedChannel): Promise<void> {
    return declareRecordQueue(this.#session, amqp, this.#key);
  }

  hold<T>(work: (held: Held<Value>) => Promise<T>): Promise<T> {
    return this.#turns.run(() => this.#session.connection.use((channel) => this.#hold(channel, work)));
  }

  async #hold<T>(channel: ManagedChannel, work: (held: Held<Value>) => Promise<T>): Promise<T> {
    const copies = new Copies<Value>(channel);
    const { messageCount, consumerCount } = await channel.check(this.queue);
    if (messageCount + consumerCount === 0) await this.#publish(this.#first(), newToken());
    await channel.subscribe(this.queue, MAX_COPIES);
    await copies.until(() => copies.best !== undefined, this.queue);
    // The other copies were sent with the first, so they are here once the queue has answered.
    await channel.check(this.queue);
    const current = (): Copy<Value> => copies.best as Copy<Value>;
    if (!this.#kind.shape(current().value)) throw damagedRecord(this.queue);
    const write = async (value: Value): Promise<void> => {
      const version = current().value.version + 1;
      const id = newToken();
      channel.ended.throwIfAborted();
      await this.#publish({ ...value, version }, id);
      await copies.until(() => current().value.version >= version, this.queue);
      if (current().message.properties.correlationId !== id) throw unavailable("An earlier write arrived late");
    };
    const result = await work({
      get value(): Value {
        return current().value;
      },
      channel,
      write,
    });
    if (returnsOf(current().message) > READINGS_PER_COPY) await write(current().value).catch(ignore);
    return result;
  }

  async #publish(value: Value, correlationId: string): Promise<void> {
    const { publisher, names } = this.#session;
    formatRecord(this.queue, this.#kind, value);
    if (await publisher.sendJson(names.control, this.#key, value, { correlationId })) return;
    await this.#session.connection.use((channel) => this.declare(channel));
    throw unavailable(`The queue "${this.queue}" was not bound`);
  }
}

interface Copy<Value> {
  readonly value: Value;
  readonly message: Message;
}

/** Keeps the copy that counts, and acks the others away. */
class Copies<Value extends Versioned> {
  best: Copy<Value> | undefined;
  readonly #channel: ManagedChannel;
  readonly #arrived = new Condition();

  constructor(channel: ManagedChannel) {
    this.#channel = channel;
    channel.onDelivery = (message): void => {
      const value = parseRecord<Value>(message);
      const better = value && (!this.best || value.version > this.best.value.version);
      const spare = better ? this.best?.message : message;
      if (better) this.best = { value, message };
      if (spare) channel.amqp.ack(spare);
      this.#arrived.notify();
    };
  }

  async until(condition: () => boolean, queue: string): Promise<void> {
    while (!condition()) {
      const inTime = await endsWithin(LOCK_WAIT, this.#channel.race(this.#arrived.wait()));
      this.#channel.ended.throwIfAborted();
      if (!inTime) throw new LanebusError("UNAVAILABLE", `Another client holds "${queue}". Close its connection.`);
    }
  }
}
