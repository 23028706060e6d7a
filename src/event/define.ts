import type { StandardSchemaV1 } from "@standard-schema/spec";
import { LanebusError } from "../errors.ts";
import { describe } from "../support/describe.ts";
import {
  aFunction,
  checkOptions,
  checkValue,
  integerFrom,
  invalidOption,
  isRecord,
  type Rule,
  type Rules,
  rule,
} from "../support/options.ts";
import type { Jsonified } from "./json.ts";
import { checkType, isType } from "./names.ts";

/** From the data of one revision, as JSON gave it, to that of the next. */
// biome-ignore lint/suspicious/noExplicitAny: the old shape has no type left, unless its author writes one
export type Upcaster = (old: any) => unknown;

export interface EventOptions<Data> {
  /** The entity that the event is about. Events with one key are handled one at a time, in publish order. */
  key?: (data: Data) => string | number;
  /** The entity's version after this event: an integer. */
  version?: (data: Data) => number;
  /** Of the data's shape. Default 1. An event of a higher one waits for an instance that knows it. */
  revision?: number;
  /** By the revision that each takes. Older events pass through them in turn, and then meet the schema. */
  upcast?: Readonly<Record<number, Upcaster>>;
}

/** An event type. `publish` takes an `Input`, and handlers get a `Data`. */
export interface EventDefinition<Input = unknown, Data = unknown> extends Readonly<EventOptions<never>> {
  readonly type: string;
  readonly schema?: StandardSchemaV1;
  /** Carries the types; never set. */
  readonly "~types"?: { readonly input: Input; readonly data: Data };
}

/** What `publish` takes for an event. */
export type InputOf<Event extends EventDefinition> = NonNullable<Event["~types"]>["input"];
/** What a handler of an event gets. */
export type DataOf<Event extends EventDefinition> = NonNullable<Event["~types"]>["data"];

type AnyOptions = EventOptions<never> & { schema?: StandardSchemaV1 };

export const aSchema: Rule = rule(
  "a Standard Schema, such as one from zod, Valibot or ArkType",
  (value) => typeof (value as StandardSchemaV1 | null)?.["~standard"]?.validate === "function",
);

const RULES: Rules<AnyOptions> = {
  schema: aSchema,
  key: aFunction,
  version: aFunction,
  revision: integerFrom(1),
  upcast: rule(
    "an object of functions by revision, such as { 1: (old) => next }",
    (value) => isRecord(value) && !(Symbol.iterator in value),
  ),
};

/** The oldest revisions may be left out, once no such event is left. A hole could only be a mistake. */
function checkUpcasters(type: string, { revision = 1, upcast = {} }: AnyOptions): void {
  const names = Object.keys(upcast);
  const oldest = revision - names.length;
  if (oldest < 1 || names.some((name, index) => name !== String(oldest + index))) {
    const needed = Number(names.at(-1)) + 1;
    const advice = needed > revision ? `Set "revision" to ${needed}, or name` : "Name";
    throw invalidOption(
      `"${type}" is at revision ${revision}, but has upcasters from ${names.join(", ")}. ${advice} each by the revision that it takes, with none missing up to the one before "revision".`,
    );
  }
  for (const [name, step] of Object.entries(upcast)) checkValue(`upcast[${name}] of "${type}"`, step, aFunction);
}

/** Marks a definition whose type has been checked, which spares `publish` the work. */
const CHECKED = Symbol("checked");

export const anEvent: Rule = rule(
  "an event from defineEvent()",
  (value) => isRecord(value) && (CHECKED in value || isType(value.type)),
);

export function defineEvent<Schema extends StandardSchemaV1>(
  type: string,
  options: { schema: Schema } & EventOptions<StandardSchemaV1.InferOutput<Schema>>,
): EventDefinition<StandardSchemaV1.InferInput<Schema>, StandardSchemaV1.InferOutput<Schema>>;
export function defineEvent<Data = unknown>(
  type: string,
  options?: EventOptions<Data>,
): EventDefinition<Data, Jsonified<Data>>;
export function defineEvent(type: string, options: AnyOptions = {}): EventDefinition {
  checkType(type);
  checkOptions(`defineEvent("${type}")`, options, RULES);
  checkUpcasters(type, options);
  const { schema, key, version, revision, upcast } = options;
  const definition = { type, schema, key, version, revision, upcast: upcast && Object.freeze({ ...upcast }) };
  return Object.freeze(Object.defineProperty(definition, CHECKED, {}));
}

export function revisionOf({ revision = 1 }: EventDefinition): number {
  return revision;
}

/** Calls the definition's `key` or `version` function. */
export function derive(definition: EventDefinition, field: "key" | "version", data: unknown): unknown {
  try {
    return definition[field]?.(data as never);
  } catch (cause) {
    throw new LanebusError(
      field === "key" ? "INVALID_KEY" : "INVALID_DATA",
      `The ${field} function of "${definition.type}" threw. Check that the data has the fields that it reads.`,
      { cause },
    );
  }
}

export function versionOf(definition: EventDefinition, data: unknown): number | undefined {
  if (!definition.version) return undefined;
  const version = derive(definition, "version", data);
  if (Number.isSafeInteger(version)) return version as number;
  throw new LanebusError(
    "INVALID_DATA",
    `The version of "${definition.type}" is ${describe(version)}. Its version function must return an integer.`,
  );
}
