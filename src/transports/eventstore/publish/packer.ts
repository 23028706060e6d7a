import { randomUUID } from "node:crypto";
import type { Body, Delivery } from "../../../port/transport.ts";
import { fieldsOf } from "../../../support/fields.ts";
import { type FeedEntry, fieldsIn, isEvent } from "../consume/entry.ts";
import { ownStream } from "../storage/names.ts";
import type { NewEvent, Streams } from "../storage/streams.ts";

/** The server answers 413 to an event over 4 MiB, yet stores it. A multiple of 4, so that each part is whole base64. */
const PART_SIZE = 512 * 1024;
const PAGE_SIZE = 32;
const EVENT_TYPE = "lanebus.parcel";

export interface PackedMessage {
  readonly type: string;
  readonly body: Body;
  readonly note: string | undefined;
}

/** Packs a message and its note as an event of lanebus's own. A large one goes to a stream of its own, in parts. */
export class Packer {
  readonly #streams: Streams;
  readonly #namespace: string;

  constructor(streams: Streams, namespace: string) {
    this.#streams = streams;
    this.#namespace = namespace;
  }

  async pack({ type, body, note = "" }: PackedMessage): Promise<NewEvent> {
    const data = { type, note, body: Buffer.from(body).toString("base64") };
    if (note.length + data.body.length <= PART_SIZE) return { eventType: EVENT_TYPE, data };
    const whole = Buffer.from(JSON.stringify(data)).toString("base64");
    const id = randomUUID();
    let parts = 0;
    for (; parts * PART_SIZE < whole.length; parts++) {
      const part = whole.slice(parts * PART_SIZE, (parts + 1) * PART_SIZE);
      await this.#streams.appendAfter(this.#partStream(id), parts - 1, { eventType: EVENT_TYPE, data: { part } });
    }
    return { eventType: EVENT_TYPE, data: { id, parts } };
  }

  /** An event that lanebus did not pack comes out as it is, with no note. */
  async unpack(entry: FeedEntry): Promise<Delivery> {
    const text = (isEvent(entry) && entry.data) || "";
    const fields = fieldsOf(text);
    const { type, note, body } = fields.parts === undefined ? fields : await this.#join(fields);
    const envelope = { time: Date.parse(entry.updated), raw: entry };
    if (typeof body !== "string") return { ...envelope, type: "unknown", body: text, note: undefined };
    return { ...envelope, type: String(type), body: Buffer.from(body, "base64"), note: String(note) };
  }

  /** Deletes the parts, if it has any. */
  async discard(entry: FeedEntry): Promise<void> {
    const { id, parts } = fieldsIn(entry);
    if (parts !== undefined) await this.#streams.delete(this.#partStream(id));
  }

  /** Deletes the parts of a stream's events from number `from`, up to but without `to`. */
  async discardIn(stream: string, from = 0, to = Infinity): Promise<void> {
    for (let next = (await this.#streams.first(stream, from)) ?? to; next < to; ) {
      const page = await this.#streams.page(stream, next, Math.min(PAGE_SIZE, to - next));
      for (const { entry } of page.events) await this.discard(entry);
      next = page.atEnd ? to : page.next;
    }
  }

  async #join({ id, parts }: Record<string, unknown>): Promise<Record<string, unknown>> {
    const pieces: Buffer[] = [];
    while (pieces.length < Number(parts)) {
      const { part } = fieldsIn(await this.#streams.event(this.#partStream(id), pieces.length));
      if (typeof part !== "string") return {};
      pieces.push(Buffer.from(part, "base64"));
    }
    return fieldsOf(Buffer.concat(pieces).toString());
  }

  #partStream(id: unknown): string {
    return ownStream(this.#namespace, `parts.${String(id).replace(/[^\da-f-]/g, "")}`);
  }
}
