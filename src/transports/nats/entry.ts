import type { StoredMsg } from "@nats-io/jetstream";
import type { MsgHdrs } from "@nats-io/transport-node";
import { isTime } from "../../support/time.ts";
import type { Entry } from "../../transport/log/log.ts";
import type { Body, ExternalMessage } from "../../transport/port.ts";
import { type Address, Header } from "./names.ts";
import { headersOf } from "./writer.ts";

/** What `ctx.raw` and `decode` get on NATS. */
export interface NatsMessage {
  readonly subject: string;
  readonly data: Uint8Array;
  readonly headers: MsgHdrs | undefined;
  /** In its stream. */
  readonly seq: number;
  string(): string;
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
  return { deliveries: next(), sequence: next(), consumerSequence: next(), time: next() / 1e6 };
}

export function fromStored(stored: StoredMsg): [Received, Stamp] {
  const { subject, data, header: headers, seq: sequence, time } = stored;
  return [
    { subject, data, headers },
    { deliveries: 1, sequence, consumerSequence: 0, time: time.getTime() },
  ];
}

function rawMessage({ subject, data, headers }: Received, seq: number): NatsMessage {
  const string = (): string => Buffer.from(data).toString();
  return { subject, data, headers, seq, string, json: () => JSON.parse(string()) };
}

/** Decoding headers is slow, so only the getters that need them do it. */
export class NatsEntry implements Entry {
  readonly route: number;
  readonly position: number;
  readonly type: string;
  readonly to: string | undefined;
  readonly body: Uint8Array;
  readonly message: Received;
  readonly stamp: Stamp;

  constructor(message: Received, stamp: Stamp, base: number, address: Address) {
    this.route = address.route;
    this.position = base + stamp.sequence;
    this.type = address.type;
    this.to = address.to;
    this.body = message.data;
    this.message = message;
    this.stamp = stamp;
  }

  get note(): string | undefined {
    return (this.to !== undefined && this.message.headers?.get(Header.note)) || undefined;
  }

  get time(): number {
    const due = Number(this.message.headers?.get(Header.due));
    return due > 0 && isTime(due) ? due : this.stamp.time;
  }

  get raw(): NatsMessage {
    return rawMessage(this.message, this.stamp.sequence);
  }
}

interface Origin {
  subject: string;
  seq: number;
  headers: Record<string, string>;
}

export class ExternalEntry extends NatsEntry {
  readonly external: ExternalMessage;

  constructor(message: Received, stamp: Stamp, base: number, stream: string) {
    const { subject } = message;
    super(message, stamp, base, { route: 0, to: undefined, type: subject });
    const headers = Object.fromEntries(
      Array.from(message.headers ?? [], ([name, values]) => [name, values.join(", ")]),
    );
    this.external = {
      id: headers[Header.messageId] || `${stream}:${stamp.sequence}`,
      metadata: headers,
      origin: () => JSON.stringify({ subject, seq: stamp.sequence, headers } satisfies Origin),
    };
  }
}

export function reviveMessage(origin: string, body: Body): NatsMessage {
  const { subject, seq, headers } = JSON.parse(origin) as Origin;
  return rawMessage({ subject, data: Buffer.from(body), headers: headersOf(headers) }, seq);
}
