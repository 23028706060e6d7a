import type { Message } from "amqplib";
import { type LanebusError, unknownGroup } from "../../../errors.ts";
import { pagesOf, sizeOf } from "../../../kit/dead-letters.ts";
import type { Body, DeadLetterStore, LetterQuery, Snapshot, StoredLetter } from "../../../port/transport.ts";
import type { Clock } from "../client/clock.ts";
import { hasReply, Reply, resourceLost } from "../client/errors.ts";
import { awaitLock, unlock, withLock } from "../client/lock.ts";
import { digestOf, OwnDelivery, pack } from "../consume/message.ts";
import { answer } from "../state/control.ts";
import type { Access } from "../state/record-queue.ts";
import type { Registry } from "../state/registry.ts";
import { groupKey } from "../storage/names.ts";
import { Browser, type Handle } from "./browser.ts";
import { newId, stampOf, Watermark } from "./letter-ids.ts";

/** The most letters that one reading of the queue puts in order. Each costs about 150 bytes meanwhile. */
const ROUND_SIZE = 200_000;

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
  browser: Browser,
  limit: number,
  pick: (letter: StoredLetter, handle: Handle) => Item | false,
): Promise<Item[]> {
  const oldest: Item[] = [];
  /** The oldest that was left out. */
  let cut: string | undefined;
  await browser.visitAll((message, handle) => {
    const item = pick(letterOf(message), handle);
    if (!item || (cut !== undefined && item.id >= cut)) return;
    if (oldest.push(item) > 1.25 * limit) cut = oldest.sort(byAge).splice(limit)[0]?.id;
  });
  return oldest.sort(byAge).slice(0, limit);
}

/** A group's dead letters, in a queue of their own. */
export class RabbitDeadLetters implements DeadLetterStore {
  readonly #access: Access;
  readonly #registry: Registry;
  readonly #clock: Clock;
  readonly #group: string;
  readonly #queue: string;
  readonly #holdTime: number;

  constructor(access: Access, registry: Registry, clock: Clock, group: string, holdTime: number) {
    this.#access = access;
    this.#registry = registry;
    this.#clock = clock;
    this.#group = group;
    this.#queue = access.names.ofGroup(group, "dead");
    this.#holdTime = holdTime;
  }

  async add(body: Body, note: string): Promise<void> {
    const { names, outlet } = this.#access;
    const token = newId(this.#clock);
    const packed = pack(body, undefined, this.#clock.now(), note);
    const options = { ...packed.options, mandatory: true, messageId: token };
    const key = groupKey(this.#group, "dead");
    const [receipt] = await outlet.send([{ exchange: names.events, key, content: packed.content, options, token }]);
    if (receipt === "returned" || hasReply(receipt, Reply.notFound)) {
      throw (await this.#registry.repair(this.#group)) ? this.#lost() : unknownGroup(this.#group);
    }
    if (receipt) throw receipt;
  }

  list(query: LetterQuery, limit: number): Promise<StoredLetter[]> {
    const isChosen = testOf(query);
    // A small body is a view of a whole chunk that was read from the socket.
    return this.#alone((browser) =>
      oldestOf(browser, limit, (letter) => isChosen(letter) && { ...letter, body: Buffer.from(letter.body) }),
    );
  }

  snapshot(query: LetterQuery): Promise<Snapshot> {
    const isChosen = testOf(query);
    return this.#alone(async (browser) => {
      const mark = new Watermark();
      let count = 0;
      await browser.visitAll((message) => {
        const letter = letterOf(message);
        mark.add(letter.id);
        if (isChosen(letter)) count++;
      });
      return { count, asOf: query.asOf ?? String(mark) };
    });
  }

  async take(query: LetterQuery, use: (page: StoredLetter[]) => Promise<void>, stop?: AbortSignal): Promise<number> {
    const calledAt = this.#clock.now();
    const matches = testOf(query);
    const name = `${this.#queue}/taker`;
    const turn = await awaitLock(this.#access.line, name, Infinity, stop);
    if (!turn) return 0;
    // Another call held the queue, so only the clock tells which letters came since, such as its replays that failed.
    const last = turn.waited && !query.ids && query.asOf === undefined ? (calledAt + 1) * 1000 : Infinity;
    /** What the first reading saw. */
    let first: Watermark | undefined;
    let count = 0;
    const isChosen = (letter: StoredLetter): boolean =>
      stampOf(letter.id) < last && first?.covers(letter.id) !== false && matches(letter);
    /** False if more may be left. It stops before the broker's time limit on what it holds. */
    const round = async (browser: Browser): Promise<boolean> => {
      const deadline = performance.now() + this.#holdTime;
      const seen = new Watermark();
      const chosen = await oldestOf(browser, ROUND_SIZE, (letter, handle) => {
        seen.add(letter.id);
        return isChosen(letter) && { id: letter.id, size: sizeOf(letter), handle };
      });
      first ??= seen;
      for await (const held of pagesOf(chosen, ({ size }) => size)) {
        if (stop?.aborted) return true;
        const page = new Map<StoredLetter, Handle>();
        const handles = held.map(({ handle }) => handle);
        await browser.fetch(handles, (message, handle) => {
          const letter = letterOf(message);
          return isChosen(letter) && Boolean(page.set(letter, handle));
        });
        await use([...page.keys()].sort(byAge));
        for (const handle of page.values()) browser.remove(handle);
        count += page.size;
        if (performance.now() > deadline) return false;
      }
      return chosen.length < ROUND_SIZE;
    };
    try {
      while (!(await this.#alone(round)));
      return count;
    } finally {
      await unlock(turn.lock, name);
    }
  }

  #lost(): LanebusError {
    return resourceLost(`The queue "${this.#queue}" was gone`);
  }

  /** What one reading holds is hidden from another, so they take turns. It is hidden from `stats` too, which asks. */
  async #alone<T>(work: (browser: Browser) => Promise<T>): Promise<T> {
    const { line, report } = this.#access;
    const name = `${this.#queue}/reader`;
    const read = (): Promise<T> =>
      withLock(line, name, (lock) =>
        Browser.use(line, this.#queue, async (browser) => {
          await answer(this.#access, lock, name, this.#queue, () => browser.count());
          return work(browser);
        }),
      );
    const { unfinished } = await this.#registry.get(this.#group);
    try {
      return await read();
    } catch (error) {
      if (!hasReply(error, Reply.notFound)) throw error;
      if (!(await this.#registry.repair(this.#group))) throw unknownGroup(this.#group);
      if (!unfinished) report(this.#lost());
      return read();
    }
  }
}
