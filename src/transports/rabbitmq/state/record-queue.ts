import type { Message } from "amqplib";
import { LanebusError } from "../../../errors.ts";
import { damagedRecord, formatRecord, type RecordKind } from "../../../kit/state/state-store.ts";
import { unavailable } from "../../../port/errors.ts";
import { Condition, ignore, Mutex } from "../../../support/async.ts";
import { fieldsOf } from "../../../support/fields.ts";
import { endsWithin } from "../../../support/time.ts";
import { newToken } from "../../../support/token.ts";
import type { Line } from "../client/line.ts";
import { LOCK_WAIT } from "../client/lock.ts";
import type { Wire } from "../client/wire.ts";
import { returnsOf } from "../consume/message.ts";
import type { Outlet } from "../publish/outlet.ts";
import type { Names } from "../storage/names.ts";
import { declareRecordQueue } from "../storage/topology.ts";

const MAX_COPIES = 100;
/** The broker keeps a queue's log back to its oldest message, and every reading adds to that log. */
const READINGS_PER_COPY = 200;

/** What every part of the transport needs to reach its namespace. */
export interface Access {
  readonly names: Names;
  /** Consumes and declares. It never publishes, so no alarm blocks it. */
  readonly line: Line;
  readonly outlet: Outlet;
  report(error: LanebusError): void;
}

export interface Versioned {
  version: number;
}

/** The record, while no other client can read or write it. */
export interface Held<Value> {
  readonly value: Value;
  readonly wire: Wire;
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
  readonly #access: Access;
  readonly #key: string;
  readonly #kind: RecordKind<Value>;
  readonly #first: () => Value;
  readonly #turns = new Mutex();

  constructor(access: Access, key: string, kind: RecordKind<Value>, first: () => Value) {
    this.queue = access.names.own(key);
    this.#access = access;
    this.#key = key;
    this.#kind = kind;
    this.#first = first;
  }

  declare({ channel }: Wire): Promise<void> {
    return declareRecordQueue(channel, this.#access.names, this.#key);
  }

  hold<T>(work: (held: Held<Value>) => Promise<T>): Promise<T> {
    return this.#turns.run(() => this.#access.line.use((wire) => this.#hold(wire, work)));
  }

  async #hold<T>(wire: Wire, work: (held: Held<Value>) => Promise<T>): Promise<T> {
    const copies = new Copies<Value>(wire);
    const { messageCount, consumerCount } = await wire.channel.checkQueue(this.queue);
    if (messageCount + consumerCount === 0) await this.#publish(this.#first(), newToken());
    await wire.subscribe(this.queue, MAX_COPIES);
    await copies.until(() => copies.best !== undefined, this.queue);
    // The other copies were sent with the first, so they are here once the queue has answered.
    await wire.channel.checkQueue(this.queue);
    const current = (): Copy<Value> => copies.best as Copy<Value>;
    if (!this.#kind.shape(current().value)) throw damagedRecord(this.queue);
    const write = async (value: Value): Promise<void> => {
      const version = current().value.version + 1;
      const id = newToken();
      wire.ended.throwIfAborted();
      await this.#publish({ ...value, version }, id);
      await copies.until(() => current().value.version >= version, this.queue);
      if (current().message.properties.correlationId !== id) throw unavailable("An earlier write arrived late");
    };
    const result = await work({
      get value(): Value {
        return current().value;
      },
      wire,
      write,
    });
    if (returnsOf(current().message) > READINGS_PER_COPY) await write(current().value).catch(ignore);
    return result;
  }

  async #publish(value: Value, correlationId: string): Promise<void> {
    const { outlet, names } = this.#access;
    formatRecord(this.queue, this.#kind, value);
    if (await outlet.sendJson(names.control, this.#key, value, { correlationId })) return;
    await this.#access.line.use((wire) => this.declare(wire));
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
  readonly #wire: Wire;
  readonly #arrived = new Condition();

  constructor(wire: Wire) {
    this.#wire = wire;
    wire.onDelivery = (message): void => {
      const value = parseRecord<Value>(message);
      const better = value && (!this.best || value.version > this.best.value.version);
      const spare = better ? this.best?.message : message;
      if (better) this.best = { value, message };
      if (spare) wire.channel.ack(spare);
      this.#arrived.notify();
    };
  }

  async until(condition: () => boolean, queue: string): Promise<void> {
    while (!condition()) {
      const inTime = await endsWithin(LOCK_WAIT, this.#wire.race(this.#arrived.wait()));
      this.#wire.ended.throwIfAborted();
      if (!inTime) throw new LanebusError("UNAVAILABLE", `Another client holds "${queue}". Close its connection.`);
    }
  }
}
