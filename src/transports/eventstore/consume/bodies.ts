import { LanebusError } from "../../../errors.ts";
import { describe } from "../../../support/describe.ts";
import type { Streams } from "../storage/streams.ts";
import { type EventStoreEntry, type FeedEntry, isEvent, LINK_TYPE, parkingOf } from "./entry.ts";

const PARALLEL_FETCHES = 16;

/** A feed leaves out a body that is not JSON, and puts U+FFFD for bytes that are not UTF-8. */
function lacksBytes({ data }: EventStoreEntry): boolean {
  return data === undefined || data.includes("\uFFFD");
}

/** An event that the server has parked comes through a link in the parked stream. */
function isParked({ positionStreamId: stream }: EventStoreEntry, source: string): boolean {
  return stream !== source && stream.endsWith("-parked");
}

/** Reads a parked event where it first came, so that `raw` is the same on a replay. */
async function atSource(streams: Streams, source: string, parked: EventStoreEntry): Promise<FeedEntry | undefined> {
  if (parked.streamId === source) return streams.event(source, parked.eventNumber);
  // The server leaves out a 0. For an event that it has parked twice, it gives a number in the parked stream.
  const entry = await streams.event(source, Number(parkingOf(parked).subscriptionEventNumber) || 0);
  return isEvent(entry) && entry.eventId === parked.eventId ? entry : parked;
}

async function complete(
  streams: Streams,
  source: string,
  entry: EventStoreEntry,
): Promise<EventStoreEntry | undefined> {
  let event: FeedEntry | undefined = entry;
  if (isParked(entry, source)) event = await atSource(streams, source, entry);
  else if (entry.eventType === LINK_TYPE) event = await streams.event(source, entry.positionEventNumber);
  if (!isEvent(event)) return undefined;
  if (!lacksBytes(event)) return event;
  // The event is asked for where it was read, since the name of a link's target may fit no URL.
  const bytes = await streams.bytes(event.positionStreamId, event.positionEventNumber);
  return bytes && { ...event, bytes };
}

/** Resolves links, and fetches the bodies that the feed left out. An event that is gone comes back undefined. */
export async function withBodies(
  streams: Streams,
  source: string,
  entries: readonly FeedEntry[],
): Promise<(EventStoreEntry | undefined)[]> {
  const events = entries.map((entry) => (isEvent(entry) ? entry : undefined));
  const lacking = [...events.keys()].filter((index) => {
    const event = events[index];
    return event && (isParked(event, source) || event.eventType === LINK_TYPE || lacksBytes(event));
  });
  while (lacking.length > 0) {
    const fetches = lacking.splice(0, PARALLEL_FETCHES).map(async (index) => {
      events[index] = await complete(streams, source, events[index] as EventStoreEntry);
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
