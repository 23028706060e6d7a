import { LanebusError } from "../../../errors.ts";
import { describe } from "../../../support/describe.ts";
import type { Streams } from "../storage/streams.ts";
import { type EventStoreEntry, type FeedEntry, isEvent, LINK_TYPE } from "./entry.ts";

const PARALLEL_FETCHES = 16;

/** A feed leaves out a body that is not JSON, and puts U+FFFD for bytes that are not UTF-8. */
function lacksBytes({ data }: EventStoreEntry): boolean {
  return data === undefined || data.includes("\uFFFD");
}

async function complete(streams: Streams, entry: EventStoreEntry): Promise<EventStoreEntry | undefined> {
  // The event is asked for where it was read, since the name of a link's target may fit no URL.
  const { positionStreamId: stream, positionEventNumber: number } = entry;
  const event = entry.eventType === LINK_TYPE ? await streams.event(stream, number) : entry;
  if (!isEvent(event)) return undefined;
  if (!lacksBytes(event)) return event;
  const bytes = await streams.bytes(stream, number);
  return bytes && { ...event, bytes };
}

/** Resolves links, and fetches the bodies that the feed left out. An event that is gone comes back undefined. */
export async function withBodies(
  streams: Streams,
  entries: readonly FeedEntry[],
): Promise<(EventStoreEntry | undefined)[]> {
  const events = entries.map((entry) => (isEvent(entry) ? entry : undefined));
  const lacking = [...events.keys()].filter((index) => {
    const event = events[index];
    return event && (event.eventType === LINK_TYPE || lacksBytes(event));
  });
  while (lacking.length > 0) {
    const fetches = lacking.splice(0, PARALLEL_FETCHES).map(async (index) => {
      events[index] = await complete(streams, events[index] as EventStoreEntry);
    });
    await Promise.all(fetches);
  }
  return events;
}

export function eventsGone(stream: string, count: number, first: string): LanebusError {
  return new LanebusError(
    "RESOURCE_LOST",
    `Skipped ${count} of the events in ${describe(stream)}, from ${describe(first)} on: they were deleted or had expired. Nothing needs doing if that was meant.`,
  );
}
