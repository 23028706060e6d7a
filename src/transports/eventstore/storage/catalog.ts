import { fieldsIn } from "../consume/entry.ts";
import { ownStream } from "./names.ts";
import type { Streams } from "./streams.ts";

const EVENT_TYPE = "lanebus.stream";
const PAGE_SIZE = 256;
const MAX_REMEMBERED = 10_000;

/**
 * A stream that names the others of a namespace, so that all can be deleted. The server lists streams only to an admin,
 * and only through a projection or a read of the whole database.
 */
export class Catalog {
  readonly stream: string;
  readonly #streams: Streams;
  readonly #prefix: string;
  readonly #added = new Set<string>();

  constructor(streams: Streams, namespace: string) {
    this.stream = ownStream(namespace, "catalog");
    this.#streams = streams;
    this.#prefix = ownStream(namespace, "");
  }

  /** Call it before the write that may create the stream. */
  async add(stream: string): Promise<void> {
    if (stream === this.stream || this.#added.has(stream)) return;
    await this.#streams.append(this.stream, [{ eventType: EVENT_TYPE, data: { stream } }]);
    if (this.#added.size >= MAX_REMEMBERED) this.#added.clear();
    this.#added.add(stream);
  }

  /** A stream may be named more than once, and may be gone. */
  async *pages(): AsyncGenerator<string[]> {
    const end = await this.#streams.end(this.stream);
    for (let next = (await this.#streams.first(this.stream, 0)) ?? end; next < end; ) {
      const page = await this.#streams.page(this.stream, next, PAGE_SIZE);
      const names = page.events.map(({ entry }) => fieldsIn(entry).stream);
      yield [...new Set(names)].filter((name): name is string => this.#isOwn(name));
      next = page.atEnd ? end : page.next;
    }
  }

  /** Whatever the catalog has come to hold, nobody else's stream is deleted. */
  #isOwn(name: unknown): boolean {
    return typeof name === "string" && name.startsWith(this.#prefix) && /^[\w.-]+$/.test(name);
  }
}
