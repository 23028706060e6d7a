import { types } from "node:util";
import { LanebusError } from "../errors.ts";
import { describe } from "./describe.ts";

export interface Rule {
  readonly expected: string;
  /** A value that fails is not quoted. */
  readonly isSecret?: boolean;
  accepts(value: unknown): boolean;
}

/** One rule for each option, so that a new option cannot be left unchecked. */
export type Rules<Options> = { readonly [Name in keyof Options]-?: Rule };

export function rule(expected: string, accepts: (value: unknown) => boolean): Rule {
  return { expected, accepts };
}

export function isRecord(value: unknown): value is Record<string, unknown> {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

export const aBoolean: Rule = rule("true or false", (value) => typeof value === "boolean");
export const aFunction: Rule = rule("a function", (value) => typeof value === "function");
export const anObject: Rule = rule("an object", isRecord);
export const aSignal: Rule = rule("an AbortSignal", (value) => value instanceof AbortSignal);
export const someText: Rule = rule("a non-empty string", (value) => typeof value === "string" && value !== "");
export const anInteger: Rule = rule("an integer", Number.isSafeInteger);

export function integerFrom(min: number, max?: number): Rule {
  return rule(
    max === undefined ? `an integer of ${min} or more` : `an integer from ${min} to ${max}`,
    (value) => Number.isSafeInteger(value) && (value as number) >= min && (value as number) <= (max ?? Infinity),
  );
}

const HUNDRED_YEARS = 100 * 365 * 86_400_000;

export function durationFrom(min: number): Rule {
  return rule(
    `a number of milliseconds from ${min} to 100 years`,
    (value) => typeof value === "number" && value >= min && value <= HUNDRED_YEARS,
  );
}

export const aDate: Rule = rule(
  "a Date, up to 100 years ahead",
  (value) => types.isDate(value) && value.getTime() - Date.now() <= HUNDRED_YEARS,
);

export function oneOf(...choices: readonly unknown[]): Rule {
  return rule(choices.map(describe).join(" or "), (value) => choices.includes(value));
}

export function either(first: Rule, second: Rule): Rule {
  return rule(`${first.expected}, or ${second.expected}`, (value) => first.accepts(value) || second.accepts(value));
}

/** For an option that holds a secret, or that a secret could be given to by mistake. */
export function secret(plain: Rule): Rule {
  return { ...plain, isSecret: true };
}

export function invalidOption(message: string): LanebusError {
  return new LanebusError("INVALID_OPTION", message);
}

export function checkValue(name: string, value: unknown, { accepts, expected, isSecret }: Rule): void {
  if (accepts(value)) return;
  throw invalidOption(`${name} must be ${expected}${isSecret ? "" : `, but is ${describe(value)}`}.`);
}

/** Refuses unknown options and nonsensical values. An undefined value counts as not set. */
export function checkOptions<Options>(owner: string, options: Options, rules: Rules<Options>): void {
  checkValue(`The options of ${owner}`, options, anObject);
  // It would pass for options with a password and no address, and that password would go to the default address.
  if (options instanceof URL) throw invalidOption(`${owner} takes a URL as a string. Pass url.href.`);
  for (const [name, value] of Object.entries(options as object)) {
    if (!Object.hasOwn(rules, name)) {
      throw invalidOption(`${owner} has no option ${describe(name)}. It takes: ${Object.keys(rules).join(", ")}.`);
    }
    if (value !== undefined) checkValue(`"${name}" of ${owner}`, value, rules[name as keyof Options]);
  }
}
