import { LanebusError } from "../errors.ts";
import { messageOf } from "../support/describe.ts";
import { readJson } from "../support/exact-json.ts";
import { isRecord } from "../support/options.ts";
import { ESCAPED, escapeAttribute, escapeInJson, isAllowed, unescapeAttribute } from "./attributes.ts";
import { toJson } from "./json.ts";

export type Metadata = Record<string, unknown>;

/** An event as hooks, filters, middleware and dead letters see it. */
export interface BusEvent<Data = unknown> {
  id: string;
  type: string;
  key: string | undefined;
  version: number | undefined;
  /** Of the shape that `data` has: as it was published, or the definition's once it has been upcast. */
  revision: number;
  data: Data;
  metadata: Metadata;
  /** When it was published, by the publisher's clock, in ISO 8601. */
  time: string | undefined;
  /** The publisher's `service`. */
  source: string;
  /** The id of the event that began this chain: its own, if it is the first. */
  correlationId: string;
  /** The id of the event whose handler published it. */
  causationId: string | undefined;
  /** The `ttl` that it was published with. */
  ttl: number | undefined;
  /** W3C trace context. */
  traceparent: string | undefined;
}

function member(name: string, value: string | number | undefined): string {
  return value === undefined ? "" : `,"${name}":${JSON.stringify(String(value))}`;
}

function metadataText({ metadata, type }: BusEvent): string | undefined {
  for (const _ in metadata) return escapeInJson(toJson(metadata, "metadata", type) ?? "{}");
  return undefined;
}

/** The fields that hold users' text, by their attributes' names. */
const FREE_TEXT = {
  id: "id",
  partitionkey: "key",
  correlationid: "correlationId",
  causationid: "causationId",
  traceparent: "traceparent",
} as const;

/** As `writeEnvelope`, but valid CloudEvents whatever the key and the ids hold. 0.1.0 would read those as escaped. */
export function writeEscapedEnvelope(event: BusEvent, dataJson: string | undefined): string {
  const unfit = Object.entries(FREE_TEXT).filter(([, field]) => !isAllowed(String(event[field])));
  if (unfit.length === 0) return writeEnvelope(event, dataJson);
  const escaped = { ...event };
  for (const [, field] of unfit) escaped[field] = escapeAttribute(String(event[field]));
  const names = unfit
    .flatMap(([name]) => (name === "correlationid" && event.correlationId === event.id ? [] : name))
    .join();
  return `${writeEnvelope(escaped, dataJson).slice(0, -1)}${member(ESCAPED, names)}}`;
}

/**
 * CloudEvents 1.0 structured JSON, around data that is JSON already.
 * Numbers go as strings because a CloudEvents integer has only 32 bits.
 */
export function writeEnvelope(event: BusEvent, dataJson: string | undefined): string {
  return (
    `{"specversion":"1.0","id":${JSON.stringify(event.id)},"type":"${event.type}","source":"${event.source}","time":"${event.time}"` +
    member("partitionkey", event.key) +
    member("entityversion", event.version) +
    member("datarevision", event.revision === 1 ? undefined : event.revision) +
    member("correlationid", event.correlationId === event.id ? undefined : event.correlationId) +
    member("causationid", event.causationId) +
    member("ttl", event.ttl) +
    member("traceparent", event.traceparent) +
    member("metadata", metadataText(event)) +
    (dataJson === undefined ? "}" : `,"data":${dataJson}}`)
  );
}

function text(value: unknown, name: string): string | undefined {
  if (typeof value === "string") return value;
  if (value === undefined || value === null) return undefined;
  throw new Error(`"${name}" is not a string`);
}

function required(value: unknown, name: string): string {
  const found = text(value, name);
  if (!found) throw new Error(`"${name}" is missing`);
  return found;
}

/** `Number` alone would read " " as 0, and "0x10" as 16. */
const DECIMAL = /^-?\d+$/;

function integer(value: unknown, name: string): number | undefined {
  if (value === undefined || value === null) return undefined;
  const number = typeof value === "string" && DECIMAL.test(value) ? Number(value) : value;
  if (!Number.isSafeInteger(number)) throw new Error(`"${name}" is not an integer`);
  return number as number;
}

function readTtl(value: unknown): number | undefined {
  const ttl = integer(value, "ttl");
  if (ttl !== undefined && ttl < 0) throw new Error(`"ttl" is negative`);
  return ttl;
}

export function readRevision(value: unknown, name: string): number {
  const revision = integer(value, name) ?? 1;
  if (revision < 1) throw new Error(`"${name}" is below 1`);
  return revision;
}

/** Node's decoder skips what is not base64, and stops at padding. */
function readBase64(encoded: string): Buffer {
  if (/[^\w+/=\r\n-]|=[\r\n]*[^=\r\n]/.test(encoded)) throw new Error(`"data_base64" is not base64`);
  return Buffer.from(encoded, "base64");
}

function readMetadata(json: string | undefined): Metadata {
  if (json === undefined) return {};
  const metadata = readJson(json);
  if (!isRecord(metadata)) throw new Error(`"metadata" does not hold a JSON object`);
  return metadata;
}

function unescapeIn(wire: Record<string, unknown>): void {
  for (const name of new Set(text(wire[ESCAPED], ESCAPED)?.split(","))) {
    const value = Object.hasOwn(FREE_TEXT, name) ? wire[name] : undefined;
    if (typeof value === "string") wire[name] = unescapeAttribute(value);
  }
}

export function readEnvelope(body: string | Uint8Array): BusEvent {
  try {
    const wire = readJson(body);
    if (!isRecord(wire)) throw new Error("it is not a JSON object");
    if (wire.specversion !== "1.0") throw new Error(`"specversion" is not "1.0"`);
    if (wire[ESCAPED] !== undefined) unescapeIn(wire);
    const id = required(wire.id, "id");
    const base64 = text(wire.data_base64, "data_base64");
    return {
      id,
      type: required(wire.type, "type"),
      key: text(wire.partitionkey, "partitionkey") || undefined,
      version: integer(wire.entityversion, "entityversion"),
      revision: readRevision(wire.datarevision, "datarevision"),
      data: base64 === undefined ? wire.data : readBase64(base64),
      metadata: readMetadata(text(wire.metadata, "metadata")),
      time: text(wire.time, "time"),
      source: required(wire.source, "source"),
      correlationId: text(wire.correlationid, "correlationid") ?? id,
      causationId: text(wire.causationid, "causationid"),
      ttl: readTtl(wire.ttl),
      traceparent: text(wire.traceparent, "traceparent"),
    };
  } catch (cause) {
    throw new LanebusError(
      "UNREADABLE",
      `The message is not a CloudEvents JSON event: ${messageOf(cause)}. Fix its publisher, or read it with an external group.`,
      { cause },
    );
  }
}

/** An event for a message that has no envelope. */
export function bareEvent(fields: Pick<BusEvent, "id" | "type" | "source" | "data">): BusEvent {
  return {
    id: fields.id,
    type: fields.type,
    key: undefined,
    version: undefined,
    revision: 1,
    data: fields.data,
    metadata: {},
    time: undefined,
    source: fields.source,
    correlationId: fields.id,
    causationId: undefined,
    ttl: undefined,
    traceparent: undefined,
  };
}

/** JSON if that is what it is, else the bytes. */
export function plainData(body: string | Uint8Array): unknown {
  try {
    return readJson(body);
  } catch {
    return Buffer.from(body);
  }
}

export function unreadableEvent(id: string, type: string, body: string | Uint8Array): BusEvent {
  return bareEvent({ id, type, source: "unknown", data: Buffer.from(body) });
}

/** The key of an envelope that is unreadable in some other way. Such an event still has its place in the key's order. */
export function salvageKey(body: string | Uint8Array): string | undefined {
  const wire = plainData(body);
  return (isRecord(wire) && typeof wire.partitionkey === "string" && wire.partitionkey) || undefined;
}

/** For showing a stored message, which other software may have written. `id` and `type` stand in for the envelope's. */
export function readOrUnreadable(id: string, type: string, body: string | Uint8Array): BusEvent {
  try {
    return readEnvelope(body);
  } catch {
    return { ...unreadableEvent(id, type, body), key: salvageKey(body) };
  }
}
