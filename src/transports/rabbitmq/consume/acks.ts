import type { Channel, Message } from "amqplib";
import { after, type Cancel } from "../../../support/time.ts";
import { tagged } from "../client/internals.ts";
import type { ManagedChannel } from "../client/managed-channel.ts";

const TICK = 20;
/** How many ticks an ack may wait for those before it. */
const PATIENCE = 15;

/**
 * The deliveries that a channel holds. One ack can settle every delivery up to a tag, and a lone ack costs the broker
 * as much as that, so acks wait a little for the earlier ones. They leave in the order that they were made, so that a
 * crash cannot keep a key's later ack and lose its earlier one.
 */
export class Acks {
  made = 0;
  lastTag = 0;
  readonly #channel: ManagedChannel;
  readonly #batch: number;
  /** When each unsettled delivery came, by tag. */
  readonly #held = new Map<number, number>();
  #tags: number[] = [];
  #ticksOfTags: number[] = [];
  #tick = 0;
  #sinceFlush = 0;
  #soon = false;
  #cancelTick: Cancel | undefined;

  /** Acks go at once when `batch` of them have gathered. With 0 none waits, for a consumer that has no credit to spare. */
  constructor(channel: ManagedChannel, batch: number) {
    this.#channel = channel;
    this.#batch = batch;
  }

  get held(): number {
    return this.#held.size;
  }

  /** How long the oldest delivery has been held. */
  get age(): number {
    return performance.now() - (this.#held.values().next().value ?? Infinity);
  }

  ageOf({ fields }: Message): number {
    return performance.now() - (this.#held.get(fields.deliveryTag) ?? Infinity);
  }

  heldUpTo(last: number): number {
    let count = 0;
    for (const tag of this.#held.keys()) {
      if (tag > last) break;
      count++;
    }
    return count;
  }

  received({ fields }: Message): void {
    this.lastTag = fields.deliveryTag;
    this.#held.set(fields.deliveryTag, performance.now());
  }

  ack({ fields }: Message): void {
    if (!this.#held.delete(fields.deliveryTag) || this.#channel.ended.aborted) return;
    this.made++;
    this.#tags.push(fields.deliveryTag);
    this.#ticksOfTags.push(this.#tick);
    if (this.#batch > 0) this.#cancelTick ??= after(TICK, this.#onTick);
    if (++this.#sinceFlush < this.#batch || this.#soon) return;
    this.#soon = true;
    // After the promise jobs that are settling its neighbours, and before amqplib next writes.
    process.nextTick(this.#onBatch);
  }

  giveBack(message: Message): void {
    this.#held.delete(message.fields.deliveryTag);
    this.#send((amqp) => amqp.nack(message));
  }

  flush(): void {
    this.#cancelTick?.();
    this.#cancelTick = undefined;
    this.#flushUpTo(Infinity);
  }

  readonly #onBatch = (): void => {
    this.#soon = false;
    this.#flushUpTo(this.#batch === 0 ? Infinity : -1);
  };

  readonly #onTick = (): void => {
    this.#flushUpTo(this.#tick++ - PATIENCE);
    this.#cancelTick = this.#tags.length > 0 ? after(TICK, this.#onTick) : undefined;
  };

  /** Sends the acks that have no unsettled delivery before them, and then those made by `tick`. */
  #flushUpTo(tick: number): void {
    const [tags, ticks] = [this.#tags, this.#ticksOfTags];
    const firstHeld = this.#held.keys().next().value ?? Infinity;
    const lone: number[] = [];
    let top = 0;
    this.#tags = [];
    this.#ticksOfTags = [];
    this.#sinceFlush = 0;
    tags.forEach((tag, index) => {
      const madeAt = ticks[index] as number;
      if (tag < firstHeld) top = Math.max(top, tag);
      else if (madeAt <= tick) lone.push(tag);
      else {
        this.#tags.push(tag);
        this.#ticksOfTags.push(madeAt);
      }
    });
    this.#send((amqp) => {
      if (top > 0) amqp.ack(tagged(top), true);
      for (const tag of lone) amqp.ack(tagged(tag));
    });
  }

  #send(write: (amqp: Channel) => void): void {
    try {
      if (!this.#channel.ended.aborted) write(this.#channel.amqp);
    } catch {
      // The connection is closing, so the broker takes the deliveries back.
    }
  }
}
