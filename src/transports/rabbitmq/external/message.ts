import type { Message } from "amqplib";
import type { Body, Delivery, ExternalMessage } from "../../../port/transport.ts";
import { parseLossless, stringifyLossless } from "../../../support/lossless-json.ts";
import { newToken } from "../../../support/token.ts";
import { digestOf, originOf } from "../storage/message.ts";

/** The body is led by this many bytes of JSON. Properties such as `expiration` and `userId` would act if they were set. */
export const ORIGIN_SIZE = "lanebus-origin-size";

/** A message that other software wrote. */
export class ExternalDelivery implements Delivery {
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
      origin: () => originOf(message),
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

/** An external message as it first came, but with the tag of its delivery from the group's own queue. */
export class RescuedMessage implements Message {
  readonly content: Buffer;
  readonly fields: Message["fields"];
  readonly properties: Message["properties"];

  constructor({ content, fields }: Message, originSize: number) {
    const original = reviveMessage(content.toString("utf8", 0, originSize), content.subarray(originSize));
    this.content = original.content;
    this.fields = { ...original.fields, deliveryTag: fields.deliveryTag };
    this.properties = original.properties;
  }
}

/** For a message from one of the group's own queues. */
export function unwrap(message: Message): Message {
  const originSize = message.properties.headers?.[ORIGIN_SIZE];
  try {
    return typeof originSize === "number" ? new RescuedMessage(message, originSize) : message;
  } catch {
    // Not written by lanebus, so it becomes a dead letter like any unreadable event.
    return message;
  }
}
