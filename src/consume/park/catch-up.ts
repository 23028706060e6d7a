import { LanebusError } from "../../errors.ts";
import type { RouteStore } from "../../port/route-store.ts";
import type { Claim, Connection, Delivery, FetchLimit, History } from "../../port/transport.ts";
import { Condition, onAbort } from "../../support/async.ts";
import type { Journal } from "./journal.ts";
import { type KeyQueue, marksOf, pageCount, pageNames, removePage, SETTLED, type Slot } from "./key-queue.ts";
import { partNames, readPage, type StoredEvent } from "./pages.ts";
import type { Persist } from "./persist.ts";

const MOST_OF_A_KEY = 1024;
const KEYS_PER_READ = 32;
const PAGES_PER_READ = 64;

interface CatchUpSetup {
  readonly claim: Claim;
  readonly store: RouteStore;
  readonly journal: Journal;
  readonly persist: Persist;
  readonly window: FetchLimit;
  readonly connection: Connection;
  /** Whether the key's events may run. */
  isOpen(key: string): boolean;
  report(error: LanebusError): void;
}

/** What this instance has of one key's queue. */
interface Hand {
  /** For each page, its events that are in hand. */
  readonly pages: Map<string, Set<number>>;
  /** For each page that has been seen, its length. */
  readonly lengths: Map<string, number>;
  size: number;
  bytes: number;
  /** How many events it has been given. */
  given: number;
  readonly crashes: number;
  /** Events were let go since the last read began, so what that read brings does not come next. */
  isRewound: boolean;
}

interface Taken extends Slot {
  readonly key: string;
  readonly hand: Hand;
}

/** Gives the engine the events in a route's key queues, as if they came from a route of their own. */
export class CatchUpClaim implements Claim {
  readonly exclusive = true;
  readonly partition: number | undefined;
  readonly draining: AbortSignal;
  readonly lost: AbortSignal;
  readonly renewal: Claim["renewal"];
  readonly #setup: CatchUpSetup;
  readonly #hands = new Map<string, Hand>();
  readonly #taken = new WeakMap<Delivery, Taken>();
  /** The keys to read more of, in turn. */
  readonly #wanted = new Set<string>();
  readonly #changed = new Condition();
  /** Each key gives at least one event, whose size is unknown until it is read. So a read goes by the last one's. */
  #largest = Infinity;

  constructor(setup: CatchUpSetup) {
    const { claim } = setup;
    this.partition = claim.partition;
    this.draining = claim.draining;
    this.lost = claim.lost;
    this.renewal = claim.renewal;
    this.#setup = setup;
    onAbort(claim.draining, this.#changed.notify);
  }

  held(): boolean {
    return this.#setup.claim.held();
  }

  mustKeep(): boolean {
    return true;
  }

  /** Whether a key that has nothing in hand waits for a read. */
  get isAwaited(): boolean {
    for (const key of this.#wanted) if (!this.#hands.get(key)?.size && this.#hasUnread(key)) return true;
    return false;
  }

  /** A count that goes up with each event that the key's queue gives. */
  givenOf(key: string): number {
    return this.#hands.get(key)?.given ?? 0;
  }

  #hasUnread(key: string): boolean {
    const { journal, isOpen } = this.#setup;
    return (journal.queues.get(key)?.size ?? 0) > (this.#hands.get(key)?.size ?? 0) && isOpen(key);
  }

  want(key: string): void {
    this.#wanted.add(key);
    this.#changed.notify();
  }

  async read(limit: FetchLimit): Promise<readonly Delivery[]> {
    while (this.#wanted.size === 0 && !this.draining.aborted) await this.#changed.wait();
    const { journal } = this.#setup;
    const most = Math.min(KEYS_PER_READ, limit.bytes / this.#largest);
    const keys: string[] = [];
    for (const key of this.#wanted) {
      this.#wanted.delete(key);
      if (this.#hasUnread(key) && keys.push(key) >= most) break;
    }
    if (keys.length === 0 || this.draining.aborted) return [];
    const queues = keys.map((key) => journal.queues.get(key) as KeyQueue);
    const hands = keys.map((key) => this.#handOf(key));
    for (const hand of hands) hand.isRewound = false;
    const names = queues.map((queue, at) => this.#nextPages(queue, hands[at] as Hand, PAGES_PER_READ / keys.length));
    // Only then are their newest pages there, and is it known that this owner had them in hand.
    await this.#committed();
    const fetched = await Promise.all(names.map((pages) => this.#fetch(pages)));
    if (this.draining.aborted) return [];
    const deliveries = queues.flatMap((queue, at) => this.#deliver(queue, hands[at] as Hand, fetched[at] as Fetched));
    this.#largest = Math.max(1, ...deliveries.map(({ body }) => body.length));
    return deliveries;
  }

  /** For an event that was in hand already when it was put in its key's queue. */
  adopt(key: string, delivery: Delivery, slot: Slot, crashes = 0): void {
    const hand = this.#handOf(key, crashes);
    const { name, length } = slot.page;
    hand.pages.set(name, (hand.pages.get(name) ?? new Set<number>()).add(slot.index));
    hand.lengths.set(name, length);
    hand.size++;
    hand.given++;
    hand.bytes += delivery.body.length;
    this.#taken.set(delivery, { ...slot, key, hand });
  }

  slotOf(delivery: Delivery): Slot | undefined {
    const taken = this.#taken.get(delivery);
    return taken && { page: taken.page, index: taken.index };
  }

  /** The event stays in its queue, and will be read again. False if it is not from a queue. */
  letGo(delivery: Delivery): boolean {
    const taken = this.#drop(delivery);
    if (taken) taken.hand.isRewound = true;
    return taken !== undefined;
  }

  #drop(delivery: Delivery): Taken | undefined {
    const taken = this.#taken.get(delivery);
    if (!taken) return undefined;
    this.#taken.delete(delivery);
    taken.hand.pages.get(taken.page.name)?.delete(taken.index);
    taken.hand.size--;
    taken.hand.bytes -= delivery.body.length;
    return taken;
  }

  ack(delivery: Delivery): void {
    const taken = this.#drop(delivery);
    if (!taken) return;
    const { key, hand, page } = taken;
    if (this.mark(key, taken, SETTLED)) {
      hand.pages.delete(page.name);
      hand.lengths.delete(page.name);
    }
    const share = this.#share();
    if (hand.size <= share.events / 4 && hand.bytes <= share.bytes / 4) this.want(key);
  }

  /** Stores an event's failed attempts, or that it is settled. True if that was the last of its page. */
  mark(key: string, { page, index }: Slot, value: number): boolean {
    const { journal } = this.#setup;
    return journal.edit(key, (queue) => {
      const marks = marksOf(queue, page);
      if (!marks || marks[index] === SETTLED) return false;
      marks[index] = value;
      if (value !== SETTLED) return false;
      queue.size--;
      queue.holders &&= 1;
      if (marks.findLast((mark) => mark !== SETTLED) !== undefined) return false;
      removePage(queue, page.name);
      journal.removePages(partNames(page));
      return true;
    });
  }

  history(delivery: Delivery): History {
    const { key, page, index, hand } = this.#taken.get(delivery) as Taken;
    const attempts = this.#setup.journal.queues.get(key)?.marks?.[page.name]?.[index] ?? 0;
    return { attempts, crashes: hand.crashes };
  }

  recordAttempts(delivery: Delivery, attempts: number): void {
    const taken = this.#taken.get(delivery);
    if (taken) this.mark(taken.key, taken, attempts);
  }

  /** This instance has none of the key's events in hand any more. A read that is under way gives none either. */
  forget(key: string): void {
    const { journal } = this.#setup;
    if (!this.#hands.delete(key) || !journal.queues.has(key)) return;
    journal.edit(key, (queue) => {
      queue.holders = undefined;
    });
  }

  forgetAll(): void {
    for (const key of this.#hands.keys()) this.forget(key);
  }

  #handOf(key: string, leastCrashes = 0): Hand {
    const known = this.#hands.get(key);
    if (known) return known;
    const crashes = this.#setup.journal.edit(key, (queue) => {
      queue.holders = Math.max(queue.holders ?? 0, leastCrashes) + 1;
      return queue.holders - 1;
    });
    const hand = { pages: new Map(), lengths: new Map(), size: 0, bytes: 0, given: 0, crashes, isRewound: false };
    this.#hands.set(key, hand);
    return hand;
  }

  /** The keys share half of the window, so that there is always room for the next event of each. */
  #share(): FetchLimit {
    const { window, journal } = this.#setup;
    const parts = 2 * Math.max(1, journal.open);
    return { events: Math.max(1, Math.min(MOST_OF_A_KEY, window.events / parts)), bytes: window.bytes / parts };
  }

  #committed(): Promise<void> {
    return new Promise((resolve) => {
      const done = (): void => {
        this.draining.removeEventListener("abort", done);
        resolve();
      };
      onAbort(this.draining, done);
      this.#setup.journal.afterCommit(done);
    });
  }

  /** The first pages that have unread events: as many as should make the key's share. */
  #nextPages(queue: KeyQueue, { pages, lengths }: Hand, most: number): string[] {
    const { events, bytes } = this.#share();
    const wanted = Math.min(most, bytes / this.#largest, (events * pageCount(queue)) / queue.size);
    const names: string[] = [];
    for (const name of pageNames(queue)) {
      const settled = queue.marks?.[name]?.filter((mark) => mark === SETTLED).length ?? 0;
      const isRead = settled + (pages.get(name)?.size ?? 0) === lengths.get(name);
      if (!isRead && names.push(name) >= wanted) break;
    }
    return names;
  }

  async #fetch(names: readonly string[]): Promise<Fetched> {
    const { store, persist } = this.#setup;
    const fetch = async (): Promise<Fetched> => {
      const firstParts = await Promise.all(names.map((name) => store.getPage(name)));
      const fetched: Fetched = [];
      for (let { bytes } = this.#share(); fetched.length < names.length && bytes > 0; ) {
        const name = names[fetched.length] as string;
        const content = await readPage(store, name, firstParts[fetched.length]);
        fetched.push({ name, content });
        for (const { body } of content?.events ?? []) bytes -= body.length;
      }
      return fetched;
    };
    return (await persist(fetch, this.draining))?.value ?? [];
  }

  #deliver(queue: KeyQueue, hand: Hand, fetched: Fetched): Delivery[] {
    const { key } = queue;
    const deliveries: Delivery[] = [];
    let { events: room, bytes } = this.#share();
    if (this.#hands.get(key) !== hand || !this.#setup.isOpen(key)) return deliveries;
    if (hand.isRewound) {
      if (hand.size === 0) this.want(key);
      return deliveries;
    }
    for (const { name, content } of fetched) {
      if (!content) this.#lose(key, name);
      else {
        const { page, events } = content;
        for (const [index, event] of events.entries()) {
          if (queue.marks?.[name]?.[index] === SETTLED || hand.pages.get(name)?.has(index)) continue;
          if (room-- <= 0 || bytes <= 0) return deliveries;
          bytes -= event.body.length;
          const delivery = new QueuedDelivery(event, this.#setup.connection);
          this.adopt(key, delivery, { page, index });
          deliveries.push(delivery);
        }
      }
    }
    return deliveries;
  }

  #lose(key: string, name: string): void {
    const message = `A page of the events that waited for key "${key}" is gone from the broker, or damaged. The key goes on without them. Find out what deleted it.`;
    this.#setup.report(new LanebusError("RESOURCE_LOST", message));
    this.#setup.journal.edit(key, (queue) => removePage(queue, name));
    this.want(key);
  }
}

type Fetched = { name: string; content: Awaited<ReturnType<typeof readPage>> }[];

class QueuedDelivery implements Delivery {
  readonly type: string;
  readonly note: string;
  readonly body: Delivery["body"];
  readonly time = undefined;
  readonly #origin: string;
  readonly #connection: Connection;

  constructor({ type, note, body, origin }: StoredEvent, connection: Connection) {
    this.type = type;
    this.note = note;
    this.body = body;
    this.#origin = origin;
    this.#connection = connection;
  }

  get raw(): unknown {
    return this.#origin ? this.#connection.revive?.(this.#origin, this.body) : undefined;
  }
}
