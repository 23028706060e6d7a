import type { Message } from "amqplib";
import { type LanebusError, unknownGroup } from "../../errors.ts";
import type { Body, DeadLetterStore, LetterTest, StoredLetter } from "../../transport/port.ts";
import { newToken } from "../../transport/token.ts";
import { Browser, type Handle } from "./browser.ts";
import type { Clock } from "./clock.ts";
import { hasReply, Reply, resourceLost } from "./errors.ts";
import { withLock } from "./lock.ts";
import { digestOf, OwnDelivery, pack } from "./message.ts";
import { groupKey } from "./names.ts";
import type { Access } from "./record-queue.ts";
import type { Registry } from "./registry.ts";

const PAGE_SIZE = 512;
const PAGE_BYTES = 8 * 1024 * 1024;

let lastStamp = 0;

/** Ids sort by age, since the queue itself does not keep its order. */
function newId(now: number): string {
  lastStamp = Math.max(lastStamp + 1, Math.floor(now) * 1000);
  return `${lastStamp.toString(36).padStart(11, "0")}-${newToken()}`;
}

function stampOf({ id }: StoredLetter): number {
  return Number.parseInt(id, 36) || 0;
}

function byAge(a: StoredLetter, b: StoredLetter): number {
  return a.id < b.id ? -1 : a.id > b.id ? 1 : 0;
}

function letterOf(message: Message): StoredLetter {
  const { body, note = "" } = new OwnDelivery(message);
  return { id: (note && message.properties.messageId) || `00-${digestOf(body)}`, body, note };
}

/** A small body is a view of a whole chunk that was read from the socket. */
function copyOf(letter: StoredLetter): StoredLetter {
  return { ...letter, body: Buffer.from(letter.body) };
}

/** Three numbers for each chosen letter: all that is needed to fetch them in pages, oldest first. */
class Catalogue {
  readonly #stamps: number[] = [];
  readonly #sizes: number[] = [];
  readonly #handles: Handle[] = [];

  add(letter: StoredLetter, handle: Handle): void {
    this.#stamps.push(stampOf(letter));
    this.#sizes.push(letter.body.length + letter.note.length);
    this.#handles.push(handle);
  }

  *pages(): Generator<Handle[]> {
    const stamps = this.#stamps;
    const order = Uint32Array.from(stamps.keys()).sort((a, b) => (stamps[a] as number) - (stamps[b] as number));
    let page: Handle[] = [];
    let bytes = 0;
    for (const index of order) {
      bytes += this.#sizes[index] as number;
      if (page.push(this.#handles[index] as Handle) < PAGE_SIZE && bytes < PAGE_BYTES) continue;
      yield page;
      [page, bytes] = [[], 0];
    }
    if (page.length > 0) yield page;
  }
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
    const token = newId(this.#clock.now());
    const packed = pack(body, undefined, this.#clock.now(), note);
    const options = { ...packed.options, mandatory: true, messageId: token };
    const key = groupKey(this.#group, "dead");
    const [receipt] = await outlet.send([{ exchange: names.events, key, content: packed.content, options, token }]);
    if (receipt === "returned" || hasReply(receipt, Reply.notFound)) {
      throw (await this.#registry.repair(this.#group)) ? this.#lost() : unknownGroup(this.#group);
    }
    if (receipt) throw receipt;
  }

  list(limit: number, after = "", only?: LetterTest): Promise<StoredLetter[]> {
    return this.#alone(async (browser) => {
      const oldest: StoredLetter[] = [];
      /** The oldest that was left out. */
      let cut: string | undefined;
      await browser.visitAll((message) => {
        const letter = letterOf(message);
        if (letter.id <= after || (cut !== undefined && letter.id >= cut) || only?.(letter) === false) return;
        if (oldest.push(copyOf(letter)) > 1.25 * limit) cut = oldest.sort(byAge).splice(limit)[0]?.id;
      });
      return oldest.sort(byAge).slice(0, limit);
    });
  }

  async take(
    ids: readonly string[] | "all",
    use: (page: StoredLetter[]) => Promise<void>,
    only?: LetterTest,
  ): Promise<number> {
    const named = ids === "all" ? undefined : new Set(ids);
    let newest: number | undefined;
    let count = 0;
    const isChosen = (letter: StoredLetter): boolean =>
      (named ? named.has(letter.id) : stampOf(letter) <= (newest ?? Infinity)) && (only?.(letter) ?? true);
    /** False if it had to stop, before the broker's time limit on what it holds. */
    const round = async (browser: Browser): Promise<boolean> => {
      const deadline = performance.now() + this.#holdTime;
      const catalogue = new Catalogue();
      let top = 0;
      await browser.visitAll((message, handle) => {
        const letter = letterOf(message);
        top = Math.max(top, stampOf(letter));
        if (isChosen(letter)) catalogue.add(letter, handle);
      });
      newest ??= top;
      for (const handles of catalogue.pages()) {
        const page = new Map<StoredLetter, Handle>();
        await browser.fetch(handles, (message, handle) => {
          const letter = letterOf(message);
          return isChosen(letter) && Boolean(page.set(letter, handle));
        });
        await use([...page.keys()].sort(byAge));
        for (const handle of page.values()) browser.remove(handle);
        count += page.size;
        if (performance.now() > deadline) return false;
      }
      return true;
    };
    while (!(await this.#alone(round)));
    return count;
  }

  #lost(): LanebusError {
    return resourceLost(`The queue "${this.#queue}" was gone`);
  }

  /** What one reading holds is hidden from another, so they take turns. */
  async #alone<T>(work: (browser: Browser) => Promise<T>): Promise<T> {
    const { line, report } = this.#access;
    const read = (): Promise<T> => withLock(line, `${this.#queue}/reader`, () => Browser.use(line, this.#queue, work));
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
