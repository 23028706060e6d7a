import { fieldsOf } from "../support/fields.ts";
import { parseLossless, stringifyLossless } from "../support/lossless-json.ts";
import { isRecord } from "../support/options.ts";
import { isWritable } from "../support/showable.ts";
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
  return stringifyLossless(note).replace(/[^ -~]/g, (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

type Check = (value: unknown) => boolean;
export type Checks<Shape> = { readonly [Name in keyof Shape]-?: Check };

export const isText: Check = (value) => typeof value === "string";
export const isFlag: Check = (value) => typeof value === "boolean";
export const isCount: Check = (value) => Number.isSafeInteger(value) && (value as number) >= 0;

export function optional(check: Check): Check {
  return (value) => value === undefined || check(value);
}

/** For an object with these members. Any other, as from a later release, must be one that can be written again. */
export function shaped<Shape>(checks: Checks<Shape>): Check {
  const entries = Object.entries<Check>(checks);
  return (value) => isRecord(value) && entries.every(([name, check]) => check(value[name])) && isWritable(value);
}

export const EXTERNAL_CHECKS: Checks<ExternalNote> = {
  id: isText,
  anonymous: optional(isFlag),
  type: isText,
  metadata: isRecord,
  origin: isText,
};

const NOTE_CHECKS: Checks<Note> = {
  attempts: isCount,
  due: isTime,
  replayed: isFlag,
  tried: isFlag,
  gap: shaped<Gap>({ missing: Number.isSafeInteger, since: isTime }),
  external: shaped(EXTERNAL_CHECKS),
};

/** What other software has garbled is left out, so that a note cannot stop its event. */
export function readFields<Shape>(text: string, checks: Checks<Shape>): Partial<Shape> {
  const found = fieldsOf(text, parseLossless);
  const sound = Object.entries<Check>(checks).filter(([name, check]) => check(found[name]));
  return Object.fromEntries(sound.map(([name]) => [name, found[name]])) as Partial<Shape>;
}

export function readNote(text: string): Note {
  return readFields(text, NOTE_CHECKS);
}
