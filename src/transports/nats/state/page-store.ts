import { pagesOf } from "../../../kit/dead-letters.ts";
import type { PageStore } from "../../../port/driver.ts";
import type { Page } from "../../../port/route-store.ts";
import { headersOf } from "../publish/writer.ts";
import { Header } from "../storage/names.ts";
import type { Reserve } from "../storage/reserve.ts";
import type { Streams } from "../storage/streams.ts";

const PAGE_SIZE = 128 * 1024;
const ROOM_FOR_HEADERS = 1024;
/** The server queues its API's requests, and drops them all if the queue grows long. */
const REMOVALS_AT_ONCE = 16;

/** Each page is the one message on its subject. They are beside the dead letters, which a full server still takes. */
export class NatsPageStore implements PageStore {
  readonly pageSize: number;
  readonly #streams: Streams;
  readonly #reserve: Reserve;

  constructor(streams: Streams, reserve: Reserve) {
    this.pageSize = Math.min(PAGE_SIZE, streams.session.maxPayload - ROOM_FOR_HEADERS);
    this.#streams = streams;
    this.#reserve = reserve;
  }

  async putPages(pages: readonly Page[]): Promise<void> {
    const put = ({ name, text }: Page): Promise<unknown> => {
      const message = { subject: this.#subject(name), body: text, headers: headersOf({ [Header.messageId]: name }) };
      return this.#reserve.protect(() => this.#streams.writer.writeOne(message));
    };
    for await (const some of pagesOf(pages, ({ text }) => text.length)) await Promise.all(some.map(put));
  }

  async getPage(name: string): Promise<string | undefined> {
    return (await this.#streams.get("dead", { last_by_subj: this.#subject(name) }))?.string();
  }

  async removePages(names: readonly string[]): Promise<void> {
    await this.#remove(names.map((name) => this.#subject(name)));
  }

  /** Not a purge: one with a filter makes the stream's readers skip messages. */
  async clearPages(prefix: string): Promise<void> {
    const left = async (): Promise<string[]> =>
      Object.keys((await this.#streams.info("dead", this.#subject(`${prefix}.>`))).state.subjects ?? {});
    while ((await this.#remove(await left())) > 0);
  }

  /** Gives the number that were there. */
  async #remove(subjects: string[]): Promise<number> {
    let removed = 0;
    const work = async (): Promise<void> => {
      for (let subject = subjects.pop(); subject; subject = subjects.pop()) {
        const stored = await this.#streams.get("dead", { last_by_subj: subject });
        if (stored && (await this.#streams.delete("dead", stored.seq))) removed++;
      }
    };
    await Promise.all(Array.from({ length: REMOVALS_AT_ONCE }, work));
    return removed;
  }

  #subject(name: string): string {
    return this.#streams.names.subject("dead", `_.page.${name}`);
  }
}
