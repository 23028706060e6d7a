import type { Message } from "amqplib";
import { Condition, ignore, onAbort } from "../../../support/async.ts";
import { afterUnref } from "../../../support/time.ts";
import { tagged } from "../client/internals.ts";
import type { ManagedChannel } from "../client/managed-channel.ts";
import type { Services } from "../services.ts";

const FIRST_CREDIT = 64;
/** To settle one delivery, the broker walks through all that its channel holds. So they are spread over several. */
const MOST_CREDIT = 16_384;
const TAGS = 2 ** 32;
const SILENCE = 1000;

/**
 * Finds pages by name in a queue. It takes delivery of as much of the queue as that needs, and keeps only where each page
 * is held. The broker sends one again when it is given back. After a fault, or its time, it is ended and another begins.
 */
export class PageReader {
  readonly #ended = new AbortController();
  readonly ended: AbortSignal = this.#ended.signal;
  readonly #services: Services;
  readonly #queue: string;
  readonly #channels: ManagedChannel[] = [];
  /** By name: the index of a channel, and a tag. */
  readonly #held = new Map<string, number>();
  /** The pages that a caller waits for, each with its text once that has come. */
  readonly #awaited = new Map<string, { text?: string }[]>();
  readonly #arrived = new Condition();
  #credit = 0;
  #arrivals = 0;
  #widening: Promise<void> | undefined;

  constructor(services: Services, queue: string) {
    this.#services = services;
    this.#queue = queue;
    // The broker ends a channel that holds a delivery for too long.
    onAbort(
      this.ended,
      afterUnref(services.options.holdTime, () => void this.close()),
    );
  }

  async get(name: string): Promise<string | undefined> {
    const page: { text?: string } = {};
    this.#awaited.set(name, [...(this.#awaited.get(name) ?? []), page]);
    this.#settle(name, "nack");
    await this.#seek(() => page.text !== undefined);
    this.#awaited.delete(name);
    return page.text;
  }

  async remove(name: string): Promise<void> {
    await this.#seek(() => this.#held.has(name));
    this.#settle(name, "ack");
  }

  /** Acks that a close drops leave pages behind, until the queue is deleted. */
  async close(reason?: unknown): Promise<void> {
    if (this.ended.aborted) return;
    this.#ended.abort(reason ?? new ReaderEnded());
    this.#arrived.notify();
    await Promise.all(this.#channels.map((channel) => channel.close()));
  }

  #settle(name: string, how: "ack" | "nack"): void {
    this.ended.throwIfAborted();
    const handle = this.#held.get(name);
    if (handle === undefined) return;
    this.#held.delete(name);
    this.#channels[Math.floor(handle / TAGS)]?.amqp[how](tagged(handle % TAGS));
  }

  /** Returns when `isFound`, or when the whole queue is in hand. */
  async #seek(isFound: () => boolean): Promise<void> {
    for (let emptyLooks = 0; !isFound() && emptyLooks < 2; ) {
      this.ended.throwIfAborted();
      if (this.#held.size >= this.#credit) await this.#widen();
      if (isFound()) return;
      const [before, since] = [this.#arrivals, performance.now()];
      await this.#arrived.waitAtMost(SILENCE);
      if (this.#arrivals !== before) emptyLooks = 0;
      else if (performance.now() - since >= SILENCE / 2) emptyLooks = (await this.#holdsAll()) ? emptyLooks + 1 : 0;
    }
  }

  /** A queue that is slow to answer is counted as empty, but then as having no consumers either. */
  async #holdsAll(): Promise<boolean> {
    const before = this.#arrivals;
    const { messageCount, consumerCount } = await this.#services.connection.use(({ amqp }) =>
      amqp.checkQueue(this.#queue),
    );
    return messageCount === 0 && consumerCount === this.#channels.length && before === this.#arrivals;
  }

  #widen(): Promise<void> {
    this.#widening ??= this.#addChannel().finally(() => {
      this.#widening = undefined;
    });
    return this.#widening;
  }

  async #addChannel(): Promise<void> {
    try {
      const channel = await this.#services.connection.open();
      const base = (this.#channels.push(channel) - 1) * TAGS;
      const credit = Math.min(Math.max(this.#credit, FIRST_CREDIT), MOST_CREDIT);
      if (this.ended.aborted) await channel.close();
      onAbort(channel.ended, () => void this.close(channel.ended.reason));
      channel.onDelivery = (message): void => this.#receive(channel, message, base);
      await channel.subscribe(this.#queue, credit);
      this.#credit += credit;
    } catch (error) {
      await this.close(error).catch(ignore);
      throw error;
    }
  }

  #receive(channel: ManagedChannel, message: Message, base: number): void {
    if (this.ended.aborted) return;
    const name = String(message.properties.correlationId);
    // A publish that was sent again.
    if (this.#held.has(name)) channel.amqp.ack(message);
    else this.#held.set(name, base + message.fields.deliveryTag);
    const callers = this.#awaited.get(name);
    for (const page of callers ?? []) page.text = message.content.toString();
    this.#arrivals++;
    this.#arrived.notify();
  }
}

/** The reader was closed in good order, so the call is to be made of the next. */
export class ReaderEnded extends Error {}
