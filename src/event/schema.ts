import { isDeepStrictEqual } from "node:util";
import type { StandardSchemaV1 } from "@standard-schema/spec";
import { LanebusError } from "../errors.ts";
import { type Awaitable, andThen, isThenable } from "../support/async.ts";
import { explain } from "../support/describe.ts";
import type { EventDefinition } from "./define.ts";
import { formatPath, isPlain, snapshot, toJson } from "./json.ts";

export interface EncodedData {
  readonly value: unknown;
  readonly json: string | undefined;
}

const MAX_ISSUES_SHOWN = 5;

function listIssues(issues: readonly StandardSchemaV1.Issue[]): string {
  const lines = issues.slice(0, MAX_ISSUES_SHOWN).map(({ path = [], message }) => {
    const keys = Array.from(path, (step) => (typeof step === "object" ? step.key : step));
    return `${formatPath("data", keys)}: ${message}`;
  });
  if (issues.length > lines.length) lines.push(`and ${issues.length - lines.length} more`);
  return lines.join("; ");
}

export function schemaMismatch(type: string, issues: readonly StandardSchemaV1.Issue[]): LanebusError {
  return new LanebusError(
    "INVALID_DATA",
    `The data of "${type}" does not fit its schema (${listIssues(issues)}). Correct the data or the schema.`,
    { cause: issues },
  );
}

/** Deep equality where a missing property equals an undefined one. `sameInstance` judges all that is not plain. */
function isSame(a: unknown, b: unknown, sameInstance: (a: object, b: object) => boolean): boolean {
  if (typeof a !== "object" || typeof b !== "object" || a === null || b === null) return a === b;
  if (Array.isArray(a) && Array.isArray(b)) {
    return a.length === b.length && a.every((item, index) => isSame(item, b[index], sameInstance));
  }
  if (!isPlain(a) || !isPlain(b)) return sameInstance(a, b);
  for (const key in a) if (!isSame(a[key], b[key], sameInstance)) return false;
  for (const key in b) if (b[key] !== undefined && a[key] === undefined) return false;
  return true;
}

const never = (): boolean => false;

function checkRoundTrip(schema: StandardSchemaV1, type: string, encoded: EncodedData): Awaitable<EncodedData> {
  const received: unknown = encoded.json === undefined ? undefined : JSON.parse(encoded.json);
  return andThen(schema["~standard"].validate(received), (result) => {
    if (!result.issues && isSame(encoded.value, result.value, isDeepStrictEqual)) return encoded;
    const detail = result.issues ? listIssues(result.issues) : "the schema changes it again";
    throw new LanebusError(
      "INVALID_DATA",
      `Handlers of "${type}" would not get this data back through JSON and the schema (${detail}). Make the schema accept its own output as JSON: coerce dates, as z.coerce.date() does, and move one-way transforms into the handler.`,
    );
  });
}

/** Validates a publisher's data and turns it into JSON; in the same tick, unless the schema is asynchronous. */
export function encodeData(definition: EventDefinition, input: unknown): Awaitable<EncodedData> {
  try {
    const encoded = encode(definition, input);
    return isThenable(encoded) ? encoded.then(undefined, refuse.bind(undefined, definition)) : encoded;
  } catch (cause) {
    return refuse(definition, cause);
  }
}

function refuse({ type }: EventDefinition, cause: unknown): never {
  if (cause instanceof LanebusError) throw cause;
  throw new LanebusError(
    "INVALID_DATA",
    `The schema of "${type}", or a getter or toJSON in its data, threw: ${explain(cause)}. Correct the data or that code.`,
    { cause },
  );
}

function encode({ type, schema }: EventDefinition, data: unknown): Awaitable<EncodedData> {
  if (!schema) return { value: data, json: toJson(data, "data", type) };
  // Nothing tells beforehand whether the schema will read it after the call has returned.
  const input = snapshot(data);
  return andThen(schema["~standard"].validate(input), (result) => {
    if (result.issues) throw schemaMismatch(type, result.issues);
    const encoded = { value: result.value, json: toJson(result.value, "data", type) };
    // Plain data that the schema has just left alone will be left alone again.
    return isSame(result.value, input, never) ? encoded : checkRoundTrip(schema, type, encoded);
  });
}
