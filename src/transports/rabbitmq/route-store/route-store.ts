import type { Options } from "amqplib";
import { ownershipLost } from "../../../kit/assignment.ts";
import { pagesOf } from "../../../kit/dead-letters.ts";
import { NOTHING_STORED, type Page, type RouteStore, type StoreCounts } from "../../../port/route-store.ts";
import { ignore, onAbort } from "../../../support/async.ts";
import { piecesOf } from "../../../support/text.ts";
import { afterUnref, type Cancel, sleep } from "../../../support/time.ts";
import { newToken } from "../../../support/token.ts";
import { hasReply, Reply, resourceLost, translate } from "../client/errors.ts";
import type { ManagedChannel } from "../client/managed-channel.ts";
import { InstanceCounter } from "../membership/instance-counter.ts";
import type { Services } from "../services.ts";
import { quorum, storeNames } from "../storage/topology.ts";
import { ENTRY, type EntryHeader, type GroupJournal } from "./journal.ts";
import { PageReader, ReaderEnded } from "./page-reader.ts";

/** A cluster can leave a queue without a leader if it is declared just after a deletion, so an empty one is kept a while. */
const IDLE_TIME = 60_000;
/** A node saves its list of quorum queues after a second. If it is killed first, a new queue loses what it has confirmed. */
const SAVING_TIME = 1100;
/** A handover that has taken this long will probably store pages, and cannot spare all of `SAVING_TIME` then. */
const SLOW_HANDOVER = 350;
const ANSWER_TIME = 3000;

export interface StoreSetup {
  readonly services: Services;
  readonly group: string;
  /** A partition's number, or "source". */
  readonly route: string;
  readonly journal: GroupJournal;
  /** The claim's. Once it has ended, this owner can declare and delete nothing. */
  readonly channel: ManagedChannel;
  readonly draining: AbortSignal;
  /** Resolves once the route is the claim's. False if it is draining instead. */
  awaitTurn(): Promise<boolean>;
  /** Waits until the last owner has stopped its handlers. */
  awaitLastOwner(): Promise<void>;
  storeAcks(): Promise<void>;
  repair(queue: string): Promise<void>;
}

/**
 * A route's journal is in its group's journal queue, and its pages are in a queue that goes once it has long had none.
 * Both are reached through an exchange that is bound with the owner's own keys. The next owner deletes it, which keeps out
 * whatever the last one still has on its way.
 */
export class RabbitRouteStore implements RouteStore {
  readonly pageSize: number = 128 * 1024;
  readonly appendInterval = 20;
  readonly #setup: StoreSetup;
  readonly #names: { gate: string; pages: string };
  readonly #token = newToken();
  /** The queues that the exchange is bound to. */
  readonly #bound = new Set<string>();
  #reader: PageReader | undefined;
  #number = 0;
  #from = 0;
  #mayHavePages = false;
  /** Resolves once the queue of pages is known to keep them. */
  #safeQueue: Promise<void> | undefined;
  #cancelDeletion: Cancel | undefined;
  #deletion: Promise<unknown> | undefined;

  constructor(setup: StoreSetup) {
    this.#setup = setup;
    this.#names = storeNames(setup.services.names, setup.group, setup.route);
    onAbort(setup.channel.ended, () => {
      this.#cancelDeletion?.();
      void this.#reader?.close();
    });
  }

  async open(): Promise<string> {
    const { channel, journal, route, awaitTurn, awaitLastOwner, repair } = this.#setup;
    if (!(await awaitTurn())) return "";
    await channel.race(channel.amqp.deleteExchange(this.#names.gate));
    const reading = journal.read().catch(async (error: unknown) => {
      if (!hasReply(error, Reply.notFound)) throw error;
      await repair(journal.queue);
      return journal.read();
    });
    const stored = (await channel.race(reading)).get(route);
    if (stored?.counts.backlog) await awaitLastOwner();
    // The last entry of an empty journal is removed, so the clock keeps the numbers rising.
    this.#number = Math.max(stored?.number ?? 0, Math.floor(this.#setup.services.clock.now()));
    this.#from = stored?.from ?? this.#number;
    this.#mayHavePages = Boolean(stored?.text);
    if (stored?.counts.backlog || stored?.counts.parkedEvents) this.#safeQueue = Promise.resolve();
    onAbort(this.#setup.draining, () => void this.#prepareHandover().catch(ignore));
    if (!this.#mayHavePages) this.#deleteWhenIdle();
    return stored?.text ?? "";
  }

  async append(text: string, counts: StoreCounts, replace: boolean): Promise<void> {
    const { journal, route, storeAcks } = this.#setup;
    // A failed append may have been stored all the same, so the next try takes its number.
    const number = this.#number + 1;
    const from = replace ? number : this.#from;
    const pieces = piecesOf(text, this.pageSize);
    const common = { incarnation: journal.incarnation, route, number, from, counts, attempt: newToken() };
    const headerOf = (part: number): EntryHeader => ({ ...common, part, parts: pieces.length });
    await storeAcks();
    await this.#send(
      journal.queue,
      pieces.map((piece, part) => [piece, { headers: { [ENTRY]: JSON.stringify(headerOf(part)) } }]),
    );
    [this.#number, this.#from] = [number, from];
    // A reading removes what was replaced.
    if (replace) journal.read().catch(ignore);
  }

  async clear(): Promise<void> {
    const { channel } = this.#setup;
    await this.append("", NOTHING_STORED, true);
    if (!this.#mayHavePages) return;
    await this.#reader?.close();
    if (this.#bound.has(this.#names.pages)) await channel.race(channel.amqp.purgeQueue(this.#names.pages));
    this.#mayHavePages = false;
    this.#deleteWhenIdle();
  }

  #deleteWhenIdle(): void {
    const { channel } = this.#setup;
    const { pages } = this.#names;
    this.#cancelDeletion?.();
    this.#cancelDeletion = afterUnref(IDLE_TIME, () => {
      this.#bound.delete(pages);
      this.#safeQueue = undefined;
      this.#deletion = Promise.resolve()
        .then(() => channel.race(channel.amqp.deleteQueue(pages)))
        .catch(ignore);
    });
  }

  async putPages(pages: readonly Page[]): Promise<void> {
    this.#mayHavePages = true;
    this.#cancelDeletion?.();
    await this.#deletion;
    for await (const some of pagesOf(pages, ({ text }) => text.length))
      await this.#send(
        this.#names.pages,
        some.map(({ name, text }) => [text, { correlationId: name }]),
      );
  }

  getPage(name: string): Promise<string | undefined> {
    return this.#withReader((reader) => reader.get(name));
  }

  async removePages(names: readonly string[]): Promise<void> {
    for (const name of names) await this.#withReader((reader) => reader.remove(name));
  }

  async hasSuccessor(): Promise<boolean> {
    return (await new InstanceCounter(this.#setup.services, this.#setup.group).total()) > 0;
  }

  /** Before the claim's channel is closed. */
  async close(): Promise<void> {
    const { channel } = this.#setup;
    this.#cancelDeletion?.();
    await this.#reader?.close();
    if (this.#bound.size > 0) await channel.race(channel.amqp.deleteExchange(this.#names.gate));
  }

  /** Undefined if the queue is gone. */
  async #withReader<T>(work: (reader: PageReader) => Promise<T>): Promise<T | undefined> {
    for (const { services, channel } = this.#setup; this.#mayHavePages; ) {
      channel.ended.throwIfAborted();
      if (!this.#reader || this.#reader.ended.aborted) this.#reader = new PageReader(services, this.#names.pages);
      try {
        return await work(this.#reader);
      } catch (error) {
        if (hasReply(error, Reply.notFound)) return undefined;
        if (!(error instanceof ReaderEnded)) throw translate(error);
      }
    }
    return undefined;
  }

  async #send(queue: string, contents: readonly [text: string, options: Options.Publish][]): Promise<void> {
    const { services, channel, repair } = this.#setup;
    if (!this.#bound.has(queue)) await channel.race(this.#bind(queue));
    channel.ended.throwIfAborted();
    const messages = contents.map(([text, more]) => {
      const token = newToken();
      const options = { ...more, persistent: true, mandatory: true, messageId: token };
      return { exchange: this.#names.gate, key: this.#keyOf(queue), content: Buffer.from(text), options, token };
    });
    const failure = (await services.publisher.send(messages)).find(Boolean);
    if (failure === "returned" || hasReply(failure, Reply.notFound)) {
      this.#bound.clear();
      if (queue !== this.#names.pages && !channel.ended.aborted) await repair(queue);
      throw channel.ended.aborted ? ownershipLost() : resourceLost(`The queue "${queue}", or its exchange, was gone`);
    }
    if (failure) throw failure;
  }

  async #bind(queue: string): Promise<void> {
    const { amqp } = this.#setup.channel;
    if (queue === this.#names.pages) {
      await this.#awaitSafeQueue();
      await amqp.assertQueue(queue, quorum());
    }
    await amqp.assertExchange(this.#names.gate, "direct");
    await amqp.bindQueue(queue, this.#names.gate, this.#keyOf(queue));
    this.#bound.add(queue);
  }

  async #prepareHandover(): Promise<void> {
    const { ended } = this.#setup.channel;
    await sleep(SLOW_HANDOVER, ended, afterUnref);
    if (!ended.aborted && !this.#safeQueue && (await this.hasSuccessor())) await this.#awaitSafeQueue();
  }

  #awaitSafeQueue(): Promise<void> {
    this.#safeQueue ??= this.#declareSafely().catch((error: unknown) => {
      this.#safeQueue = undefined;
      throw error;
    });
    return this.#safeQueue;
  }

  /** For a queue that holds no page that the journal names. */
  async #declareSafely(): Promise<void> {
    const { services, channel } = this.#setup;
    const { pages } = this.#names;
    await channel.amqp.assertQueue(pages, quorum());
    const answer = services.connection.useInTurn((probe) => probe.get(pages, ANSWER_TIME));
    await Promise.all([answer, sleep(SAVING_TIME, channel.ended)]).catch(async (error: unknown) => {
      // An early kill can also leave it with no leader for good, so the next try makes a new one.
      await channel.amqp.deleteQueue(pages);
      throw error;
    });
  }

  #keyOf(queue: string): string {
    return `${queue === this.#names.pages ? "pages" : "journal"}/${this.#token}`;
  }
}
