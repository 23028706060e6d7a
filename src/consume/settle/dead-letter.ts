import { type BusEvent, bareEvent, plainData, readOrUnreadable } from "../../event/envelope.ts";
import { routableType } from "../../event/names.ts";
import type { Body, RejectedMessage, StoredLetter } from "../../port/transport.ts";
import { causesOf, isError, messageOf, redact } from "../../support/describe.ts";
import {
  aCount,
  aFlag,
  aString,
  type FieldShapes,
  optional,
  type Shape,
  where,
  writableWith,
} from "../../support/shapes.ts";
import type { Failure, FailureReason } from "../handler.ts";
import { EXTERNAL_CHECKS, type ExternalNote, type Note, readFields, writeNote } from "../note.ts";
import type { Job } from "../schedule/job.ts";

export interface DeadLetter {
  /** Of the letter, not of the event: for `after`, `replay` and `drop`. */
  id: string;
  /** As it was on the wire. For bytes that could not be read, `data` is those bytes. */
  event: BusEvent;
  /** The original message. */
  body: Uint8Array;
  reason: FailureReason;
  error: StoredError;
  attempts: number;
  /** By the broker's clock, in ISO 8601. */
  failedAt: string;
  /** Whether it parked its key. The key's later events then wait until it is replayed or dropped. */
  parked: boolean;
  /** The number of those events. */
  behind: number;
}

interface StoredError {
  name: string;
  message: string;
  code?: string;
  stack?: string;
  /** Up to three deep, with no stack. */
  cause?: StoredError;
}

const isStoredError: Shape<unknown> = writableWith<StoredError>({
  name: aString,
  message: aString,
  code: optional(aString),
  stack: optional(aString),
  cause: optional((value): value is unknown => isStoredError(value)),
});

/** Stored beside a dead letter's bytes. */
interface LetterNote extends Pick<DeadLetter, "reason" | "error" | "attempts" | "failedAt"> {
  type: string;
  tried: boolean;
  /** The token that its key is parked by. */
  parks?: string | undefined;
  /** That token, once a reset has had the key read again. A replay then comes late, since the event may have run. */
  parkedOnce?: string | undefined;
  external?: (ExternalNote & { key: string | undefined; source: string }) | undefined;
}

const LETTER_CHECKS: FieldShapes<LetterNote> = {
  reason: aString,
  error: isStoredError,
  attempts: aCount,
  failedAt: where(aString, (text) => !Number.isNaN(Date.parse(text))),
  type: aString,
  tried: aFlag,
  parks: aString,
  parkedOnce: aString,
  external: writableWith({ ...EXTERNAL_CHECKS, key: optional(aString), source: aString }),
};

/** Cuts text by the room that it takes in a note, so that the parts together stay within `MAX_NOTE_SIZE`. */
function clip(text: string, room: number): string {
  let clipped = text.slice(0, room);
  while (writeNote([clipped]).length > room + 4) clipped = clipped.slice(0, Math.floor(clipped.length * 0.9));
  return clipped.length < text.length ? `${clipped}...` : text;
}

function summaryOf(thrown: unknown, room: number): StoredError {
  const { name, code }: { name?: unknown; code?: unknown } = isError(thrown) ? thrown : {};
  return {
    name: clip(String(name ?? "Error"), 100),
    message: clip(redact(messageOf(thrown)), room),
    ...(typeof code === "string" && { code: clip(code, 100) }),
  };
}

function storedError(thrown: unknown): StoredError {
  const error = summaryOf(thrown, 4000);
  if (isError(thrown) && typeof thrown.stack === "string") error.stack = clip(redact(thrown.stack), 4000);
  let outer = error;
  for (const cause of causesOf(thrown)) outer = outer.cause = summaryOf(cause, 500);
  return error;
}

export function writeLetterNote(job: Job, { reason, error, attempts }: Failure, now: number, parks?: string): string {
  const { event } = job;
  const external = job.externalNote;
  const note: LetterNote = {
    reason,
    error: storedError(error),
    attempts,
    failedAt: new Date(now).toISOString(),
    type: clip(event.type, 1000),
    tried: job.tried !== "never",
    parks,
    external: external && { ...external, id: event.id, key: event.key, source: event.source },
  };
  return writeNote(note);
}

function eventOf({ id, body }: StoredLetter, { type = "unknown", external }: Partial<LetterNote>): BusEvent {
  if (external) {
    const event = bareEvent({ id: external.id, type, source: external.source, data: plainData(body) });
    return { ...event, key: external.key, metadata: external.metadata };
  }
  return readOrUnreadable(id, type, body);
}

function rejectedNote({ type, source, external, reason, time }: RejectedMessage): LetterNote {
  return {
    reason: "failed",
    error: { name: "Parked", message: reason },
    attempts: 0,
    failedAt: new Date(time).toISOString(),
    type,
    tried: true,
    external: { id: external.id, type, metadata: external.metadata, origin: external.origin(), key: undefined, source },
  };
}

export function readLetter(stored: StoredLetter): { letter: DeadLetter; note: Partial<LetterNote> } {
  const note = stored.rejected ? rejectedNote(stored.rejected) : readFields(stored.note, LETTER_CHECKS);
  const letter: DeadLetter = {
    id: stored.id,
    event: eventOf(stored, note),
    body: Buffer.from(stored.body),
    reason: note.reason ?? "unreadable",
    error: note.error ?? { name: "Error", message: "Other software stored this letter." },
    attempts: note.attempts ?? 0,
    failedAt: note.failedAt ?? new Date(0).toISOString(),
    parked: note.parks !== undefined,
    behind: 0,
  };
  return { letter, note };
}

export function parkTokenOf({ note }: StoredLetter): string | undefined {
  return readFields<Pick<LetterNote, "parks">>(note, { parks: aString }).parks;
}

/** The note for a letter whose key a reset has freed. */
export function freedNote(stored: StoredLetter, isReadAgain: boolean): string {
  const { parks, ...note } = readLetter(stored).note;
  return writeNote({ ...note, parkedOnce: isReadAgain ? parks : undefined });
}

/** What is sent to a group, by its key's route, when one of its letters is taken. */
export interface Release {
  readonly type: string;
  readonly key: string | undefined;
  readonly note: string;
  readonly body: Body;
}

export function replayOf(stored: StoredLetter): Release {
  const { letter, note } = readLetter(stored);
  const { type, key } = letter.event;
  const replay: Note = {
    replayed: true,
    tried: note.tried,
    external: note.external,
    releases: note.parks ?? note.parkedOnce,
  };
  return { type: routableType(type), key, note: writeNote(replay), body: stored.body };
}

/** Its body is no envelope, so that a release that knows nothing of parking cannot take it for the event. */
export function dropOf(key: string | undefined, token: string): Release {
  const drop: Note = { releases: token, drops: true };
  return { type: "lanebus.dropped", key, note: writeNote(drop), body: "A dead letter that parked a key was dropped." };
}
