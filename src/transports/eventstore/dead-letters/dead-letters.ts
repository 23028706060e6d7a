import { hasCode, type LanebusError } from "../../../errors.ts";
import { invalidAsOf } from "../../../kit/dead-letters.ts";
import { type RecordKind, readRecord, updateRecord } from "../../../kit/state/state-store.ts";
import type { DeadLetterTable } from "../../../port/driver.ts";
import type { Body, Delivery, LetterQuery, Snapshot, StoredLetter } from "../../../port/transport.ts";
import { aCount, listOf, objectWith, optional, type Shape, where } from "../../../support/shapes.ts";
import type { Session } from "../client/session.ts";
import { withBodies } from "../consume/bodies.ts";
import { externalOf, type FeedEntry, LINK_TYPE, parkingOf } from "../consume/entry.ts";
import type { GroupRecord } from "../state/registry.ts";
import { parkedStream } from "../storage/names.ts";
import { countOutside, type Ranges, skip, union } from "./ranges.ts";

const PAGE_SIZE = 32;

/** "dead" is what lanebus gave up on. The others are what the server parked, of the source and of the replays. */
type ShelfName = "dead" | "parked" | "reparked";

/** Only the start of a stream can be deleted, so letters are removed by listing their numbers. */
type Removed = Partial<Record<ShelfName, Ranges>>;

const someRanges = optional(listOf(where(listOf(aCount), ({ length }) => length === 2)) as Shape<Ranges>);
const REMOVED: RecordKind<Removed> = {
  shape: objectWith<Removed>({ dead: someRanges, parked: someRanges, reparked: someRanges }),
};

interface Shelf {
  readonly name: ShelfName;
  readonly stream: string;
  readonly end: number;
  readonly removed: Ranges;
}

interface Place {
  readonly time: number;
  readonly shelf: string;
  readonly number: number;
}

interface Found extends Place {
  readonly shelf: ShelfName;
  readonly entry: FeedEntry;
}

interface Letter extends StoredLetter {
  readonly place: Found;
}

/** An id holds the time, so that it marks a place among the letters of every shelf. */
function idOf({ time, shelf, number }: Place): string {
  return `${time}-${shelf}-${number}`;
}

function placeOf(id: string): Place | undefined {
  const [, time, shelf, number] = /^(\d{1,15})-([a-z]+)-(\d{1,15})$/.exec(id) ?? [];
  return shelf === undefined ? undefined : { time: Number(time), shelf, number: Number(number) };
}

function compare(a: Place, b: Place): number {
  return a.shelf === b.shelf ? a.number - b.number : a.time - b.time || (a.shelf < b.shelf ? -1 : 1);
}

function found(shelf: ShelfName, number: number, entry: FeedEntry): Found {
  return { shelf, number, entry, time: Date.parse(String(parkingOf(entry).added ?? entry.updated)) || 0 };
}

/** A group's dead letters. The server's `replayParked` is never called: it takes all or none, and can lose an event. */
export class Letters implements DeadLetterTable {
  readonly #session: Session;
  readonly #record: GroupRecord;
  readonly #onHidden: (error: LanebusError) => void;

  /** `onHidden` hears that the user may not read what the server has parked. */
  constructor(session: Session, record: GroupRecord, onHidden: (error: LanebusError) => void) {
    this.#session = session;
    this.#record = record;
    this.#onHidden = onHidden;
  }

  async add(body: Body, note: string, delivery?: Delivery): Promise<void> {
    const session = this.#session;
    const event = await session.parcels.pack({ type: delivery?.type ?? "", body, note });
    await session.streams.append(session.streamOf("dead", this.#record), [event]);
  }

  async *scan({ ids, after: afterId, asOf }: LetterQuery): AsyncGenerator<Letter> {
    const after = afterId === undefined ? undefined : placeOf(afterId);
    if (afterId !== undefined && !after) return;
    const shelves = (await this.#shelves()).map((shelf) => ({
      ...shelf,
      end: asOf === undefined ? shelf.end : Math.min(shelf.end, this.#endIn(asOf, shelf.name)),
    }));
    for await (const place of ids ? this.#pick(shelves, ids) : this.#merge(shelves, after))
      yield { ...(await this.#open(place)), place };
  }

  async remove(letters: readonly Letter[]): Promise<number> {
    const { stateStore, parcels } = this.#session;
    const places = letters.map(({ place }) => place);
    await updateRecord(stateStore, this.#session.keyOf("removed", this.#record), REMOVED, (removed = {}) => {
      for (const { shelf, number } of places) removed[shelf] = union(removed[shelf] ?? [], [[number, number + 1]]);
      return removed;
    });
    for (const { shelf, entry } of places) if (shelf !== "parked") await parcels.discard(entry);
    await this.#trim();
    return letters.length;
  }

  async snapshot(): Promise<Snapshot> {
    const asOf = new URLSearchParams({ of: this.#record.incarnation });
    let count = 0;
    for (const shelf of await this.#shelves()) {
      count += countOutside(shelf.removed, await this.#first(shelf), shelf.end);
      asOf.set(shelf.name, String(shelf.end));
    }
    return { count, asOf: String(asOf) };
  }

  /** A group that was deleted and created again numbers its letters anew. */
  #endIn(asOf: string, shelf: ShelfName): number {
    const ends = new URLSearchParams(asOf);
    if (!ends.has("of")) throw invalidAsOf(asOf);
    return (ends.get("of") === this.#record.incarnation && Number(ends.get(shelf))) || 0;
  }

  async #shelves(): Promise<Shelf[]> {
    const session = this.#session;
    const { source, replays } = session.subscriptionsOf(this.#record);
    const removed = await readRecord(session.stateStore, session.keyOf("removed", this.#record), REMOVED);
    const shelf = async (name: ShelfName, stream: string): Promise<Shelf> => {
      const end = await session.streams.end(stream).catch((error: unknown) => {
        if (name === "dead" || !hasCode(error, "ACCESS_DENIED")) throw error;
        this.#onHidden(error);
        return 0;
      });
      return { name, stream, end, removed: removed?.[name] ?? [] };
    };
    const shelves = await Promise.all([
      shelf("dead", session.streamOf("dead", this.#record)),
      source && shelf("parked", parkedStream(source.stream, source.name)),
      replays && shelf("reparked", parkedStream(replays.stream, replays.name)),
    ]);
    return shelves.filter((each): each is Shelf => Boolean(each?.end));
  }

  /** The number of the shelf's oldest letter, or its end. */
  async #first({ stream, removed, end }: Shelf): Promise<number> {
    return skip(removed, (await this.#session.streams.first(stream, skip(removed, 0))) ?? end);
  }

  async *#scan(shelf: Shelf, after: Place | undefined): AsyncGenerator<Found, undefined> {
    const { name, stream, removed, end } = shelf;
    const start = Math.max(await this.#first(shelf), after?.shelf === name ? after.number + 1 : 0);
    for (let next = skip(removed, start); next < end; ) {
      const page = await this.#session.streams.page(stream, next, Math.min(PAGE_SIZE, end - next));
      for (const { number, entry } of page.events) {
        const letter = found(name, number, entry);
        if (skip(removed, number) === number && (!after || compare(letter, after) > 0)) yield letter;
      }
      next = page.atEnd ? end : skip(removed, page.next);
    }
  }

  async *#merge(shelves: Shelf[], after: Place | undefined): AsyncGenerator<Found> {
    const heads = new Map<Found, AsyncGenerator<Found, undefined>>();
    const advance = async (scan: AsyncGenerator<Found, undefined>): Promise<void> => {
      const { value } = await scan.next();
      if (value) heads.set(value, scan);
    };
    await Promise.all(shelves.map((shelf) => advance(this.#scan(shelf, after))));
    while (heads.size > 0) {
      const [oldest, scan] = [...heads].reduce((a, b) => (compare(a[0], b[0]) < 0 ? a : b));
      heads.delete(oldest);
      yield oldest;
      await advance(scan);
    }
  }

  async *#pick(shelves: Shelf[], ids: readonly string[]): AsyncGenerator<Found> {
    for (const place of ids.flatMap((id) => placeOf(id) ?? []).sort(compare)) {
      const shelf = shelves.find(({ name }) => name === place.shelf);
      if (!shelf || skip(shelf.removed, place.number) !== place.number) continue;
      const entry = await this.#session.streams.event(shelf.stream, place.number);
      const letter = entry && found(shelf.name, place.number, entry);
      if (letter?.time === place.time) yield letter;
    }
  }

  async #open(letter: Found): Promise<StoredLetter> {
    const { parcels, streams } = this.#session;
    const { entry, time } = letter;
    const id = idOf(letter);
    if (letter.shelf !== "parked") {
      const { body, note = "" } = await parcels.unpack(entry);
      return { id, body, note };
    }
    const rejected = { source: this.#record.external, time, reason: String(parkingOf(entry).reason ?? "Parked") };
    const [event] = await withBodies(streams, this.#record.external, [entry]);
    if (event) {
      const body = event.bytes ?? event.data ?? "";
      return { id, body, note: "", rejected: { ...rejected, type: event.eventType, external: externalOf(event) } };
    }
    const external = { id: entry.title, metadata: {}, origin: () => JSON.stringify(entry) };
    const reason = "The parked event has since been deleted.";
    return { id, body: "", note: "", rejected: { ...rejected, reason, type: LINK_TYPE, external } };
  }

  /** Lets the server forget the removed letters at the start of each shelf, so that its own tools agree. */
  async #trim(): Promise<void> {
    const { streams } = this.#session;
    for (const shelf of await this.#shelves()) {
      const first = await streams.first(shelf.stream, 0);
      const kept = first === undefined ? first : skip(shelf.removed, first);
      if (kept !== undefined && kept !== first) await streams.trim(shelf.stream, { $tb: kept });
    }
  }
}
