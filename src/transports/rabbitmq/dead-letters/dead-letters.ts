import type { Message } from "amqplib";
import { type LanebusError, unknownGroup } from "../../../errors.ts";
import { pagesOf, sizeOf } from "../../../kit/dead-letters.ts";
import type { Body, DeadLetterStore, LetterQuery, Snapshot, StoredLetter } from "../../../port/transport.ts";
import { hasReply, Reply, resourceLost } from "../client/errors.ts";
import { awaitLock, unlock, withLock } from "../client/lock.ts";
import type { Services } from "../services.ts";
import { answer } from "../state/control.ts";
import { digestOf, OwnDelivery, pack } from "../storage/message.ts";
import { groupKey, readerLock } from "../storage/names.ts";
import { newId, stampOf, Watermark } from "./letter-ids.ts";
import { type Handle, QueueScanner } from "./queue-scanner.ts";

/** The most letters that one reading of the queue puts in order. Each costs about 150 bytes meanwhile. */
const ROUND_SIZE = 200_000;
const TOO_MANY_LETTERS =
  "A bus that runs no group has the most room. If that is not enough, move or purge the letters on the broker.";

function byAge(a: { id: string }, b: { id: string }): number {
  return a.id < b.id ? -1 : a.id > b.id ? 1 : 0;
}

function letterOf(message: Message): StoredLetter {
  const { body, note = "" } = new OwnDelivery(message);
  return { id: (note && message.properties.messageId) || `00-${digestOf(body)}`, body, note };
}

function testOf({ ids, after = "", asOf, only }: LetterQuery): (letter: StoredLetter) => boolean {
  const named = ids && new Set(ids);
  const mark = asOf === undefined ? undefined : Watermark.parse(asOf);
  return (letter) =>
    letter.id > after &&
    named?.has(letter.id) !== false &&
    mark?.covers(letter.id) !== false &&
    only?.(letter) !== false;
}

/** Reads the whole queue, and keeps the oldest of what `pick` gives. */
async function oldestOf<Item extends { id: string }>(
  scanner: QueueScanner,
  limit: number,
  pick: (letter: StoredLetter, handle: Handle) => Item | false,
): Promise<Item[]> {
  const oldest: Item[] = [];
  /** The oldest that was left out. */
  let cut: string | undefined;
  await scanner.visitAll((message, handle) => {
    const item = pick(letterOf(message), handle);
    if (!item || (cut !== undefined && item.id >= cut)) return;
    if (oldest.push(item) > 1.25 * limit) cut = oldest.sort(byAge).splice(limit)[0]?.id;
  });
  return oldest.sort(byAge).slice(0, limit);
}

/** A group's dead letters, in a queue of their own. */
export class RabbitDeadLetters implements DeadLetterStore {
  readonly #services: Services;
  readonly #group: string;
  readonly #queue: string;

  constructor(services: Services, group: string) {
    this.#services = services;
    this.#group = group;
    this.#queue = services.names.ofGroup(group, "dead");
  }

  async add(body: Body, note: string): Promise<void> {
    const { names, publisher, registry, clock } = this.#services;
    const token = newId(clock);
    const packed = pack(body, undefined, clock.now(), note);
    const options = { ...packed.options, mandatory: true, messageId: token };
    const key = groupKey(this.#group, "dead");
    const [confirm] = await publisher.send([{ exchange: names.events, key, content: packed.content, options, token }]);
    if (confirm === "returned" || hasReply(confirm, Reply.notFound)) {
      throw (await registry.repair(this.#group)) ? this.#lost() : unknownGroup(this.#group);
    }
    if (confirm) throw confirm;
  }

  list(query: LetterQuery, limit: number): Promise<StoredLetter[]> {
    const isChosen = testOf(query);
    // A small body is a view of a whole chunk that was read from the socket.
    return this.#alone((scanner) =>
      oldestOf(scanner, limit, (letter) => isChosen(letter) && { ...letter, body: Buffer.from(letter.body) }),
    );
  }

  snapshot(query: LetterQuery): Promise<Snapshot> {
    const isChosen = testOf(query);
    return this.#alone(async (scanner) => {
      const mark = new Watermark();
      let count = 0;
      await scanner.visitAll((message) => {
        const letter = letterOf(message);
        mark.add(letter.id);
        if (isChosen(letter)) count++;
      });
      return { count, asOf: query.asOf ?? String(mark) };
    });
  }

  async take(query: LetterQuery, use: (page: StoredLetter[]) => Promise<void>, stop?: AbortSignal): Promise<number> {
    const calledAt = this.#services.clock.now();
    const matches = testOf(query);
    const name = `${this.#queue}/taker`;
    const turn = await awaitLock(this.#services.connection, name, Infinity, stop);
    if (!turn) return 0;
    // Another call held the queue, so only the clock tells which letters came since, such as its replays that failed.
    const last = turn.waited && !query.ids && query.asOf === undefined ? (calledAt + 1) * 1000 : Infinity;
    /** What the first reading saw. */
    let first: Watermark | undefined;
    let count = 0;
    const isChosen = (letter: StoredLetter): boolean =>
      stampOf(letter.id) < last && first?.covers(letter.id) !== false && matches(letter);
    /** False if more may be left. It stops before the broker's time limit on what it holds. */
    const round = async (scanner: QueueScanner): Promise<boolean> => {
      const deadline = performance.now() + this.#services.options.holdTime;
      const seen = new Watermark();
      const chosen = await oldestOf(scanner, ROUND_SIZE, (letter, handle) => {
        seen.add(letter.id);
        return isChosen(letter) && { id: letter.id, size: sizeOf(letter), handle };
      });
      first ??= seen;
      for await (const held of pagesOf(chosen, ({ size }) => size)) {
        if (stop?.aborted) return true;
        const page = new Map<StoredLetter, Handle>();
        const handles = held.map(({ handle }) => handle);
        await scanner.fetch(handles, (message, handle) => {
          const letter = letterOf(message);
          return isChosen(letter) && Boolean(page.set(letter, handle));
        });
        await use([...page.keys()].sort(byAge));
        for (const handle of page.values()) scanner.remove(handle);
        count += page.size;
        if (performance.now() > deadline) return false;
      }
      return chosen.length < ROUND_SIZE;
    };
    try {
      while (!(await this.#alone(round)));
      return count;
    } finally {
      await unlock(turn.lock);
    }
  }

  #lost(): LanebusError {
    return resourceLost(`The queue "${this.#queue}" was gone`);
  }

  /** What a reading holds is hidden from `stats`, which therefore asks the reader. */
  async #alone<T>(work: (scanner: QueueScanner) => Promise<T>): Promise<T> {
    const { connection, registry, unacked, report } = this.#services;
    const name = readerLock(this.#queue);
    const read = (): Promise<T> =>
      withLock(connection, name, (lock) =>
        QueueScanner.use(connection, this.#queue, async (scanner) => {
          await answer(this.#services, lock, lock.queue, this.#queue, () => scanner.count());
          const letters = unacked.isLimited ? await scanner.count() : 0;
          const free = unacked.reserve(`Reading "${this.#queue}"`, letters, TOO_MANY_LETTERS);
          return work(scanner).finally(free);
        }),
      );
    const { unfinished } = await registry.get(this.#group);
    try {
      return await read();
    } catch (error) {
      if (!hasReply(error, Reply.notFound)) throw error;
      if (!(await registry.repair(this.#group))) throw unknownGroup(this.#group);
      if (!unfinished) report(this.#lost());
      return read();
    }
  }
}
