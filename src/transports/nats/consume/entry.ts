import type { StoredMsg } from "@nats-io/jetstream";
import type { MsgHdrs } from "@nats-io/transport-node";
import type { Entry } from "../../../port/driver.ts";
import { readJson, readText } from "../../../support/exact-json.ts";
import { isTime } from "../../../support/time.ts";
import { readHeaders, readStoredHeaders } from "../client/internals.ts";
import { Header, type SubjectAddress } from "../storage/names.ts";

/** What `ctx.raw` and `decode` get on NATS. */
export interface NatsMessage {
  readonly subject: string;
  readonly data: Uint8Array;
  readonly headers: MsgHdrs | undefined;
  /** In its stream. */
  readonly seq: number;
  /** Throws if the body is not UTF-8. */
  string(): string;
  /** What a handler gets by default. Throws where that would be bytes. */
  json<T = unknown>(): T;
}

/** A pulled message, or one that was fetched by its sequence. */
export interface Received {
  readonly subject: string;
  readonly data: Uint8Array;
  readonly headers?: MsgHdrs | undefined;
  readonly reply?: string | undefined;
}

export interface Stamp {
  readonly deliveries: number;
  readonly sequence: number;
  readonly consumerSequence: number;
  /** In epoch milliseconds. */
  readonly time: number;
  /** How many more its consumer had to deliver. */
  readonly pending: number;
}

const DOT = ".".charCodeAt(0);
const ZERO = "0".charCodeAt(0);

/** Reads `$JS.ACK.….<deliveries>.<sequence>.<consumer sequence>.<nanoseconds>.<pending>` without splitting it. */
export function stampOf(reply: string): Stamp {
  let at = "$JS.ACK.".length;
  // Newer servers may put a domain and an account before the stream and the consumer.
  let dots = 0;
  for (let index = at; index < reply.length; index++) if (reply.charCodeAt(index) === DOT) dots++;
  for (let names = dots > 6 ? 4 : 2; names > 0; names--) at = reply.indexOf(".", at) + 1;
  const next = (): number => {
    let number = 0;
    for (let code = reply.charCodeAt(at++); code >= ZERO; code = reply.charCodeAt(at++))
      number = number * 10 + code - ZERO;
    return number;
  };
  return { deliveries: next(), sequence: next(), consumerSequence: next(), time: next() / 1e6, pending: next() };
}

export function fromStored(stored: StoredMsg): [Received, Stamp] {
  const { subject, data, seq: sequence, time } = stored;
  return [
    { subject, data, headers: readStoredHeaders(stored) },
    { deliveries: 1, sequence, consumerSequence: 0, time: time.getTime(), pending: 0 },
  ];
}

/** The same whether the message was pulled, fetched or replayed. */
export function rawMessage(message: Received, seq: number): NatsMessage {
  const { subject, data } = message;
  const headers = readHeaders(message);
  return {
    subject,
    data: Buffer.from(data.buffer, data.byteOffset, data.length),
    headers: headers?.keys().length ? headers : undefined,
    seq,
    string: () => readText(data),
    json: <T>() => readJson(data) as T,
  };
}

/** What rebuilds a message, given its body. */
export interface Origin {
  subject: string;
  seq: number;
  /** Each one's values, joined. */
  headers: Record<string, string>;
  /** The headers that have several values. */
  lists?: [string, string[]][];
}

export function joinedHeaders(message: Received): Record<string, string> {
  return Object.fromEntries([...(readHeaders(message) ?? [])].map(([name, values]) => [name, values.join(", ")]));
}

/** Decoding headers is slow, so only the getters that need them do it. */
export class NatsEntry implements Entry {
  readonly route: number;
  readonly position: number;
  readonly type: string;
  readonly to: string | undefined;
  body: Uint8Array;
  /** Set with `body`, once the parts of a split message have been joined. */
  joinedNote: string | undefined;
  readonly message: Received;
  readonly stamp: Stamp;

  constructor(message: Received, stamp: Stamp, base: number, address: SubjectAddress) {
    this.route = address.route;
    this.position = base + stamp.sequence;
    this.type = address.type;
    this.to = address.to;
    this.body = message.data;
    this.message = message;
    this.stamp = stamp;
  }

  get note(): string | undefined {
    if (this.to === undefined) return undefined;
    return this.joinedNote ?? (readHeaders(this.message)?.get(Header.note) || undefined);
  }

  get time(): number {
    const due = Number(readHeaders(this.message)?.get(Header.due));
    return due > 0 && isTime(due) ? due : this.stamp.time;
  }

  origin(): string {
    const { message, stamp } = this;
    const lists = [...(readHeaders(message) ?? [])].filter(([, values]) => values.length > 1);
    const origin: Origin = { subject: message.subject, seq: stamp.sequence, headers: joinedHeaders(message), lists };
    return JSON.stringify(origin);
  }

  get raw(): NatsMessage {
    return rawMessage(this.message, this.stamp.sequence);
  }
}
