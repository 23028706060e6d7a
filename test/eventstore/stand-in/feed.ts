import { laterEntry } from "./later.ts";
import { encode, type Request } from "./reply.ts";
import { originalOf, type Resolved, type StoredEvent, targetOf } from "./store.ts";

const RICH = ["rich", "body", "tryharder"];

export const author = { name: "EventStore" };

export function updatedOf(event: StoredEvent | undefined) {
  return event ? new Date(event.time).toISOString() : "0001-01-01T00:00:00Z";
}

export function link(uri: string, relation: string) {
  return { uri, relation };
}

function richFields(resolved: Resolved, embed: string) {
  const { event, link } = resolved;
  if (!event || !RICH.includes(embed)) return {};
  const withBody = embed !== "rich";
  const original = originalOf(resolved);
  return {
    eventId: event.id,
    eventType: event.type,
    eventNumber: event.number,
    data: (withBody && event.isJson) || embed === "tryharder" ? event.data.toString() : undefined,
    metaData: (withBody && event.metadata) || undefined,
    linkMetaData: withBody ? link?.metadata : undefined,
    streamId: event.stream,
    isJson: event.isJson,
    isMetaData: withBody && event.metadata !== "",
    isLinkMetaData: withBody && Boolean(link?.metadata),
    positionEventNumber: original.number,
    positionStreamId: original.stream,
  };
}

export function entryOf(resolved: Resolved, { base, query, version }: Request) {
  const original = originalOf(resolved);
  const { stream, number } = resolved.event ?? targetOf(original);
  const id = `${base}/streams/${encode(stream)}/${number}`;
  const embed = query.get("embed")?.toLowerCase() ?? "";
  const entry = Object.assign(richFields(resolved, embed), {
    title: `${number}@${stream}`,
    id,
    updated: updatedOf(resolved.event ?? original),
    author,
    summary: original.type,
    links: [link(id, "edit"), link(id, "alternate")],
  });
  return laterEntry(version, entry, resolved, RICH.includes(embed));
}
