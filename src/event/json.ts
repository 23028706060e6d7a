import { LanebusError } from "../errors.ts";

/** What is left of a `T` after JSON: a Date, for one, is a string. */
export type Jsonified<T> = unknown extends T
  ? T
  : T extends { toJSON(): infer Json }
    ? Json
    : T extends string | number | boolean
      ? T
      : T extends object
        ? { [Key in keyof T]: Jsonified<T[Key]> }
        : T;

const MAX_DEPTH = 100;

interface Flaw {
  readonly found: string;
  readonly remedy: string;
  /** From the flaw outward. */
  readonly path: (string | number)[];
  readonly owners: unknown[];
}

function flaw(found: string, remedy: string): Flaw {
  return { found, remedy, path: [], owners: [] };
}

const TOO_DEEP = `nested more than ${MAX_DEPTH} levels deep`;

function findFlaw(value: unknown, depth: number): Flaw | undefined {
  switch (typeof value) {
    case "string":
    case "boolean":
    case "undefined":
      return undefined;
    case "number":
      return Number.isFinite(value) ? undefined : flaw(String(value), "Use null or a string.");
    case "bigint":
      return flaw("a BigInt", "Send it as a string.");
    case "object":
      return value === null ? undefined : findFlawInObject(value, depth);
    default:
      return flaw(`a ${typeof value}`, "Leave it out.");
  }
}

function findFlawInObject(original: object, depth: number): Flaw | undefined {
  let value = original as Record<string, unknown>;
  if (typeof value.toJSON === "function") {
    if (original instanceof Date && Number.isNaN(original.getTime())) return flaw("an invalid Date", "Use null.");
    const json: unknown = value.toJSON();
    if (typeof json !== "object" || json === null) return findFlaw(json, depth);
    value = json as Record<string, unknown>;
  }
  if (depth >= MAX_DEPTH) return flaw(TOO_DEEP, "Flatten it.");
  if (Array.isArray(value)) {
    for (let index = 0; index < value.length; index++) {
      const item: unknown = value[index];
      const found = item === undefined ? flaw("undefined in an array", "Use null.") : findFlaw(item, depth + 1);
      if (found) return within(found, original, index);
    }
    return undefined;
  }
  if (value.constructor !== Object) {
    const kind = kindOf(value);
    if (kind !== "Object") return flaw(`a ${kind}`, "Turn it into an array, a plain object or a string.");
  }
  for (const key of Object.keys(value)) {
    const found = findFlaw(value[key], depth + 1);
    if (found) return within(found, original, key);
  }
  return undefined;
}

function kindOf(value: object): string {
  return Object.prototype.toString.call(value).slice("[object ".length, -1);
}

function within(found: Flaw, owner: object, step: string | number): Flaw {
  found.path.push(step);
  found.owners.push(owner);
  return found;
}

/**
 * Copies plain objects, arrays and dates, so that a caller may go on changing its own. Other objects are shared, unless
 * `asJson` has them copied as JSON would see them. So is all of a value that is too deep for JSON, as a cycle is.
 */
export function snapshot<T>(value: T, asJson = false): T {
  const copied = copy(value, 0, asJson);
  return copied === TOO_DEEP_TO_COPY ? value : (copied as T);
}

const TOO_DEEP_TO_COPY = Symbol();

function copy(value: unknown, depth: number, asJson: boolean): unknown {
  if (typeof value !== "object" || value === null) return value;
  if (depth > MAX_DEPTH) return TOO_DEEP_TO_COPY;
  if (value instanceof Date) return new Date(value.getTime());
  const isArray = Array.isArray(value);
  if (asJson && "toJSON" in value && typeof value.toJSON === "function") return copy(value.toJSON(), depth + 1, true);
  if (!isArray && !isPlain(value) && !(asJson && kindOf(value) === "Object")) return value;
  const members = (isArray ? value.slice() : { ...value }) as Record<PropertyKey, unknown>;
  for (const key of isArray ? value.keys() : Object.keys(members)) {
    if (typeof members[key] !== "object") continue;
    members[key] = copy(members[key], depth + 1, asJson);
    if (members[key] === TOO_DEEP_TO_COPY) return TOO_DEEP_TO_COPY;
  }
  return members;
}

export function isPlain(value: object): value is Record<string, unknown> {
  const prototype: unknown = Object.getPrototypeOf(value);
  return prototype === Object.prototype || prototype === null;
}

export function formatPath(root: string, path: readonly PropertyKey[]): string {
  const step = (key: PropertyKey): string =>
    typeof key === "string" && /^[A-Za-z_$][\w$]*$/.test(key) ? `.${key}` : `[${JSON.stringify(key)}]`;
  return root + path.map(step).join("");
}

function explain({ found, remedy, path, owners }: Flaw, root: string): string {
  path.reverse();
  owners.reverse();
  // A cycle shows itself as too much depth, which keeps the search for one off the common path.
  const cycleAt = found === TOO_DEEP ? owners.findIndex((owner, index) => owners.indexOf(owner) < index) : -1;
  if (cycleAt >= 0) return `${formatPath(root, path.slice(0, cycleAt))} is a cycle. Send an id in its place.`;
  return `${formatPath(root, path)} is ${found}. ${remedy}`;
}

/** JSON text, or an error for whatever JSON would silently change. Undefined stays undefined. */
export function toJson(value: unknown, root: "data" | "metadata", type: string): string | undefined {
  const found = findFlaw(value, 0);
  if (found) throw new LanebusError("INVALID_DATA", `"${type}" cannot travel as JSON: ${explain(found, root)}`);
  return JSON.stringify(value);
}
