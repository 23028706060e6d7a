import type { MsgHdrs } from "@nats-io/transport-node";
import type { Body } from "../../../port/transport.ts";
import { readHeaders } from "../client/internals.ts";
import { Header } from "../storage/names.ts";
import type { Streams } from "../storage/streams.ts";
import { headersOf, type Message } from "./writer.ts";

/** For the headers other than the note. */
const HEADER_ALLOWANCE = 160;

interface NotedBody {
  readonly body: Body;
  readonly note: string;
}

/** A stored message that may be the first of several parts. */
export interface FirstPart {
  readonly data: Uint8Array;
  readonly headers?: MsgHdrs | undefined;
}

export function isSplit(head: FirstPart): boolean {
  return readHeaders(head)?.has(Header.noteSize) === true;
}

/**
 * Other software's message can be as large as the server allows, which leaves no room for a note. Then the note and the
 * body are cut into a chain of parts. All but the first are kept with the dead letters, which retention leaves alone.
 */
export class MessageParts {
  readonly #subject: string;
  readonly #streams: Streams;
  readonly #partSize: number;

  constructor(streams: Streams) {
    this.#subject = streams.names.subject("dead", "_.rest");
    this.#streams = streams;
    this.#partSize = streams.session.maxPayload - HEADER_ALLOWANCE;
  }

  fit({ body, note }: NotedBody): boolean {
    return Buffer.byteLength(body) + note.length <= this.#partSize;
  }

  /** Stores all but the first part, and gives that one to write. With the same `token`, nothing is stored twice. */
  async split({ body, note }: NotedBody, token?: string): Promise<Omit<Message, "subject">> {
    const size = this.#partSize;
    const bytes = Buffer.concat([Buffer.from(note), Buffer.from(body)]);
    let rest: number | undefined;
    for (let start = Math.floor((bytes.length - 1) / size) * size; start > 0; start -= size) {
      const headers = headersOf({ [Header.messageId]: token && `${token}.${start}`, [Header.rest]: rest });
      const part = { subject: this.#subject, body: bytes.subarray(start, start + size), headers };
      rest = (await this.#streams.writer.writeOne(part)).seq;
    }
    const headers = headersOf({ [Header.messageId]: token, [Header.noteSize]: note.length, [Header.rest]: rest });
    return { body: bytes.subarray(0, size), headers };
  }

  /** Undefined if the other parts have been removed, which means that the message was settled. */
  async join(head: FirstPart): Promise<{ body: Buffer; note: string } | undefined> {
    const { parts, complete } = await this.#follow(head);
    if (!complete) return undefined;
    const bytes = Buffer.concat([head.data, ...parts.values()]);
    const noteSize = Number(readHeaders(head)?.get(Header.noteSize));
    return { note: bytes.toString("latin1", 0, noteSize), body: bytes.subarray(noteSize) };
  }

  async removeRest(head: FirstPart): Promise<void> {
    const { parts } = await this.#follow(head);
    for (const sequence of [...parts.keys()].reverse()) await this.#streams.delete("dead", sequence);
  }

  async #follow(head: FirstPart): Promise<{ parts: Map<number, Uint8Array>; complete: boolean }> {
    const parts = new Map<number, Uint8Array>();
    for (let seq = Number(readHeaders(head)?.get(Header.rest)); seq > 0; ) {
      const part = Number.isSafeInteger(seq) && !parts.has(seq) && (await this.#streams.get("dead", { seq }));
      if (!part || part.subject !== this.#subject) return { parts, complete: false };
      parts.set(seq, part.data);
      seq = Number(part.header.get(Header.rest));
    }
    return { parts, complete: true };
  }
}
