import { fieldsOf } from "../support/fields.ts";
import { parseLossless, stringifyLossless } from "../support/lossless-json.ts";
import { isRecord } from "../support/options.ts";
import {
  aCount,
  aFlag,
  aNumber,
  aString,
  type FieldShapes,
  optional,
  type Shape,
  where,
  writableWith,
} from "../support/shapes.ts";
import { toAscii } from "../support/text.ts";
import { isTime } from "../support/time.ts";

/** What the engine knows of an event beyond its bytes. It travels with an event that goes back to the broker. */
export interface Note {
  readonly attempts?: number;
  /** When it first became due, by the broker's clock. */
  readonly due?: number | undefined;
  readonly replayed?: boolean;
  /** A handler has run on it, and may have saved before it failed. */
  readonly tried?: boolean;
  readonly gap?: Gap | undefined;
  readonly external?: ExternalNote | undefined;
  /** The token of the dead letter that this replays, if that parked its key. */
  readonly releases?: string | undefined;
  /** With `releases`: the letter was dropped, so this is no event. */
  readonly drops?: boolean;
}

export interface Gap {
  readonly missing: number;
  /** By the broker's clock. */
  readonly since: number;
}

/** An external message has no envelope to hold these. */
export interface ExternalNote {
  readonly id: string;
  /** `id` was made up for a message that has none. */
  readonly anonymous?: boolean | undefined;
  readonly type: string;
  readonly metadata: Record<string, unknown>;
  readonly origin: string;
}

/** JSON in printable ASCII, which fits any broker's header. */
export function writeNote(note: object): string {
  return toAscii(stringifyLossless(note));
}

export const EXTERNAL_CHECKS: FieldShapes<ExternalNote> = {
  id: aString,
  anonymous: optional(aFlag),
  type: aString,
  metadata: isRecord,
  origin: aString,
};

const NOTE_CHECKS: FieldShapes<Note> = {
  attempts: aCount,
  due: isTime,
  replayed: aFlag,
  tried: aFlag,
  gap: writableWith<Gap>({ missing: where(aNumber, Number.isSafeInteger), since: isTime }),
  external: writableWith(EXTERNAL_CHECKS),
  releases: aString,
  drops: aFlag,
};

/** What other software has garbled is left out, so that a note cannot stop its event. */
export function readFields<Value>(text: string, checks: FieldShapes<Value>): Partial<Value> {
  const found = fieldsOf(text, parseLossless);
  const sound = Object.entries<Shape<unknown>>(checks).filter(([name, check]) => check(found[name]));
  return Object.fromEntries(sound.map(([name]) => [name, found[name]])) as Partial<Value>;
}

export function readNote(text: string): Note {
  return readFields(text, NOTE_CHECKS);
}
