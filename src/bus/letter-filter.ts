import { parkTokenOf, readLetter } from "../consume/settle/dead-letter.ts";
import { checkPattern } from "../event/names.ts";
import { matcherOf } from "../event/patterns.ts";
import type { LetterQuery } from "../port/transport.ts";
import { causesOf } from "../support/describe.ts";
import { aBoolean, anInteger, either, type Rules, someText } from "../support/options.ts";

/** A letter must meet every condition that is set. */
export interface LetterFilter {
  /** A type, or a pattern such as "ticket.*". */
  type?: string;
  key?: string | number;
  /** Text in the letter's reason, or in the name, code or message of its error or that error's causes. Case is ignored. */
  error?: string;
  /** Whether the letter parked its key. */
  parked?: boolean;
  /** From `snapshot()`: the letter was there then. */
  asOf?: string;
}

export const FILTER_RULES: Rules<LetterFilter> = {
  type: someText,
  key: either(someText, anInteger),
  error: someText,
  parked: aBoolean,
  asOf: someText,
};

export function queryOf(filter: LetterFilter): LetterQuery {
  const { asOf, parked } = filter;
  const test = testOf(filter);
  if (parked === undefined) return { asOf, only: test };
  return { asOf, only: (stored) => (parkTokenOf(stored) !== undefined) === parked && (test?.(stored) ?? true) };
}

function testOf({ type, key, error }: LetterFilter): LetterQuery["only"] {
  if (type === undefined && key === undefined && error === undefined) return undefined;
  if (type !== undefined) checkPattern(type);
  const matches = matcherOf([type ?? "*"]);
  const text = error?.toLowerCase();
  return (stored) => {
    const { event, reason, error } = readLetter(stored).letter;
    if (!matches(event.type) || (key !== undefined && event.key !== String(key))) return false;
    const errors = [error, ...(causesOf(error) as (typeof error)[])];
    const lines = errors.map(({ code = "", name, message }) => `${code}\n${name}: ${message}`);
    return !text || [reason, ...lines].join("\n").toLowerCase().includes(text);
  };
}
