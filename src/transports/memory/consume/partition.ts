import type { Entry, Reader, RouteLog } from "../../../port/driver.ts";
import type { Body, FetchLimit, Outgoing } from "../../../port/transport.ts";
import { Condition, onAbort } from "../../../support/async.ts";
import { Fifo } from "../../../support/fifo.ts";

export class MemoryEntry implements Entry {
  readonly route: number;
  readonly position: number;
  readonly type: string;
  readonly to: string | undefined;
  readonly note: string | undefined;
  readonly body: Body;
  readonly time: number;

  constructor(route: number, position: number, event: Outgoing, time: number) {
    this.route = route;
    this.position = position;
    this.type = event.type;
    this.to = event.to;
    this.note = event.note;
    this.body = event.body;
    this.time = time;
  }

  origin(): string {
    return this.type;
  }

  get raw(): unknown {
    return { type: this.type, body: this.body };
  }
}

/** Takes entries from `next` until it has none, or the limit is reached. */
export function takeUpTo(limit: FetchLimit, next: () => MemoryEntry | undefined): MemoryEntry[] {
  const entries: MemoryEntry[] = [];
  for (let bytes = 0; entries.length < limit.events && bytes < limit.bytes; ) {
    const entry = next();
    if (!entry) break;
    entries.push(entry);
    bytes += entry.body.length;
  }
  return entries;
}

/** One route. Its positions have no gaps, so they index the entries. */
export class MemoryRouteLog implements RouteLog {
  readonly grew: Condition = new Condition();
  readonly #route: number;
  readonly #entries = new Fifo<MemoryEntry>();
  #trimmed = 0;

  constructor(route: number) {
    this.#route = route;
  }

  get last(): number {
    return this.#trimmed + this.#entries.length;
  }

  push(event: Outgoing, time: number): void {
    this.#entries.push(new MemoryEntry(this.#route, this.last + 1, event, time));
    this.grew.notify();
  }

  next(after: number): MemoryEntry | undefined {
    return this.#entries.at(Math.max(0, after - this.#trimmed));
  }

  *entriesAfter(position: number): Generator<MemoryEntry> {
    for (let entry = this.next(position); entry; entry = this.next(entry.position)) yield entry;
  }

  trimWhile(goes: (entry: MemoryEntry) => boolean): void {
    for (let entry = this.next(0); entry && goes(entry); entry = this.next(0)) {
      this.#entries.shift();
      this.#trimmed++;
    }
  }

  async fetch(positions: readonly number[]): Promise<Entry[]> {
    return positions.flatMap((position) => (position > this.#trimmed && this.next(position - 1)) || []);
  }

  async open(after: number, stop: AbortSignal): Promise<Reader> {
    let position = after;
    const next = (): MemoryEntry | undefined => {
      const entry = this.next(position);
      if (entry) position = entry.position;
      return entry;
    };
    onAbort(stop, this.grew.notify);
    return {
      read: async (limit) => {
        while (!stop.aborted && !this.next(position)) await this.grew.wait();
        return takeUpTo(limit, next);
      },
      close: async () => stop.removeEventListener("abort", this.grew.notify),
    };
  }
}
