import type { Message } from "amqplib";
import type { FetchLimit } from "../../../port/transport.ts";
import { ignore } from "../../../support/async.ts";
import { MAX_PREFETCH } from "../client/managed-channel.ts";
import { unwrap } from "../external/message.ts";
import { ChannelClaim } from "./claim.ts";

const LONGEST_WAIT = 1000;

/**
 * This instance's share of a queue that instances compete for. A consumer's prefetch is fixed, so it asks for more by
 * adding a consumer, and for less by starting over.
 */
export class SharedClaim extends ChannelClaim {
  readonly #consumers: Promise<string>[] = [];
  #credit = 0;
  /** Deliveries up to this tag came from consumers that are gone, and use none of the credit. */
  #lastTagOfOld = 0;
  #readSinceUpkeep = false;
  #startingOver = false;

  async start(): Promise<void> {
    await this.setup.channel.amqp.checkQueue(this.setup.source.queue);
  }

  protected override request(limit: FetchLimit): void {
    const { channel, source } = this.setup;
    const inHand = this.acks.held - this.unread.length;
    const lacking = limit.events + inHand - this.#credit - this.acks.heldUpTo(this.#lastTagOfOld);
    this.#readSinceUpkeep = true;
    if (lacking <= 0 || this.unread.length > 0 || this.#startingOver) return;
    // Growing by half keeps the consumers few.
    const prefetch = Math.min(Math.max(lacking, Math.floor(this.#credit / 2)), MAX_PREFETCH);
    const consumer = channel.subscribe(source.queue, prefetch);
    // A refusal ends the channel, and so the claim.
    consumer.catch(ignore);
    this.#consumers.push(consumer);
    this.#credit += prefetch;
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
    for (const consumer of this.#consumers.splice(0)) await amqp.cancel(await consumer);
    for (const message of this.unread.discard()) this.acks.giveBack(message);
    this.#credit = 0;
    this.#startingOver = false;
    this.#lastTagOfOld = this.acks.lastTag;
    this.arrived.notify();
  }
}
