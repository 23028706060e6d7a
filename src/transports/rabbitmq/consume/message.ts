import { createHash } from "node:crypto";
import type { Message, Options } from "amqplib";
import type { Body, Delivery, ExternalMessage } from "../../../port/transport.ts";
import { parseLossless, stringifyLossless } from "../../../support/lossless-json.ts";
import { isTime } from "../../../support/time.ts";
import { newToken } from "../../../support/token.ts";

/** `ctx.raw`, and the argument of `decode`: amqplib's `{ content, fields, properties }`. */
export type RabbitMQMessage = Message;

const DUE = "lanebus-due";
/** On a delayed event for one group. Nothing can take it off the ladder when the group is deleted. */
export const INCARNATION = "lanebus-incarnation";
const NOTE = "lanebus-note";
const NOTE_SIZE = "lanebus-note-size";
/** amqplib caps headers at 64 KiB. A note that quotes an external message's can pass that, and then leads the body. */
const LARGEST_NOTE_HEADER = 32 * 1024;

export interface Packed {
  readonly content: Buffer;
  readonly options: Options.Publish;
}

/** With no headers, which cost amqplib as much as the rest of a publish, and the broker too. */
export function packPlain(body: Body, type: string | undefined): Packed {
  const content = typeof body === "string" ? Buffer.from(body) : Buffer.from(body.buffer, body.byteOffset, body.length);
  return { content, options: { contentType: "application/cloudevents+json", deliveryMode: 2, type } };
}

export function pack(body: Body, type: string | undefined, due: number, note: string | undefined): Packed {
  const { content: bytes, options: plain } = packPlain(body, type);
  const headers: Record<string, unknown> = { [DUE]: Math.round(due) };
  const options = { ...plain, headers };
  if (note === undefined) return { content: bytes, options };
  const inHeader = note.length <= LARGEST_NOTE_HEADER;
  headers[inHeader ? NOTE : NOTE_SIZE] = inHeader ? note : note.length;
  return { content: inHeader ? bytes : Buffer.concat([Buffer.from(note), bytes]), options };
}

/** How often the message has gone back to its queue, through a crash or a handover. Classic queues do not count. */
export function returnsOf({ fields, properties }: Message): number {
  if (!fields.redelivered) return 0;
  const count: unknown = properties.headers?.["x-delivery-count"];
  return typeof count === "number" && count > 0 ? count : 2;
}

export function digestOf(body: Body): string {
  return createHash("sha256").update(body).digest("hex").slice(0, 32);
}

/** An envelope holds its own id, but other software may well send one body twice. */
export function identityOf({ body, external }: Delivery): string {
  const digest = digestOf(body);
  return external && !external.anonymous ? digestOf(digest + external.id) : digest;
}

/** A message from one of lanebus's own queues. */
export class OwnDelivery implements Delivery {
  readonly raw: Message;
  readonly body: Buffer;
  readonly type: string;
  readonly note: string | undefined;
  readonly time: number | undefined;

  constructor(message: Message) {
    const { content, fields, properties } = message;
    const { [DUE]: due, [NOTE]: note, [NOTE_SIZE]: noteSize } = properties.headers ?? {};
    const leads = Number.isInteger(noteSize) && noteSize > LARGEST_NOTE_HEADER && noteSize <= content.length;
    this.raw = message;
    this.body = leads ? content.subarray(noteSize) : content;
    this.type = properties.type ?? fields.routingKey;
    this.note = leads ? content.toString("latin1", 0, noteSize) : typeof note === "string" ? note : undefined;
    this.time = isTime(due) ? due : undefined;
  }
}

/** A message that other software wrote. */
export class ForeignDelivery implements Delivery {
  readonly raw: Message;
  readonly body: Buffer;
  readonly type: string;
  readonly note = undefined;
  readonly time: number | undefined;
  readonly external: ExternalMessage;

  /**
   * AMQP gives a message no identity but the `messageId` that its writer may have set. Without one, a digest would
   * make equal messages one event, so only a suspect gets that: its starts must be counted across deliveries.
   */
  constructor(message: Message, suspect: boolean) {
    const { content, fields, properties } = message;
    this.raw = message;
    this.body = content;
    this.type = properties.type ?? fields.routingKey;
    // A timestamp has whole seconds, so the message may be younger by nearly one.
    this.time = typeof properties.timestamp === "number" ? timeOf(properties.timestamp) : undefined;
    this.external = {
      id: properties.messageId || (suspect ? digestOf(content) : newToken()),
      anonymous: !properties.messageId,
      get metadata(): Record<string, unknown> {
        const { headers = {} } = properties;
        const nests = Object.values(headers).some((value) => typeof value === "object");
        return nests ? (parseLossless(stringifyLossless(headers)) as typeof headers) : headers;
      },
      origin: () => stringifyLossless({ fields, properties }),
    };
  }
}

/** AMQP means seconds, but many writers put `Date.now()` there. */
function timeOf(timestamp: number): number {
  return timestamp > 1e11 ? timestamp : timestamp * 1000 + 999;
}

export function reviveMessage(origin: string, body: Body): Message {
  return { ...(parseLossless(origin) as Message), content: Buffer.from(body) };
}
