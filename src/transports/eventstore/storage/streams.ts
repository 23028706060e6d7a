import { randomUUID } from "node:crypto";
import { refusal } from "../client/errors.ts";
import { type HttpClient, type HttpResponse, jsonOf } from "../client/http.ts";
import { type FeedEntry, isEvent, linkOf } from "../consume/entry.ts";

const FEED = "application/vnd.eventstore.atom+json";
const LONGEST_PAGE = 4096;

interface AtomFeed {
  headOfStream: boolean;
  links: FeedEntry["links"];
  /** Newest first. */
  entries: FeedEntry[];
}

export interface NumberedEntry {
  readonly number: number;
  readonly entry: FeedEntry;
}

export interface Page {
  /** Oldest first. Where the stream was trimmed, a page is empty without being the last. */
  readonly events: NumberedEntry[];
  readonly next: number;
  readonly atEnd: boolean;
}

interface PageOptions {
  readonly bare?: boolean;
  /** Whole seconds to wait for a first event. */
  readonly wait?: number;
  readonly signal?: AbortSignal;
}

export interface NewEvent {
  readonly eventType: string;
  /** The server rewrites this JSON, and drops some keys. Only text in string fields is sure to survive. */
  readonly data: Record<string, string | number>;
}

function pathOf(stream: string): string {
  return `/streams/${encodeURIComponent(stream)}`;
}

/** From 21.10 on, the server gives null for a member that it used to leave out. */
export function feedOf(answer: HttpResponse): AtomFeed {
  const feed = jsonOf<AtomFeed>(answer);
  for (const entry of feed.entries as Record<string, unknown>[]) {
    for (const name in entry) if (entry[name] === null) entry[name] = undefined;
  }
  return feed;
}

function pageOf(answer: HttpResponse, from: number): Page {
  if (answer.status === 404) return { events: [], next: from, atEnd: true };
  const feed = feedOf(answer);
  const next = Number(/\/(\d+)\/forward\/\d+$/.exec(linkOf(feed, "previous") ?? "")?.[1] ?? from);
  // A link whose target is gone does not say its own number, but a page has no holes.
  const events = feed.entries.map((entry, age) => ({
    number: isEvent(entry) ? entry.positionEventNumber : next - 1 - age,
    entry,
  }));
  return { events: events.reverse(), next, atEnd: feed.headOfStream };
}

/** The server's `/streams`. A missing stream reads as empty, and links are resolved. */
export class Streams {
  readonly #client: HttpClient;
  readonly #beforeCreating: (stream: string) => Promise<void>;

  /** `beforeCreating` is awaited before each append that may be a stream's first. */
  constructor(client: HttpClient, beforeCreating: (stream: string) => Promise<void>) {
    this.#client = client;
    this.#beforeCreating = beforeCreating;
  }

  async page(stream: string, from: number, count: number, { bare, wait, signal }: PageOptions = {}): Promise<Page> {
    const path = `${pathOf(stream)}/${from}/forward/${count}${bare ? "" : "?embed=body"}`;
    const headers = { accept: FEED, ...(wait && { "ES-LongPoll": String(wait) }) };
    const call = { method: "GET", path, headers, allow: [404], wait: (wait ?? 0) * 1000, signal } as const;
    return pageOf(await this.#client.call(call), from);
  }

  /** What is left of events that are known to have been written. */
  async reread(stream: string, from: number, count: number): Promise<NumberedEntry[]> {
    const path = `${pathOf(stream)}/${from}/forward/${count}?embed=body`;
    const answer = await this.#client.callDoubting404({ method: "GET", path, headers: { accept: FEED }, allow: [404] });
    return pageOf(answer, from).events;
  }

  async event(stream: string, number: number): Promise<FeedEntry | undefined> {
    return (await this.reread(stream, number, 1)).find((event) => event.number === number)?.entry;
  }

  async last(stream: string): Promise<NumberedEntry | undefined> {
    return (await this.#tail(stream, "?embed=body")).events[0];
  }

  /** The number that the next event gets, or a lower one if the stream was deleted. */
  async end(stream: string): Promise<number> {
    return (await this.#tail(stream, "")).next;
  }

  /** The first number from `from` on that has not been trimmed away; undefined if there is none. */
  async first(stream: string, from: number): Promise<number | undefined> {
    return (await this.#firstEntry(stream, from))?.number;
  }

  async #firstEntry(stream: string, from: number): Promise<NumberedEntry | undefined> {
    for (let next = from, count = 1; ; count = LONGEST_PAGE) {
      const page = await this.page(stream, next, count, { bare: true });
      if (page.events[0] || page.atEnd) return page.events[0];
      next = page.next;
    }
  }

  /** When the first event from this number on was written. */
  async timeAt(stream: string, from: number): Promise<number | undefined> {
    return Date.parse((await this.#firstEntry(stream, from))?.entry.updated ?? "") || undefined;
  }

  /** Undefined if the event is gone. */
  async bytes(stream: string, number: number): Promise<Buffer | undefined> {
    const headers = { accept: "application/octet-stream" };
    const path = `${pathOf(stream)}/${number}`;
    const { status, body } = await this.#client.callDoubting404({ method: "GET", path, headers, allow: [404, 410] });
    return status === 200 ? body : undefined;
  }

  async append(stream: string, events: readonly NewEvent[]): Promise<void> {
    await this.#beforeCreating(stream);
    await this.#post(pathOf(stream), events, {}, []);
  }

  /** Gives the event's number; or undefined, storing nothing, unless the stream's last is `last`. -1 means none. */
  async appendAfter(stream: string, last: number, event: NewEvent): Promise<number | undefined> {
    const path = pathOf(stream);
    if (last < 0) await this.#beforeCreating(stream);
    const answer = await this.#post(path, [event], { "ES-ExpectedVersion": String(last) }, [400]);
    if (answer.status !== 400) return Number(/\d+$/.exec(answer.headers.location ?? "")?.[0] ?? last + 1);
    if (answer.headers["es-currentversion"] ?? answer.headers["kurrent-currentversion"]) return undefined;
    throw refusal(`POST ${path}`, answer.status, answer.statusText);
  }

  /** `$maxCount` keeps the newest events, and `$tb` those from a number on. */
  async trim(stream: string, rule: { $maxCount: number } | { $tb: number }): Promise<void> {
    await this.#post(`${pathOf(stream)}/metadata`, [{ eventType: "$metadata", data: rule }], {}, []);
  }

  async delete(stream: string): Promise<void> {
    if ((await this.end(stream)) > 0) await this.#client.call({ method: "DELETE", path: pathOf(stream) });
  }

  async #tail(stream: string, query: string): Promise<Page> {
    const path = `${pathOf(stream)}/head/backward/1${query}`;
    return pageOf(await this.#client.call({ method: "GET", path, headers: { accept: FEED }, allow: [404] }), 0);
  }

  /** Ids are always fresh: the server takes an old one for a repeat, and reports success without storing anything. */
  #post(
    path: string,
    events: readonly NewEvent[],
    more: Record<string, string>,
    allow: number[],
  ): Promise<HttpResponse> {
    const body = JSON.stringify(events.map((event) => ({ eventId: randomUUID(), ...event })));
    const headers = { "content-type": "application/vnd.eventstore.events+json", ...more };
    return this.#client.call({ method: "POST", path, headers, body, allow });
  }
}
