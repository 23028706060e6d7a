/**
 * What a broker that is a log provides. `connectLog` builds the whole transport port on it: groups, leases,
 * rebalancing, checkpoints and retention. The port's rules on errors and waiting hold here too.
 */
import type {
  Assignment,
  Connection,
  DeadLetterStore,
  Delivery,
  FetchLimit,
  LetterQuery,
  Snapshot,
  StoredLetter,
} from "./transport.ts";

/** Route 0 is the shared one, and route `n + 1` is partition `n`. */
export const SHARED_ROUTE = 0;

export function routeOf(partition: number | undefined): number {
  return partition === undefined ? SHARED_ROUTE : partition + 1;
}

/** A position in each route, by route. */
export type Positions = readonly number[];

export interface Entry extends Delivery {
  readonly route: number;
  /** Above 0, and rising along a route, perhaps with gaps. An entry is never visible before a lower one. */
  readonly position: number;
  readonly to: string | undefined;
}

export interface Reader {
  /** Waits for entries, or for the reader's signal. After a rejection the reader is closed and another opened. */
  read(limit: FetchLimit): Promise<readonly Entry[]>;
  close(): Promise<void>;
}

/** One route, or an external source, read in order. */
export interface RouteLog {
  open(after: number, stop: AbortSignal): Promise<Reader>;
  /** Those of the entries that still exist, in order. */
  fetch(positions: readonly number[]): Promise<Entry[]>;
  /** No entry so far is past this position, and every later one will be. */
  head(): Promise<number>;
}

export interface QueueReader extends Reader {
  ack(entry: Entry): void;
  /** How often the entry was given out before. */
  redeliveries(entry: Entry): number;
  /**
   * Flushes the acks, and returns every other entry that it has given out. It may ack those that are `skips`. If the
   * lease was `lost`, the return counts in `redeliveries`, since one of the entries may be why.
   */
  close(skips?: (entry: Entry) => boolean, lost?: boolean): Promise<void>;
}

export interface QueueProgress {
  /** Everything up to here is acked. */
  readonly floors: Positions;
  /** Everything up to here has been given out. */
  readonly positions: Positions;
  /** Given out, and not acked. */
  readonly pending: number;
}

/** One group's competing reads. It gives out every entry; the ones that the group does not hear are acked unread. */
export interface Queue {
  /** Leaves an existing queue as it is. */
  create(after: Positions): Promise<void>;
  /** Undefined if there is no such queue. */
  open(stop: AbortSignal): Promise<QueueReader | undefined>;
  progress(): Promise<QueueProgress | undefined>;
  delete(): Promise<void>;
}

/** A stream that other software writes, as one group sees it. It has a single route, numbered 0. */
export interface ExternalSource extends RouteLog {
  readonly queue: Queue;
  /** Whether an acked message stays on the broker. */
  readonly keepsAcked: boolean;
  count(after: number): Promise<number>;
}

export type EntryFilter = (type: string, to: string | undefined) => boolean;

/** Counts for one `stats` call, which may share work between groups. */
export interface Counts {
  count(route: number, after: number, matches: EntryFilter): Promise<number>;
  /** Delayed entries addressed to the group. */
  delayed(group: string): Promise<number>;
  dead(group: string): Promise<number>;
}

export interface TrimPolicy {
  /** Every group has settled everything up to here. */
  readonly floors: Positions;
  /** Entries from this time on stay, by the broker's clock. */
  readonly olderThan: number;
  /** Whether the user chose the retention. If not, a broker that is short of limit may keep less. */
  readonly chosen: boolean;
}

export interface StoredRecord {
  readonly value: string;
  readonly revision: number;
}

/** Small durable records, changed by revision. Keys are dot-separated words of `a-z`, `0-9`, `-` and `_`. */
export interface StateStore {
  /** How long an instance may be silent before it loses its routes. `Infinity` where none can vanish. */
  readonly leaseTime: number;
  /** The broker's time in epoch milliseconds. Leases never rely on it. */
  now(): number;
  /** What `now` reads, if the broker's clock can step. */
  readonly clock?: { ageOf(time: number): number; ago(ms: number): number };
  get(key: string): Promise<StoredRecord | undefined>;
  /**
   * Gives the new revision; or undefined, changing nothing, if the record is not at `revision`. 0 means absent.
   * `former` is the value at that revision, for a broker that can lose it by refusing the new one.
   */
  put(key: string, value: string, revision: number, former?: string): Promise<number | undefined>;
  remove(key: string): Promise<void>;
  /** Tells the key's listeners, in any process, to look. It may get lost, unless `leaseTime` is infinite. */
  signal(key: string): void;
  listen(key: string, listener: () => void): () => void;
}

/** What a broker supplies of a group's dead letters. */
export interface DeadLetterTable extends Pick<DeadLetterStore, "add"> {
  /** Oldest first, in bounded memory. It ends even while letters keep coming. `wanted` is a hint for reading ahead. */
  scan(range: Omit<LetterQuery, "only">, wanted?: number): AsyncIterable<StoredLetter> | Iterable<StoredLetter>;
  /** Gets the very objects that `scan` gave, in order. Gives the number that were still there. */
  remove(letters: readonly StoredLetter[]): Promise<number>;
  /** Of all the letters. */
  snapshot(): Promise<Snapshot>;
}

export interface LogDriver
  extends Pick<Connection, "maxEventSize" | "batching" | "problem" | "append" | "revive" | "close"> {
  readonly stateStore: StateStore;
  /** Where every instance is in this process, their reports are asked for here, and not stored by a timer. */
  readonly reports?: Map<string, () => string>;
  /** The head of each of the first `routes` routes, in the sense of `RouteLog.head`. */
  heads(routes: number): Promise<Positions>;
  route(route: number): RouteLog;
  /** Over the first `routes` routes: the shared one alone, or all. */
  queue(group: string, routes: number): Queue;
  /** Refuses a source that does not exist, or that cannot be read in order if `ordered`. */
  source(group: string, name: string, ordered: boolean): Promise<ExternalSource>;
  /** Needs no check that the group exists. */
  deadLetters(group: string): DeadLetterTable;
  /** Deletes the delayed entries that are addressed to the group. */
  dropDelayed(group: string): Promise<void>;
  census(): Promise<Counts>;
  trim(policy: TrimPolicy): Promise<void>;
  /** Appends delayed entries as they fall due, until `draining`. One connection in the namespace runs it at a time. */
  forwardDelayed(assignment: Assignment): Promise<void>;
}
