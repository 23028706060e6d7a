import { createHash } from "node:crypto";
import type { Message, Options } from "amqplib";
import type { Body, Delivery } from "../../../port/transport.ts";
import { stringifyLossless } from "../../../support/lossless-json.ts";
import { isTime } from "../../../support/time.ts";

/** `ctx.raw`, and the argument of `decode`: amqplib's `{ content, fields, properties }`. */
export type RabbitMQMessage = Message;

const DUE = "lanebus-due";
/** On a delayed event for one group. Nothing can take it out of a delay queue when the group is deleted. */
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

export function originOf({ fields, properties }: Message): string {
  return stringifyLossless({ fields, properties });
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

  origin(): string {
    return originOf(this.raw);
  }
}
