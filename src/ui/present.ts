import { isUtf8 } from "node:buffer";
import type { BusEvent, DeadLetter } from "../index.ts";
import { explain, redact } from "../support/describe.ts";
import { showable } from "../support/showable.ts";
import type { EventView, Excerpt, LetterView } from "./protocol.ts";

function textOf(value: unknown): [string, Excerpt["format"]] {
  if (value instanceof Uint8Array) {
    return isUtf8(value) ? [Buffer.from(value).toString(), "text"] : [Buffer.from(value).toString("hex"), "hex"];
  }
  const shown = showable(value);
  return shown === value ? [JSON.stringify(value) ?? "", "json"] : [String(shown), "text"];
}

function excerptOf(value: unknown, room: number): Excerpt {
  const [text, format] = textOf(value);
  return { text: text.slice(0, room), format, clipped: text.length > room };
}

/** `room` is the most characters of data, and of metadata. */
export function presentEvent(event: BusEvent, room: number): EventView {
  return { ...event, data: excerptOf(event.data, room), metadata: excerptOf(event.metadata, room) };
}

export function presentLetter({ id, event, reason, error, attempts, failedAt }: DeadLetter, room: number): LetterView {
  return {
    id,
    event: presentEvent(event, room),
    reason,
    error: { ...error, message: explain(error), cause: undefined, stack: error.stack && redact(error.stack) },
    attempts,
    failedAt,
  };
}
