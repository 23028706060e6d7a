import { isRecord } from "./options.ts";

/** `{ type: "Buffer", data }` is what a Buffer gives `JSON.stringify`. The other tags follow it. */
const READERS = new Map<unknown, (data: never[]) => unknown>([
  ["Buffer", (bytes) => Buffer.from(bytes)],
  ["Number", ([text]) => Number(text)],
  ["Object", Object.fromEntries],
]);

function isTagged(value: unknown): value is { type: string; data: never[] } {
  return isRecord(value) && READERS.has(value.type) && Array.isArray(value.data);
}

function tag(this: Record<string, unknown>, name: string, value: unknown): unknown {
  if (Object.is(value, -0)) return { type: "Number", data: ["-0"] };
  if (typeof value === "number" && !Number.isFinite(value)) return { type: "Number", data: [String(value)] };
  return isTagged(this[name]) ? { type: "Object", data: Object.entries(value as object) } : value;
}

/** JSON that also keeps what a message's headers can hold: bytes, NaN, the infinities and -0. */
export function stringifyLossless(value: unknown): string {
  return JSON.stringify(value, tag);
}

export function parseLossless(text: string): unknown {
  if (!/\{"type":"(?:Buffer|Number|Object)"/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value: unknown) => (isTagged(value) ? READERS.get(value.type)?.(value.data) : value));
}
