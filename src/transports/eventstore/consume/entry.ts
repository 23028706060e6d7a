import type { BusEvent } from "../../../event/envelope.ts";
import type { Body, Delivery, ExternalMessage } from "../../../port/transport.ts";
import { readJson } from "../../../support/exact-json.ts";
import { fieldsOf } from "../../../support/fields.ts";
import { invalidOption } from "../../../support/options.ts";
import { showable } from "../../../support/showable.ts";

/** `ctx.raw`: an entry of the server's feed. For a link, the fields without "position" are those of its target. */
export interface EventStoreEntry {
  eventId: string;
  eventType: string;
  eventNumber: number;
  streamId: string;
  positionEventNumber: number;
  positionStreamId: string;
  isJson: boolean;
  /** In later versions: an operator has overwritten the data with bytes of 0xFF. */
  isRedacted?: boolean;
  /** The event's text, if `isJson`. */
  data?: string;
  /** Added by lanebus when `data` is missing or is not the exact bytes. */
  bytes?: Uint8Array;
  metaData?: string;
  linkMetaData?: string;
  title: string;
  id: string;
  updated: string;
  summary: string;
  links: { uri: string; relation: string }[];
}

/** All that can be counted on in a link whose target is gone, or in an entry that was read without its body. */
type BareEntry = Pick<EventStoreEntry, "title" | "updated" | "links">;

export type FeedEntry = EventStoreEntry | BareEntry;

export const LINK_TYPE = "$>";

/** The number of the `$streamDeleted` that ends a hard-deleted stream: 2^63 - 1, as `JSON.parse` rounds it. */
export const TOMBSTONE: number = 2 ** 63;

export function isTombstone(entry: FeedEntry): boolean {
  return (entry as EventStoreEntry).eventNumber === TOMBSTONE;
}

export function isEvent(entry: FeedEntry | undefined): entry is EventStoreEntry {
  return entry !== undefined && (entry as EventStoreEntry).eventType !== undefined && !isTombstone(entry);
}

export function linkOf({ links }: Pick<BareEntry, "links">, relation: string): string | undefined {
  return links.find((link) => link.relation === relation)?.uri;
}

/** The members of an event that lanebus has written. One that is gone has none. */
export function fieldsIn(entry: FeedEntry | undefined): Record<string, unknown> {
  return fieldsOf(isEvent(entry) ? entry.data : undefined);
}

/** What the server noted when it parked an event. */
export function parkingOf(entry: FeedEntry): Record<string, unknown> {
  return fieldsOf(isEvent(entry) ? entry.linkMetaData : undefined);
}

/** A group's `key` that keeps each aggregate's events in order: the stream that the event was written to. */
export function streamOf(event: Pick<BusEvent, "metadata">): string {
  const stream = event.metadata.$streamId;
  if (typeof stream === "string") return stream;
  throw invalidOption("streamOf() needs an event from Event Store, whose metadata a decode function has not replaced");
}

/** A dead letter's note holds the metadata, and could never be stored with a member that JSON cannot write again. */
function metadataOf({ metaData }: EventStoreEntry): Record<string, unknown> {
  const fields = fieldsOf(metaData, readJson);
  // Each level takes two characters, so a short text needs no search.
  if ((metaData?.length ?? 0) < 1000) return fields;
  return Object.fromEntries(Object.entries(fields).map(([name, value]) => [name, showable(value)]));
}

export function externalOf(entry: EventStoreEntry): ExternalMessage {
  return {
    id: entry.eventId,
    get metadata(): Record<string, unknown> {
      return { ...metadataOf(entry), $streamId: entry.streamId, $eventNumber: entry.eventNumber };
    },
    // The body is stored beside the origin, so `data` and `bytes` only mark that they were there.
    origin: () => JSON.stringify({ ...entry, data: entry.data && "", bytes: entry.bytes && [] }),
  };
}

export function deliveryOf(entry: EventStoreEntry): Delivery {
  return {
    body: entry.bytes ?? entry.data ?? "",
    type: entry.eventType,
    note: undefined,
    time: Date.parse(entry.updated),
    raw: entry,
    external: externalOf(entry),
  };
}

export function reviveEntry(origin: string, body: Body): EventStoreEntry {
  const entry = JSON.parse(origin) as EventStoreEntry;
  if (entry.data !== undefined) entry.data = Buffer.from(body).toString();
  if (entry.bytes) entry.bytes = Buffer.from(body);
  return entry;
}
