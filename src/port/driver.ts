/**
 * What a broker that is a log provides. `logTransport` builds the whole transport port on it: groups, leases,
 * rebalancing, checkpoints and retention. That port's rules on errors and waiting hold here too.
 */
import type { Pages } from "./route-store.ts";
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

/** One connection to one namespace. Each ability is optional, and a driver has all of its methods or none. */
export interface LogDriver
  extends Pick<Connection, "maxEventSize" | "batching" | "problem" | "append" | "appendRun" | "revive" | "close">,
    Partial<CompetingQueues & Delays & Counting & ExternalSources & ReaderLimits> {
  readonly stateStore: StateStore;
  readonly pageStore: PageStore;
  /** For each of the first `routes` routes: no entry so far is past this position, and every later one will be. */
  heads(routes: number): Promise<Positions>;
  route(route: number): RouteLog;
  /** Any number of connections may run it at once. */
  trim(policy: TrimPolicy): Promise<void>;
  /** Needs no check that the group exists. */
  deadLetters(group: string): DeadLetterTable;
  /**
   * Deletes all that the namespace holds, once its groups are deleted. The state store goes last, so that it can be run
   * again if it is cut short. It takes as long as it needs, and only `close` follows it.
   */
  deleteNamespace(): Promise<void>;
}

/** Route 0 is the shared one, and route `n + 1` is partition `n`. */
export const SHARED_ROUTE = 0;

export function routeOf(partition: number | undefined): number {
  return partition === undefined ? SHARED_ROUTE : partition + 1;
}

export function partitionAt(route: number): number | undefined {
  return route === SHARED_ROUTE ? undefined : route - 1;
}

/** A position in each route, by route. */
export type Positions = readonly number[];

export interface Entry extends Delivery {
  readonly route: number;
  /** A safe integer above 0 that rises along a route, perhaps with gaps. No entry is visible before a lower one. */
  readonly position: number;
  readonly to: string | undefined;
}

/** One route, or an external source, read in order. */
export interface RouteLog {
  /** With an `interest`, the reader may leave out the entries that are outside it, if it keeps `Reader.passed`. */
  open(after: number, stop: AbortSignal, interest?: Interest): Promise<Reader>;
  /** Those of the entries that still exist, in order. */
  fetch(positions: readonly number[]): Promise<Entry[]>;
}

/** A hint: the entries that are sent to `group`, and those for everyone whose type matches one of the `patterns`. */
export interface Interest {
  readonly group: string;
  /** Types, and prefixes that end in `.*` or `:*`. There are a few dozen at most, and none covers another. */
  readonly patterns: readonly string[];
}

export interface Reader {
  /** Waits for entries, or for the reader's signal. After a rejection the reader is closed and another opened. */
  read(limit: FetchLimit): Promise<readonly Entry[]>;
  /**
   * Of a reader that leaves entries out: it has given all that is of interest up to here. Retention waits for this, so
   * within seconds of leaving one out a read must end, with no entries if need be, and this must be past it.
   */
  readonly passed?: number | undefined;
  close(): Promise<void>;
}

export interface TrimPolicy {
  /** Every group has settled everything up to here. Nothing past it may go. */
  readonly floors: Positions;
  /** Entries from this time on stay, by the broker's clock. */
  readonly olderThan: number;
  /** A broker whose log is in memory keeps at most this many bytes of settled entries, however young. */
  readonly memoryBudget: number;
}

export interface StoredRecord {
  readonly value: string;
  /** Above 0, and new at each write. */
  readonly revision: number;
}

/** Small durable records, changed by compare-and-set. Keys are dot-separated words of `a-z`, `0-9`, `-` and `_`. */
export interface StateStore extends Partial<ChangeNotifier> {
  /**
   * How long an instance may be silent before it loses its routes. `Infinity` says that every instance is in this
   * process and shares this object. There are no heartbeats then, so it needs a `ChangeNotifier` that loses nothing.
   */
  readonly leaseTime: number;
  /** What `now` reads, if the broker's clock can step: a `BrokerClock`. */
  readonly clock?: { ageOf(time: number): number; ago(ms: number): number };
  /**
   * For a broker that can lose its latest writes, as in a failover. It changes before any call reaches a server that
   * may have. Owners then drop what they remember, and start again from what is stored.
   */
  readonly era?: number;
  readonly presence?: Presence;
  /** The broker's time in epoch milliseconds. Leases never rely on it. */
  now(): number;
  get(key: string): Promise<StoredRecord | undefined>;
  /** Gives the new revision; or undefined, changing nothing, if the record is not `expected`. Undefined is absent. */
  put(key: string, value: string, expected: StoredRecord | undefined): Promise<number | undefined>;
  remove(key: string): Promise<void>;
}

/** Holds the events of keys that cannot go on. There may be millions of pages, and a page never changes. */
export interface PageStore extends Pages {
  /** Removes the pages whose names begin with these words. */
  clearPages(prefix: string): Promise<void>;
}

/** One group's dead letters. */
export interface DeadLetterTable extends Pick<DeadLetterStore, "add"> {
  /** Oldest first, in bounded memory. It ends even while letters keep coming. `wanted` is a hint for reading ahead. */
  scan(range: Omit<LetterQuery, "only">, wanted?: number): AsyncIterable<StoredLetter> | Iterable<StoredLetter>;
  /** Gets the very objects that `scan` gave, in order. Gives the number that were still there. */
  remove(letters: readonly StoredLetter[]): Promise<number>;
  /** Of all the letters. */
  snapshot(): Promise<Snapshot>;
}

/** An ability of a state store. Without it, instances see a change at their next heartbeat. */
export interface ChangeNotifier {
  /** Tells the key's listeners, in any process, to look. It may get lost. */
  signal(key: string): void;
  listen(key: string, listener: () => void): () => void;
}

/** An ability of a state store. Without it, the routes of a process that has died wait until its lease runs out. */
export interface Presence {
  /** This connection's. */
  readonly id: string;
  /** True only if that connection has closed or its process has ended, and never for one that is frozen or cut off. */
  isGone(id: string): boolean;
}

/** An ability. Without it, the shared route has one owner as a partition does, and `ordered: false` is refused. */
export interface CompetingQueues {
  /** Over the first `routes` routes: the shared one alone, or all. */
  queue(group: string, routes: number): Queue;
}

/** One group's competing reads. The entries that it gives out, and that are not for the group, are acked unread. */
export interface Queue {
  /** Leaves an existing queue as it is. */
  create(after: Positions): Promise<void>;
  /** Undefined if there is no such queue. The reader's signal is `draining`. */
  open(assignment: QueueAssignment): Promise<QueueReader | undefined>;
  progress(): Promise<QueueProgress | undefined>;
  delete(): Promise<void>;
}

export type QueueAssignment = Pick<Assignment, "draining" | "lost">;

/** A queue moves on before its reader hears of it, so this holds only for entries seen while a record is unchanged. */
export interface QueueInterest extends Interest {
  /** In the state store. */
  readonly record: { readonly key: string; readonly revision: number };
}

export interface QueueReader extends Reader {
  /** It may settle the entries outside `interest` unread, if it finds the record as it was once it has seen them. */
  read(limit: FetchLimit, interest?: QueueInterest): Promise<readonly Entry[]>;
  ack(entry: Entry): void;
  /** How often the entry was given out before. A return after `lost` counts, since the entry may be why. */
  redeliveries(entry: Entry): number;
  /** Flushes the acks, and returns every other entry that it has given out. It may ack those that the group `skips`. */
  close(skips?: (entry: Entry) => boolean): Promise<void>;
}

export interface QueueProgress {
  /** Everything up to here is acked. */
  readonly floors: Positions;
  /** Everything up to here has been given out. */
  readonly positions: Positions;
  /** Given out, and not acked. */
  readonly pending: number;
}

/** An ability: `append` keeps an event with a `delay` aside. Without it, such an event is refused. */
export interface Delays {
  /** Appends delayed events as they fall due, until `draining`. One connection in the namespace runs it at a time. */
  forwardDelayed(assignment: Assignment): Promise<void>;
  /** These two concern the delayed events that are addressed to the group. */
  countDelayed(group: string): Promise<number>;
  dropDelayed(group: string): Promise<void>;
}

/** An ability. Without it, `stats` reads each backlog, and a route's head must be the position of its last entry. */
export interface Counting {
  /** For one `stats` call, so it may share work between groups. */
  counts(): Promise<Counts>;
}

export type EntryFilter = (type: string, to: string | undefined) => boolean;

export interface Counts {
  entries(route: number, after: number, matches: EntryFilter): Promise<number>;
  /** The first of those entries. */
  first(route: number, after: number, matches: EntryFilter): Promise<Pick<Entry, "position" | "time"> | undefined>;
  /** The position just before the route's first entry of this time or later; its head if there is none. */
  positionAt(route: number, time: number): Promise<number>;
  dead(group: string): Promise<number>;
}

/** An ability, for a broker that limits readers. A group's start then waits for its own, and fails if one is refused. */
export interface ReaderLimits {
  /** Called once they are open. Rejects with `BROKER_REFUSED` for a limit that opening them did not show. */
  checkReaders(): Promise<void>;
}

/** An ability. Without it, a group with `external` is refused. Such a group's replays come through its own queue. */
export interface ExternalSources extends CompetingQueues {
  /** Refuses a source that does not exist, or that cannot be read in order if `ordered`. */
  source(group: string, name: string, ordered: boolean): Promise<ExternalSource>;
}

/** A stream that other software writes, as one group sees it. It has a single route, numbered 0. */
export interface ExternalSource extends RouteLog {
  readonly queue: Queue;
  /** An ack deletes the message for everyone, so none is acked unhandled. */
  readonly isWorkQueue: boolean;
  /** As in `LogDriver.heads`. */
  head(): Promise<number>;
  count(after: number): Promise<number>;
  /** These two are as in `Counts`. */
  first(after: number): Promise<Pick<Entry, "position" | "time"> | undefined>;
  positionAt(time: number): Promise<number>;
}
