import type { Message, Replies } from "amqplib";
import { Condition, ignore, onAbort } from "../../../support/async.ts";
import { afterUnref } from "../../../support/time.ts";
import { newToken } from "../../../support/token.ts";
import { tagged } from "../client/internals.ts";
import type { ManagedChannel } from "../client/managed-channel.ts";
import type { Services } from "../services.ts";

const FIRST_CREDIT = 64;
/** To settle one delivery, the broker walks through all that its channel holds. So they are spread over several. */
const MOST_CREDIT = 16_384;
/** Under `maxUnacked`, a reader may hold this part of what a group does. */
const READERS_PER_GROUP = 25;
const TAGS = 2 ** 32;
const SILENCE = 1000;

/**
 * Finds pages by name in a queue. It takes delivery of as much of the queue as that needs, and keeps only where each page
 * is held. The broker sends one again when it is given back. After a fault, or its time, it is ended and another begins.
 * Under `maxUnacked` it holds only a few pages, and gets past those by sending them to the end of the queue.
 */
export class PageReader {
  readonly #ended = new AbortController();
  readonly ended: AbortSignal = this.#ended.signal;
  readonly #services: Services;
  readonly #queue: string;
  readonly #channels: ManagedChannel[] = [];
  /** By name: the index of a channel, and a tag. */
  readonly #held = new Map<string, number>();
  /** Under `maxUnacked`, the contents of what is held. */
  readonly #contents = new Map<string, Buffer>();
  /** The pages that a caller waits for, each with its text once that has come. */
  readonly #awaited = new Map<string, { text?: string }[]>();
  readonly #arrived = new Condition();
  #credit = 0;
  #arrivals = 0;
  #widening: Promise<string[]> | undefined;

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
    this.#contents.delete(name);
    this.#channels[Math.floor(handle / TAGS)]?.amqp[how](tagged(handle % TAGS));
  }

  /** Returns when `isFound`, or when the whole queue is in hand or has gone by again and again. */
  async #seek(isFound: () => boolean): Promise<void> {
    const passes = new Map<string, number>();
    for (let emptyLooks = 0, fullRounds = 0; !isFound() && emptyLooks < 2 && fullRounds < 2; ) {
      this.ended.throwIfAborted();
      const passed = this.#held.size >= this.#credit ? await this.#widen() : [];
      for (const name of passed) passes.set(name, (passes.get(name) ?? 0) + 1);
      if (passed.some((name) => (passes.get(name) as number) > 2)) {
        passes.clear();
        // An earlier owner's consumer may be holding the page.
        fullRounds = (await this.#check()).consumerCount === 1 ? fullRounds + 1 : 0;
      }
      if (isFound()) return;
      if (this.#credit > 0 && this.#held.size >= this.#credit) continue;
      const [before, since] = [this.#arrivals, performance.now()];
      await this.#arrived.waitAtMost(SILENCE);
      if (this.#arrivals !== before) emptyLooks = 0;
      else if (performance.now() - since >= SILENCE / 2) emptyLooks = (await this.#holdsAll()) ? emptyLooks + 1 : 0;
    }
  }

  /** A queue that is slow to answer is counted as empty, but then as having no consumers either. */
  async #holdsAll(): Promise<boolean> {
    if (this.#widening) return false;
    const before = this.#arrivals;
    const { messageCount, consumerCount } = await this.#check();
    return (
      messageCount === 0 && consumerCount === this.#channels.length && before === this.#arrivals && !this.#widening
    );
  }

  #check(): Promise<Replies.AssertQueue> {
    return this.#services.connection.use((channel) => channel.check(this.#queue));
  }

  /** Makes room for more deliveries. Gives the pages that it sent to the end. */
  #widen(): Promise<string[]> {
    const isAtLimit = this.#services.unacked.isLimited && this.#credit > 0;
    this.#widening ??= (isAtLimit ? this.#sendToEnd() : this.#addChannel().then(() => [])).finally(() => {
      this.#widening = undefined;
    });
    return this.#widening;
  }

  async #sendToEnd(): Promise<string[]> {
    const pages = [...this.#contents].map(([name, content]) => ({
      name,
      content,
      handle: this.#held.get(name) as number,
    }));
    const copies = pages.map(({ name, content }) => {
      const token = newToken();
      const options = { correlationId: name, persistent: true, mandatory: true, messageId: token };
      return { exchange: "", key: this.#queue, content, options, token };
    });
    // So that a copy which comes at once is not taken for a repeat.
    this.#held.clear();
    this.#contents.clear();
    const failure = (await this.#services.publisher.send(copies).catch((error: unknown) => [error])).find(Boolean);
    if (failure) await this.close(failure === "returned" ? undefined : failure);
    this.ended.throwIfAborted();
    for (const { handle } of pages) this.#channels[0]?.amqp.ack(tagged(handle));
    return pages.map(({ name }) => name);
  }

  async #addChannel(): Promise<void> {
    try {
      const { connection, unacked } = this.#services;
      const credit = unacked.isLimited
        ? Math.max(2, unacked.prefetchFor(READERS_PER_GROUP))
        : Math.min(Math.max(this.#credit, FIRST_CREDIT), MOST_CREDIT);
      const remedy = "Run fewer groups on this bus.";
      onAbort(this.ended, unacked.reserve(`Reading "${this.#queue}"`, credit, remedy));
      const channel = await connection.open();
      const base = (this.#channels.push(channel) - 1) * TAGS;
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
    if (this.#services.unacked.isLimited) this.#contents.set(name, message.content);
    const callers = this.#awaited.get(name);
    for (const page of callers ?? []) page.text = message.content.toString();
    this.#arrivals++;
    this.#arrived.notify();
  }
}

/** The reader was closed in good order, so the call is to be made of the next. */
export class ReaderEnded extends Error {}
