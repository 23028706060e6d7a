import { LanebusError } from "../errors.ts";
import { describe } from "../support/describe.ts";
import { isPattern, isWords, MAX_TYPE_LENGTH } from "./grammar.ts";

const MAX_NAME_LENGTH = 64;
const MAX_KEY_BYTES = 1024;

function invalidName(what: string, value: unknown, maxLength: number, more = ""): LanebusError {
  return new LanebusError(
    "INVALID_NAME",
    `${describe(value)} is not a valid ${what}. Use dot-separated words of letters, digits, "_", "-" and ":", up to ${maxLength} characters${more}.`,
  );
}

export function isType(value: unknown): value is string {
  return isWords(value, MAX_TYPE_LENGTH);
}

export function checkType(type: unknown): void {
  if (!isType(type)) throw invalidName("event type", type, MAX_TYPE_LENGTH);
}

export function checkName(what: "group name" | "namespace" | "timer name" | "schedule name", name: unknown): void {
  if (!isWords(name, MAX_NAME_LENGTH)) throw invalidName(what, name, MAX_NAME_LENGTH);
}

export function checkPattern(pattern: unknown): void {
  if (isPattern(pattern)) return;
  throw invalidName("event pattern", pattern, MAX_TYPE_LENGTH, `; "*" may stand alone, or last after "." or ":"`);
}

/** The text form of a key, which is what orders events: 7 and "7" are one key. */
export function toKey(key: unknown, type: string): string {
  const text = typeof key === "number" && Number.isFinite(key) ? String(key) : key;
  if (typeof text !== "string" || text === "") {
    throw new LanebusError(
      "INVALID_KEY",
      `The key of "${type}" is ${describe(key)}. Give a non-empty string or a finite number.`,
    );
  }
  if (text.length * 3 > MAX_KEY_BYTES && Buffer.byteLength(text) > MAX_KEY_BYTES) {
    throw new LanebusError(
      "INVALID_KEY",
      `The key of "${type}" is ${Buffer.byteLength(text)} bytes; the limit is ${MAX_KEY_BYTES}. Use a shorter id, or a hash of it.`,
    );
  }
  return text;
}

/** The type to append an event under when it goes back to its group: other software's types may fit no broker. */
export function routableType(type: string): string {
  return isType(type) ? type : "unknown";
}

const TIMER_PREFIX = "lanebus.timer.";

/** The type of the event that a saga's timer travels as. */
export function timerType(name: string): string {
  return TIMER_PREFIX + name;
}

export function timerNameOf(type: string): string | undefined {
  return type.startsWith(TIMER_PREFIX) ? type.slice(TIMER_PREFIX.length) : undefined;
}
