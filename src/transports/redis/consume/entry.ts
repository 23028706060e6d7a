import type { Body, Entry } from "../../../driver.ts";
import type { Link } from "../client/link.ts";

/** A handler's `ctx.raw`: the stream's entry. A value that is not UTF-8 is a buffer. */
export interface RedisMessage {
  readonly stream: string;
  readonly id: string;
  readonly fields: Readonly<Record<string, string | Buffer>>;
}

/** As Redis gives it: names and values take turns. */
export type StreamEntry = readonly [id: Buffer, fields: Buffer[]];

/** A route, or a stream that other software writes. */
export interface Stream {
  readonly link: Link;
  readonly key: string;
  /** On the link, it has news when the stream grows. */
  readonly topic: string;
  readonly isExternal: boolean;
  idOf(position: number): string;
  positionOf(id: string): number;
  entryOf(entry: StreamEntry): Entry;
}

export class RouteEntry implements Entry {
  readonly route: number;
  readonly position: number;
  readonly type: string;
  readonly body: Buffer;
  readonly to: string | undefined;
  readonly note: string | undefined;
  readonly time: number;
  readonly #stream: string;

  constructor(stream: string, route: number, [id, fields]: StreamEntry) {
    this.#stream = stream;
    this.route = route;
    this.position = Number.parseInt(id.toString("latin1"), 10);
    this.type = String(fields[1]);
    this.body = fields[3] ?? Buffer.alloc(0);
    this.to = fields[9]?.toString() || undefined;
    this.note = fields[11]?.toString() || undefined;
    this.time = Number(fields[13]?.toString() || fields[5]?.toString("latin1"));
  }

  origin(): string {
    return JSON.stringify({ stream: this.#stream, id: `${this.position}-0`, type: this.type });
  }

  get raw(): RedisMessage {
    return revive(this.origin(), this.body);
  }
}

/** An external entry's origin has no type, and its body is the JSON of its fields. */
export function revive(origin: string, body: Body): RedisMessage {
  const { stream, id, type } = JSON.parse(origin);
  const text = Buffer.from(body).toString();
  if (type !== undefined) return { stream, id, fields: { type, body: text } };
  const fields = JSON.parse(text, (_, value) => (Array.isArray(value) ? Buffer.from(value[0], "base64") : value));
  return { stream, id, fields };
}

export function routeStream(link: Link, key: string, route: number): Stream {
  return {
    link,
    key,
    topic: String(route),
    isExternal: false,
    idOf: (position) => `${position}-0`,
    positionOf: (id) => Number.parseInt(id, 10),
    entryOf: (entry) => new RouteEntry(key, route, entry),
  };
}
