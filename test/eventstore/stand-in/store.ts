import { randomUUID } from "node:crypto";
import { EventEmitter } from "node:events";
import type { Clock } from "./clock.ts";

export interface NewEvent {
  id: string;
  type: string;
  data: Buffer;
  metadata: string;
  isJson: boolean;
}

export interface StoredEvent extends NewEvent {
  stream: string;
  number: number;
  time: number;
}

/** `event` is missing for a link whose target is gone. */
export interface Resolved {
  event?: StoredEvent;
  link?: StoredEvent;
  /** In a subscription's read: how often it was given out before. */
  retries?: number;
}

export const ANY_VERSION = -2;
/** 2^63 - 1, as near as JavaScript gets. `json` writes it exactly. */
export const TOMBSTONE = 2 ** 63;
const STREAM_EXISTS = -4;

export function originalOf({ event, link }: Resolved) {
  return (link ?? event) as StoredEvent;
}

export function targetOf(link: StoredEvent) {
  const [number, ...name] = link.data.toString().split("@");
  return { number: Number(number), stream: name.join("@") };
}

class Stream {
  readonly events: StoredEvent[] = [];
  readonly numberById = new Map<string, number>();
  metadata: { $maxCount?: number; $tb?: number } = {};
  deleted: "soft" | "hard" | undefined;
  /** Only subscriptions are given it. */
  tombstone: StoredEvent | undefined;

  get last() {
    return this.events.length - 1;
  }

  /** The first number that has not been trimmed away. */
  get first() {
    return Math.max(this.metadata.$tb ?? 0, this.events.length - (this.metadata.$maxCount ?? Infinity));
  }

  get exists() {
    return this.events.length > 0 && !this.deleted;
  }
}

/** The streams. They outlive a restart. */
export class Store {
  readonly #streams = new Map<string, Stream>();
  readonly #appends = new EventEmitter().setMaxListeners(0);
  readonly #clock: Clock;

  constructor(clock: Clock) {
    this.#clock = clock;
  }

  stream(name: string) {
    const stream = this.#streams.get(name) ?? new Stream();
    this.#streams.set(name, stream);
    return stream;
  }

  /** The names of the streams that still give an event. A deleted stream keeps its metadata, so those are left out. */
  readable() {
    return [...this.#streams]
      .filter(([name, stream]) => !name.startsWith("$$") && stream.exists && stream.first <= stream.last)
      .map(([name]) => name);
  }

  /** Gives the first event's number, or undefined for a wrong version. A repeat succeeds, and stores nothing. */
  append(name: string, events: NewEvent[], expected = ANY_VERSION) {
    const stream = this.stream(name);
    if (expected === STREAM_EXISTS && !stream.exists) return undefined;
    if (expected < -1) {
      const seenAt = stream.numberById.get((events[0] as NewEvent).id);
      if (seenAt !== undefined) return events.every(({ id }) => stream.numberById.has(id)) ? seenAt : undefined;
    } else if (expected !== stream.last && !(expected === -1 && stream.deleted)) {
      return events.every(({ id }, index) => stream.events[expected + 1 + index]?.id === id) ? expected + 1 : undefined;
    }
    const first = stream.events.length;
    stream.deleted = undefined;
    for (const event of events) {
      stream.numberById.set(event.id, stream.events.length);
      stream.events.push({ ...event, stream: name, number: stream.events.length, time: this.#clock.now() });
    }
    this.#appends.emit(`+${name}`);
    return first;
  }

  onAppend(name: string, listener: () => void) {
    this.#appends.on(`+${name}`, listener);
    return () => void this.#appends.off(`+${name}`, listener);
  }

  delete(name: string, how: "soft" | "hard") {
    const stream = this.stream(name);
    stream.deleted = how;
    const event = { id: randomUUID(), type: "$streamDeleted", data: Buffer.alloc(0), metadata: "", isJson: false };
    if (how === "hard") stream.tombstone = { ...event, stream: name, number: TOMBSTONE, time: this.#clock.now() };
    stream.metadata = { ...stream.metadata, $tb: stream.events.length };
  }

  /** What is left of the numbers from `from` up to but without `to`. */
  read(name: string, from: number, to: number, resolveLinks = true): Resolved[] {
    const stream = this.stream(name);
    const events = stream.exists ? stream.events.slice(Math.max(from, stream.first), Math.max(to, 0)) : [];
    return events.map((event) => {
      if (!resolveLinks || event.type !== "$>") return { event };
      const { stream, number } = targetOf(event);
      return { link: event, event: this.read(stream, number, number + 1, false)[0]?.event };
    });
  }
}
