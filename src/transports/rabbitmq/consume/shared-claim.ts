import type { Message } from "amqplib";
import type { FetchLimit } from "../../../port/transport.ts";
import { ignore } from "../../../support/async.ts";
import { MAX_PREFETCH } from "../client/managed-channel.ts";
import { unwrap } from "../external/message.ts";
import { ChannelClaim } from "./claim.ts";

const LONGEST_WAIT = 1000;
/** Amazon MQ allows a channel ten, and `awaitAcks` takes one. */
const MAX_CONSUMERS = 8;

interface Consumer {
  readonly tag: string;
  readonly prefetch: number;
}

/**
 * This instance's share of a queue that instances compete for. A consumer's prefetch is fixed, so it asks for more by
 * adding a consumer, and for less by starting over.
 */
export class SharedClaim extends ChannelClaim {
  /** Oldest first. */
  readonly #consumers: Consumer[] = [];
  #subscriptions = 0;
  #credit = 0;
  /** Deliveries up to this tag came from consumers that are gone, and use none of the credit. */
  #lastTagOfOld = 0;
  #readSinceUpkeep = false;
  #startingOver = false;

  async start(): Promise<void> {
    await this.setup.channel.check(this.setup.source.queue);
  }

  protected override request(limit: FetchLimit): void {
    const inHand = this.acks.held - this.unread.length;
    const granted = this.#credit + this.acks.heldUpTo(this.#lastTagOfOld);
    const lacking = limit.events + inHand - granted;
    this.#readSinceUpkeep = true;
    if (lacking <= 0 || this.unread.length > 0 || this.#startingOver) return;
    // With no credit at all, no delivery would ever prompt another request.
    const room = Math.max((this.setup.source.maxCredit ?? Infinity) - granted, this.#credit === 0 ? 1 : 0);
    // Growing by half keeps the consumers few.
    if (room > 0) this.#addCredit(Math.min(Math.max(lacking, Math.floor(this.#credit / 2)), room));
  }

  /** The channel makes its requests in order. A refusal ends it, and so the claim. */
  #addCredit(more: number): void {
    const { channel, source } = this.setup;
    const replaced = this.#consumers.length < MAX_CONSUMERS ? undefined : this.#consumers.shift();
    const inherited = replaced?.prefetch ?? 0;
    const consumer = { tag: `shared-${this.#subscriptions++}`, prefetch: Math.min(inherited + more, MAX_PREFETCH) };
    if (replaced) channel.amqp.cancel(replaced.tag).catch(ignore);
    channel.subscribe(source.queue, consumer.prefetch, consumer.tag).catch(ignore);
    this.#consumers.push(consumer);
    this.#credit += consumer.prefetch - inherited;
  }

  protected receive(message: Message): void {
    if (!this.rescue) this.offer(unwrap(message));
    else if (!this.rescue.take(message)) this.offer(message);
  }

  protected override upkeep(): void {
    super.upkeep();
    const inHand = this.acks.held - this.unread.length;
    const hoarding = this.unread.length > inHand * (this.#readSinceUpkeep ? 4 : 0) && this.#waitedLong();
    this.#readSinceUpkeep = false;
    if (hoarding && !this.#startingOver && !this.draining.aborted) this.#startOver().catch(ignore);
  }

  #waitedLong(): boolean {
    const head = this.unread.first;
    return head !== undefined && this.acks.ageOf(head) > LONGEST_WAIT;
  }

  /** Handlers have slowed since the credit was asked for, so what waits here goes back for other instances. */
  async #startOver(): Promise<void> {
    const { amqp } = this.setup.channel;
    this.#startingOver = true;
    for (const { tag } of this.#consumers.splice(0)) await amqp.cancel(tag);
    for (const message of this.unread.discard()) this.acks.giveBack(message);
    this.#credit = 0;
    this.#startingOver = false;
    this.#lastTagOfOld = this.acks.lastTag;
    this.arrived.notify();
  }
}
