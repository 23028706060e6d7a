import { isUtf8 } from "node:buffer";
import type { BusEvent, DeadLetter, SagaKey } from "../index.ts";
import { explain, redact } from "../support/describe.ts";
import { showable } from "../support/showable.ts";
import type { EventView, Excerpt, LetterView, SagaKeyView } from "./protocol.ts";

function textOf(value: unknown): [string, Excerpt["format"]] {
  if (value instanceof Uint8Array) {
    return isUtf8(value) ? [Buffer.from(value).toString(), "text"] : [Buffer.from(value).toString("hex"), "hex"];
  }
  const shown = showable(value);
  return shown === value ? [JSON.stringify(value) ?? "", "json"] : [String(shown), "text"];
}

function excerptOf(value: unknown, maxLength: number): Excerpt {
  const [text, format] = textOf(value);
  return { text: text.slice(0, maxLength), format, clipped: text.length > maxLength };
}

/** `maxLength` is the most characters of data, and of metadata. */
export function presentEvent(event: BusEvent, maxLength: number): EventView {
  return { ...event, data: excerptOf(event.data, maxLength), metadata: excerptOf(event.metadata, maxLength) };
}

export function presentLetter({ body: _, event, error, ...rest }: DeadLetter, maxLength: number): LetterView {
  const safeError = { ...error, message: explain(error), cause: undefined, stack: error.stack && redact(error.stack) };
  return { ...rest, event: presentEvent(event, maxLength), error: safeError };
}

export function presentSaga({ state, timers }: SagaKey, maxLength: number): SagaKeyView {
  return { state: excerptOf(state, maxLength), timers };
}
