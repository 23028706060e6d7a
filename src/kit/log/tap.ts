import { setMaxListeners } from "node:events";
import type { LanebusError } from "../../errors.ts";
import { matcherOf } from "../../event/patterns.ts";
import type { Entry, LogDriver, Positions } from "../../port/driver.ts";
import type { Delivery, FetchLimit, Tap } from "../../port/transport.ts";
import { Condition } from "../../support/async.ts";
import { FaultSet } from "../faults.ts";
import { Reopening } from "../reopening.ts";

/** Shared among the routes. */
const WINDOW: FetchLimit = { events: 4096, bytes: 4 * 1024 * 1024 };

/** Reads every route from its head, and stores nothing. A route is read again only once its last entries are taken. */
export class LogTap implements Tap {
  readonly #stop = new AbortController();
  readonly #arrived = new Condition();
  readonly #taken = new Condition();
  readonly #following: Promise<unknown>;
  #entries: Entry[] = [];

  constructor(driver: LogDriver, heads: Positions, pattern: string, report: (error: LanebusError) => void) {
    setMaxListeners(0, this.#stop.signal);
    const faults = new FaultSet(report);
    const limit = { events: Math.ceil(WINDOW.events / heads.length), bytes: Math.ceil(WINDOW.bytes / heads.length) };
    const matches = matcherOf([pattern]);
    const follow = async (head: number, route: number): Promise<void> => {
      const { signal } = this.#stop;
      let position = head;
      const readers = new Reopening(() => driver.route(route).open(position, signal), signal, faults);
      while (!signal.aborted) {
        const entries = (await readers.use((reader) => reader.read(limit))) ?? [];
        position = entries.at(-1)?.position ?? position;
        await this.#offer(entries.filter(({ type, to }) => to === undefined && matches(type)));
      }
      await readers.close();
    };
    this.#following = Promise.all(heads.map(follow));
  }

  async read(): Promise<readonly Delivery[] | undefined> {
    while (this.#entries.length === 0 && !this.#stop.signal.aborted) await this.#arrived.wait();
    if (this.#stop.signal.aborted) return undefined;
    const entries = this.#entries;
    this.#entries = [];
    this.#taken.notify();
    return entries;
  }

  async close(): Promise<void> {
    this.#stop.abort();
    this.#arrived.notify();
    this.#taken.notify();
    await this.#following;
  }

  async #offer(entries: readonly Entry[]): Promise<void> {
    if (entries.length === 0 || this.#stop.signal.aborted) return;
    this.#entries.push(...entries);
    this.#arrived.notify();
    await this.#taken.wait();
  }
}
