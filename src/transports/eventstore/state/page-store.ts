import type { PageStore, StateStore } from "../../../port/driver.ts";
import type { Page } from "../../../port/route-store.ts";
import { fieldsIn, isEvent } from "../consume/entry.ts";
import { ownStream } from "../storage/names.ts";
import type { Streams } from "../storage/streams.ts";

const NAMES_PER_READ = 256;

/** Each page is a record. The server cannot list streams, so one for each prefix names the pages that it has had. */
export class StreamPageStore implements PageStore {
  readonly pageSize: number = 128 * 1024;
  readonly #records: StateStore;
  readonly #streams: Streams;
  readonly #namespace: string;

  constructor(records: StateStore, streams: Streams, namespace: string) {
    this.#records = records;
    this.#streams = streams;
    this.#namespace = namespace;
  }

  /** The pages of one call have one prefix. */
  async putPages(pages: readonly Page[]): Promise<void> {
    const first = pages[0]?.name ?? "";
    const names = pages.map(({ name }) => ({ eventType: "lanebus.page", data: { name } }));
    await this.#streams.append(this.#listOf(first.slice(0, first.lastIndexOf("."))), names);
    await Promise.all(pages.map(({ name, text }) => this.#records.put(`page.${name}`, text, undefined)));
  }

  async getPage(name: string): Promise<string | undefined> {
    // A server that has just started says for a moment that a stream is not there.
    const [event] = await this.#streams.reread(ownStream(this.#namespace, `page.${name}`), 0, 1);
    const { value } = fieldsIn(event?.entry);
    return typeof value === "string" ? value : undefined;
  }

  async removePages(names: readonly string[]): Promise<void> {
    await Promise.all(names.map((name) => this.#records.remove(`page.${name}`)));
  }

  /** Takes only a whole prefix: all of a name but its last word. */
  async clearPages(prefix: string): Promise<void> {
    const list = this.#listOf(prefix);
    for (let from = 0, atEnd = false; !atEnd; ) {
      const page = await this.#streams.page(list, from, NAMES_PER_READ);
      await this.removePages(page.events.flatMap(({ entry }) => (isEvent(entry) ? String(fieldsIn(entry).name) : [])));
      [from, atEnd] = [page.next, page.atEnd];
    }
    await this.#streams.delete(list);
  }

  #listOf(prefix: string): string {
    return ownStream(this.#namespace, `pages.${prefix}`);
  }
}
