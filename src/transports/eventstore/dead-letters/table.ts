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
type LetterKind = "dead" | "parked" | "reparked";

/** Only the start of a stream can be deleted, so letters are removed by listing their numbers. */
type Removed = Partial<Record<LetterKind, Ranges>>;

const someRanges = optional(listOf(where(listOf(aCount), ({ length }) => length === 2)) as Shape<Ranges>);
const REMOVED: RecordKind<Removed> = {
  shape: objectWith<Removed>({ dead: someRanges, parked: someRanges, reparked: someRanges }),
};

interface LetterStream {
  readonly kind: LetterKind;
  readonly stream: string;
  readonly end: number;
  readonly removed: Ranges;
}

interface LetterPosition {
  readonly time: number;
  readonly kind: string;
  readonly number: number;
}

interface Found extends LetterPosition {
  readonly kind: LetterKind;
  readonly entry: FeedEntry;
}

interface Letter extends StoredLetter {
  readonly position: Found;
}

/** An id holds the time, so that it marks a position among the letters of every stream. */
function idOf({ time, kind, number }: LetterPosition): string {
  return `${time}-${kind}-${number}`;
}

function positionOf(id: string): LetterPosition | undefined {
  const [, time, kind, number] = /^(\d{1,15})-([a-z]+)-(\d{1,15})$/.exec(id) ?? [];
  return kind === undefined ? undefined : { time: Number(time), kind, number: Number(number) };
}

function compare(a: LetterPosition, b: LetterPosition): number {
  return a.kind === b.kind ? a.number - b.number : a.time - b.time || (a.kind < b.kind ? -1 : 1);
}

function found(kind: LetterKind, number: number, entry: FeedEntry): Found {
  return { kind, number, entry, time: Date.parse(String(parkingOf(entry).added ?? entry.updated)) || 0 };
}

/** A group's dead letters. The server's `replayParked` is never called: it takes all or none, and can lose an event. */
export class EventStoreDeadLetters implements DeadLetterTable {
  readonly #session: Session;
  readonly #record: GroupRecord;
  readonly #onHidden: (error: LanebusError) => void;

  /** `onHidden` is told when the user may not read what the server has parked. */
  constructor(session: Session, record: GroupRecord, onHidden: (error: LanebusError) => void) {
    this.#session = session;
    this.#record = record;
    this.#onHidden = onHidden;
  }

  async add(body: Body, note: string, delivery?: Delivery): Promise<void> {
    const session = this.#session;
    const event = await session.packer.pack({ type: delivery?.type ?? "", body, note });
    await session.streams.append(session.streamOf("dead", this.#record), [event]);
  }

  async *scan({ ids, after: afterId, asOf }: LetterQuery): AsyncGenerator<Letter> {
    const after = afterId === undefined ? undefined : positionOf(afterId);
    if (afterId !== undefined && !after) return;
    const sources = (await this.#sources()).map((letters) => ({
      ...letters,
      end: asOf === undefined ? letters.end : Math.min(letters.end, this.#endIn(asOf, letters.kind)),
    }));
    for await (const position of ids ? this.#pick(sources, ids) : this.#merge(sources, after))
      yield { ...(await this.#open(position)), position };
  }

  async remove(letters: readonly Letter[]): Promise<number> {
    const { stateStore, packer } = this.#session;
    const positions = letters.map(({ position }) => position);
    await updateRecord(stateStore, this.#session.keyOf("removed", this.#record), REMOVED, (removed = {}) => {
      for (const { kind, number } of positions) removed[kind] = union(removed[kind] ?? [], [[number, number + 1]]);
      return removed;
    });
    for (const { kind, entry } of positions) if (kind !== "parked") await packer.discard(entry);
    await this.#trim();
    return letters.length;
  }

  async snapshot(): Promise<Snapshot> {
    const asOf = new URLSearchParams({ of: this.#record.incarnation });
    let count = 0;
    for (const letters of await this.#sources()) {
      count += countOutside(letters.removed, await this.#first(letters), letters.end);
      asOf.set(letters.kind, String(letters.end));
    }
    return { count, asOf: String(asOf) };
  }

  /** A group that was deleted and created again numbers its letters anew. */
  #endIn(asOf: string, kind: LetterKind): number {
    const ends = new URLSearchParams(asOf);
    if (!ends.has("of")) throw invalidAsOf(asOf);
    return (ends.get("of") === this.#record.incarnation && Number(ends.get(kind))) || 0;
  }

  async #sources(): Promise<LetterStream[]> {
    const session = this.#session;
    const { source, replays } = session.subscriptionsOf(this.#record);
    const removed = await readRecord(session.stateStore, session.keyOf("removed", this.#record), REMOVED);
    const open = async (kind: LetterKind, stream: string): Promise<LetterStream> => {
      const end = await session.streams.end(stream).catch((error: unknown) => {
        if (kind === "dead" || !hasCode(error, "ACCESS_DENIED")) throw error;
        this.#onHidden(error);
        return 0;
      });
      return { kind, stream, end, removed: removed?.[kind] ?? [] };
    };
    const sources = await Promise.all([
      open("dead", session.streamOf("dead", this.#record)),
      source && open("parked", parkedStream(source.stream, source.name)),
      replays && open("reparked", parkedStream(replays.stream, replays.name)),
    ]);
    return sources.filter((each): each is LetterStream => Boolean(each?.end));
  }

  /** The number of the stream's oldest letter, or its end. */
  async #first({ stream, removed, end }: LetterStream): Promise<number> {
    return skip(removed, (await this.#session.streams.first(stream, skip(removed, 0))) ?? end);
  }

  async *#scan(letters: LetterStream, after: LetterPosition | undefined): AsyncGenerator<Found, undefined> {
    const { kind, stream, removed, end } = letters;
    const start = Math.max(await this.#first(letters), after?.kind === kind ? after.number + 1 : 0);
    for (let next = skip(removed, start); next < end; ) {
      const page = await this.#session.streams.page(stream, next, Math.min(PAGE_SIZE, end - next));
      for (const { number, entry } of page.events) {
        const letter = found(kind, number, entry);
        if (skip(removed, number) === number && (!after || compare(letter, after) > 0)) yield letter;
      }
      next = page.atEnd ? end : skip(removed, page.next);
    }
  }

  async *#merge(sources: LetterStream[], after: LetterPosition | undefined): AsyncGenerator<Found> {
    const heads = new Map<Found, AsyncGenerator<Found, undefined>>();
    const advance = async (scan: AsyncGenerator<Found, undefined>): Promise<void> => {
      const { value } = await scan.next();
      if (value) heads.set(value, scan);
    };
    await Promise.all(sources.map((letters) => advance(this.#scan(letters, after))));
    while (heads.size > 0) {
      const [oldest, scan] = [...heads].reduce((a, b) => (compare(a[0], b[0]) < 0 ? a : b));
      heads.delete(oldest);
      yield oldest;
      await advance(scan);
    }
  }

  async *#pick(sources: LetterStream[], ids: readonly string[]): AsyncGenerator<Found> {
    for (const position of ids.flatMap((id) => positionOf(id) ?? []).sort(compare)) {
      const letters = sources.find(({ kind }) => kind === position.kind);
      if (!letters || skip(letters.removed, position.number) !== position.number) continue;
      const entry = await this.#session.streams.event(letters.stream, position.number);
      const letter = entry && found(letters.kind, position.number, entry);
      if (letter?.time === position.time) yield letter;
    }
  }

  async #open(letter: Found): Promise<StoredLetter> {
    const { packer, streams } = this.#session;
    const { entry, time } = letter;
    const id = idOf(letter);
    if (letter.kind !== "parked") {
      const { body, note = "" } = await packer.unpack(entry);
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

  /** Lets the server forget the removed letters at the start of each stream, so that its own tools agree. */
  async #trim(): Promise<void> {
    const { streams } = this.#session;
    for (const letters of await this.#sources()) {
      const first = await streams.first(letters.stream, 0);
      const kept = first === undefined ? first : skip(letters.removed, first);
      if (kept !== undefined && kept !== first) await streams.trim(letters.stream, { $tb: kept });
    }
  }
}
