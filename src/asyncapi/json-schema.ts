import type { StandardJSONSchemaV1 } from "@standard-schema/spec";
import type { EventDefinition } from "../index.ts";
import { isRecord } from "../support/options.ts";

export type JsonSchema = Record<string, unknown>;

/** Keywords whose values are data, where a `$ref` is only text. */
const LITERALS = new Set(["const", "default", "enum", "examples"]);
/** Keywords whose keys are the user's own names. */
const MAPS = new Set(["properties", "patternProperties", "definitions", "$defs", "dependencies"]);

/** zod throws on what JSON Schema cannot say, and so would lose a whole event over one date. */
const ZOD_OPTIONS = {
  unrepresentable: "any",
  override({
    zodSchema,
    jsonSchema,
  }: {
    zodSchema: { _zod: { def: { type: string } } };
    jsonSchema: JsonSchema;
  }): void {
    if (zodSchema._zod.def.type === "date") Object.assign(jsonSchema, { type: "string", format: "date-time" });
  },
};

/** A schema's references to its own parts start from its root, which is now at `base` in a larger document. */
function rebase(node: unknown, base: string, isMap = false): unknown {
  if (Array.isArray(node)) return node.map((item) => rebase(item, base));
  if (!isRecord(node)) return node;
  const entries = Object.entries(node).map(([name, value]) => {
    if (isMap) return [name, rebase(value, base)];
    if (name === "$ref" && typeof value === "string") return [name, value.replace(/^#(?=\/|$)/, base)];
    return [name, LITERALS.has(name) ? value : rebase(value, base, MAPS.has(name))];
  });
  return Object.fromEntries(entries);
}

/** The schema of an event's data, to be put at `base`. Undefined if its library gives none. */
export function dataSchemaOf({ schema }: EventDefinition, base: string): JsonSchema | undefined {
  const standard = schema?.["~standard"] as Partial<StandardJSONSchemaV1.Props> | undefined;
  const options = { target: "draft-07", ...(standard?.vendor === "zod" && { libraryOptions: ZOD_OPTIONS }) };
  try {
    // The input, since that is what a consumer will accept from the wire.
    const converted = standard?.jsonSchema?.input(options);
    if (!converted) return undefined;
    const { $schema: _dialect, $id: _id, ...rest } = converted;
    return rebase(rest, base) as JsonSchema;
  } catch {
    // The standard's way of saying that a schema has no JSON Schema.
    return undefined;
  }
}
