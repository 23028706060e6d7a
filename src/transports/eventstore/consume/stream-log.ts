import { LanebusError } from "../../../errors.ts";
import type { Entry, Reader, RouteLog } from "../../../port/driver.ts";
import type { Delivery, FetchLimit } from "../../../port/transport.ts";
import { describe } from "../../../support/describe.ts";
import { sleep } from "../../../support/time.ts";
import type { NumberedEntry, Page, Streams } from "../storage/streams.ts";
import { eventsGone } from "./bodies.ts";
import type { FeedEntry } from "./entry.ts";

const LONG_POLL_SECONDS = 5;
const FIRST_PAGE = 16;
const LARGEST_PAGE = 1024;
const SHORTEST_IDLE_READ = 250;

/** Stands where an event is gone, so that the checkpoint can pass it. */
const GONE: Delivery = { body: "", type: "", note: undefined, time: undefined, raw: undefined };

export function isPresent(entry: Entry): boolean {
  return entry.raw !== undefined;
}

export interface StreamLogSetup {
  readonly streams: Streams;
  readonly stream: string;
  /** Undefined for an event that is gone. */
  unpack(entries: readonly FeedEntry[]): Promise<(Delivery | undefined)[]>;
  report(error: LanebusError): void;
}

/** A stream, read as a log. A position is an event's number plus one. */
export class StreamLog implements RouteLog {
  readonly #setup: StreamLogSetup;

  constructor(setup: StreamLogSetup) {
    this.#setup = setup;
  }

  async open(after: number, signal: AbortSignal): Promise<Reader> {
    const { streams, stream } = this.#setup;
    let next = after;
    let size = FIRST_PAGE;
    const readPage = async (limit: FetchLimit | undefined): Promise<Entry[]> => {
      const startedAt = performance.now();
      const count = Math.min(size, limit?.events ?? size);
      const page = await streams.page(stream, next, count, { wait: limit && LONG_POLL_SECONDS, signal });
      if (page.events.length === 0) {
        if (page.atEnd) await this.#checkReaches(next);
        else next = await this.#skipTrimmed(page, next);
        // The server does not hold a read of a stream that was emptied.
        if (page.atEnd && limit) await sleep(startedAt + SHORTEST_IDLE_READ - performance.now(), signal);
        return [];
      }
      const entries = await this.#entriesOf(page.events);
      this.#reportTrimmed(next, page.events[0]?.number ?? next);
      const largest = Math.max(1, ...entries.map(({ body }) => body.length));
      size = Math.max(1, Math.min(4 * size, LARGEST_PAGE, Math.floor((limit?.bytes ?? Infinity) / largest)));
      next = page.next;
      return entries;
    };
    // Only a failure to open counts as a fault, so the first page is read here.
    let entries = await readPage(undefined);
    return {
      async read(limit: FetchLimit): Promise<Entry[]> {
        while (entries.length === 0 && !signal.aborted) entries = await readPage(limit);
        return entries.splice(0, limit.events);
      },
      async close(): Promise<void> {},
    };
  }

  async fetch(positions: readonly number[]): Promise<Entry[]> {
    const { streams, stream, report } = this.#setup;
    const left = new Set(positions);
    const found: NumberedEntry[] = [];
    for (const first of left) {
      const near = positions.filter((position) => position >= first && position < first + FIRST_PAGE);
      const events = await streams.reread(stream, first - 1, Math.max(...near) - first + 1);
      found.push(...events.filter(({ number }) => near.includes(number + 1)));
      for (const position of near) left.delete(position);
    }
    const gone = positions.filter((position) => !found.some(({ number }) => number + 1 === position));
    if (gone[0]) report(eventsGone(stream, gone.length, `${gone[0] - 1}@${stream}`));
    return (await this.#entriesOf(found)).filter(isPresent);
  }

  head(): Promise<number> {
    return this.#setup.streams.end(this.#setup.stream);
  }

  /** Reading it again from the start would be no remedy: a node that is behind the others looks the same. */
  async #checkReaches(next: number): Promise<void> {
    const { streams, stream } = this.#setup;
    const end = next === 0 ? 0 : await streams.end(stream);
    if (end === 0 || end >= next || !(await streams.last(stream))) return;
    throw new LanebusError(
      "RESOURCE_LOST",
      `The stream ${describe(stream)} ends at event ${end - 1}, but the group has read to ${next - 1}, so it was replaced or restored. To read it anew, delete the group and start it with from: "beginning".`,
    );
  }

  async #skipTrimmed(page: Page, from: number): Promise<number> {
    const next = (await this.#setup.streams.first(this.#setup.stream, page.next)) ?? page.next;
    this.#reportTrimmed(from, next);
    return next;
  }

  #reportTrimmed(from: number, to: number): void {
    const { stream, report } = this.#setup;
    if (to > from) report(eventsGone(stream, to - from, `${from}@${stream}`));
  }

  async #entriesOf(events: readonly NumberedEntry[]): Promise<Entry[]> {
    const { stream, unpack, report } = this.#setup;
    const deliveries = await unpack(events.map(({ entry }) => entry));
    const gone = events.filter((_, index) => !deliveries[index]);
    if (gone[0]) report(eventsGone(stream, gone.length, gone[0].entry.title));
    return events.map(({ number }, index) => ({
      ...(deliveries[index] ?? GONE),
      route: 0,
      position: number + 1,
      to: undefined,
    }));
  }
}
