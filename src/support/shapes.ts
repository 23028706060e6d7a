/** Tests for what is read back from a broker, since other software can write there too. */

import { isRecord } from "./options.ts";
import { isWritable } from "./showable.ts";

export type Shape<Value> = (value: unknown) => value is Value;

export const aString: Shape<string> = (value) => typeof value === "string";
export const aFlag: Shape<boolean> = (value) => typeof value === "boolean";
export const aNumber: Shape<number> = (value): value is number => Number.isFinite(value);
/** Or a position. */
export const aCount: Shape<number> = (value): value is number => Number.isSafeInteger(value) && (value as number) >= 0;

export function among<const Value>(...choices: Value[]): Shape<Value> {
  return (value): value is Value => choices.includes(value as Value);
}

export function or<First, Second>(first: Shape<First>, second: Shape<Second>): Shape<First | Second> {
  return (value) => first(value) || second(value);
}

export function optional<Value>(shape: Shape<Value>): Shape<Value | undefined> {
  return or(among(undefined), shape);
}

export function listOf<Item>(item: Shape<Item>): Shape<Item[]> {
  return (value): value is Item[] => Array.isArray(value) && value.every(item);
}

/** Other fields may be there too, as a later release could add them. */
export function objectWith<Value>(fields: { [Name in keyof Required<Value>]: Shape<Value[Name]> }): Shape<Value> {
  const tests: [string, Shape<unknown>][] = Object.entries(fields);
  return (value): value is Value => isRecord(value) && tests.every(([name, fits]) => fits(value[name]));
}

export function where<Value>(shape: Shape<Value>, holds: (value: Value) => boolean): Shape<Value> {
  return (value): value is Value => shape(value) && holds(value);
}

export type FieldShapes<Value> = { readonly [Name in keyof Value]-?: Shape<unknown> };

/** For an object that will be written again, with any fields that a later release has added. */
export function writableWith<Value>(fields: FieldShapes<Value>): Shape<unknown> {
  // Depth comes first, since a shape may be recursive.
  return where(where(isRecord, isWritable), objectWith<Record<string, unknown>>(fields));
}
