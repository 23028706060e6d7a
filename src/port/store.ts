/**
 * What the outbox, the inbox and sagas need of a database. Failures are `LanebusError`s, and every call that does not
 * run in a caller's transaction settles within seconds, outage or not.
 */

export interface Store {
  /** Does no I/O: the session connects when it is first used. With `mustExist`, absent tables are `UNKNOWN_NAMESPACE`. */
  session(namespace: string, mustExist: boolean): StoreSession;
}

export interface StoreSession {
  readonly outbox: OutboxTable;
  readonly inbox: InboxTable;
  readonly sagas: SagaTable;
  readonly schedules: ScheduleTable;
  /** Creates or upgrades what the store needs. The other calls do that too, if it has not been done. */
  ready(): Promise<void>;
  /** The outbox's targets and the groups, with an inbox or a saga, that the namespace has any row of. */
  users(): Promise<{ targets: string[]; groups: string[] }>;
  /** Deletes every row of the namespace. It takes as long as it needs. */
  clear(): Promise<void>;
  close(): Promise<void>;
}

/** A client with an open transaction: pg's, or anything with its `query`. */
export interface Transaction {
  query(text: string): PromiseLike<{ rows: readonly unknown[] }>;
}

/** The transaction that an `inbox` group opens for each event, or each batch. */
export interface HandlerTransaction {
  // biome-ignore lint/suspicious/noExplicitAny: as in pg, so that a handler can read its own rows without a cast
  query<Row = any>(text: string, values?: unknown[]): Promise<{ rows: Row[]; rowCount: number | null }>;
}

/** An ORM's client, as `lanebus/orm` wraps it. One that is in a transaction is a `tx`, and one that is not an `inbox`. */
export interface OrmAdapter<Tx = unknown> extends Transaction {
  /** The ORM's pool. Throws if the client is in a transaction, since it could then commit nothing. */
  capacity(): Capacity;
  /** Runs `work` in a transaction of the ORM, which commits unless `work` rejects. `client` is in it too. */
  transaction(work: (tx: Tx, client: Transaction) => Promise<void>): Promise<void>;
}

export interface NewOutboxRow {
  readonly type: string;
  readonly key: string | undefined;
  readonly to: string | undefined;
  readonly delay: number | undefined;
  readonly body: string;
  /** The same on every send of the row, for a broker that can drop duplicates. */
  readonly token: string;
}

/** An event that the store adds to the outbox as part of another change, with a row for each target. */
export interface OutboxEntry {
  readonly targets: readonly string[];
  readonly row: NewOutboxRow;
}

export interface OutboxRow extends Omit<NewOutboxRow, "delay"> {
  readonly id: string;
  /** How long it had been due when it was read. */
  readonly age: number;
}

/** The first rows that are due, in order. A delayed row stands where its delay ends. */
export interface OutboxFront {
  readonly rows: readonly OutboxRow[];
  /** The read met a limit, so more rows may be due. */
  readonly isFull: boolean;
}

export interface OutboxBehind {
  readonly rows: readonly OutboxRow[];
  /** Opaque. The next read goes on from here, so that every key gets its turn. */
  readonly cursor: string;
}

export interface Refusal {
  readonly code: string;
  readonly message: string;
}

/** Ids, all, or those that a snapshot counted. */
export type RefusedChoice = readonly string[] | "all" | { readonly asOf: string };

export interface RefusedRow extends OutboxRow {
  readonly refusal: Refusal;
  readonly refusedAt: string;
}

/** A place in a transaction's order. Until it is filled or cancelled, the transaction cannot commit. */
export interface Reservation {
  fill(row: NewOutboxRow): Promise<void>;
  cancel(): Promise<void>;
  /**
   * Makes the claim in the transaction, and gives the first event's id if it loses. Waits for another that has won the
   * name and is open. Rejects once its own has ended.
   */
  dedupe(claim: DedupeClaim): Promise<string | undefined>;
}

/** A bid to be the one event of a name, for `window` ms. */
export interface DedupeClaim {
  /** Of any length. */
  readonly name: string;
  readonly id: string;
  readonly window: number;
}

export interface StandbyClaim extends DedupeClaim {
  /** A delayed event, which is added to the outbox if the claim wins, in the same commit. */
  readonly standby: OutboxEntry;
}

/** The id of the event that has the name; the ids of a winning claim's rows; or that an open transaction has the name. */
export type DedupeResult =
  { readonly firstId: string } | { readonly rows: readonly string[] } | { readonly isHeld: true };

export interface OutboxStats {
  /** Events that are due and not yet with the broker. */
  depth: number;
  /** How long the oldest of them has been due, in milliseconds; 0 if there is none. */
  age: number;
  /** Events whose `delay` has not yet passed. */
  delayed: number;
  /** Events that the broker will not take. See `bus.refused()`. */
  refused: number;
}

/** The right to relay. Each row has one target, which stands for a transport. */
export interface RelayLease {
  /** New for each claim. */
  readonly holder: string;
  /** Two leases that share one cannot be held at once. */
  readonly targets: readonly [string, ...string[]];
  readonly duration: number;
}

export interface OutboxTable {
  /**
   * Adds a row for each target. This and `reserve` give their statements to `tx` before they return, so that a commit
   * which the caller sends next comes after them. Both refuse a `tx` that is not in a transaction.
   */
  write(tx: Transaction, targets: readonly string[], row: NewOutboxRow): Promise<void>;
  reserve(tx: Transaction, targets: readonly string[]): Promise<Reservation>;
  /**
   * Takes the lease if rows are due and nobody has it; otherwise writes nothing, and gives no terms. A term lasts until
   * a lease runs out in place of being given back. This gives the current one, and then those that are yet to be revoked.
   */
  claim(lease: RelayLease): Promise<string[]>;
  /** Looks at `limit` rows. Of the keys of the `stuck` rows, it gives only those rows. */
  read(lease: RelayLease, limit: number, stuck: readonly OutboxRow[]): Promise<OutboxFront>;
  /**
   * The same for keys that have no row in `front`: the first rows of each, in equal shares. A row with no key counts as
   * a key. The cost must not grow with the number of rows that it passes, or a long backlog would use up every lease.
   */
  readBehind(
    lease: RelayLease,
    limit: number,
    stuck: readonly OutboxRow[],
    front: readonly OutboxRow[],
    cursor: string | undefined,
  ): Promise<OutboxBehind>;
  /**
   * Deletes rows that were sent, forgets the earlier terms, and may give the lease back. False, with none deleted, if
   * the lease has been claimed since: the successor may have stepped a key back, and needs the rows to run it forward.
   */
  settle(lease: RelayLease, sent: readonly string[], giveBack: boolean): Promise<boolean>;
  /** Sets a row aside. False if that was already done. */
  refuse(id: string, refusal: Refusal): Promise<boolean>;
  /** Oldest first. Large rows make it stop short of `limit`. */
  listRefused(limit: number, after: string | undefined): Promise<RefusedRow[]>;
  snapshotRefused(): Promise<{ count: number; asOf: string }>;
  replayRefused(choice: RefusedChoice): Promise<number>;
  dropRefused(choice: RefusedChoice): Promise<number>;
  stats(): Promise<OutboxStats>;
  /** A result for each claim. Of several for one name, the first counts first. A held name must not hold up the rest. */
  dedupe(claims: readonly StandbyClaim[]): Promise<DedupeResult[]>;
  /** Has standby rows that are not yet due wait for at least `delay` ms from now. */
  postpone(rows: readonly string[], delay: number): Promise<void>;
  /** Deletes standby rows, whose events have reached the broker. */
  withdraw(rows: readonly string[]): Promise<void>;
  /** Deletes some of the claims that are past their window, and tells whether more are left. */
  sweep(): Promise<boolean>;
  /** For a store that knows when rows fall due, so that a relay need not wait for its next look. Gives the way to stop. */
  watch?(onDue: () => void): () => void;
  /** For a store that records publishes. Called in the async context of one whose row comes later, or never. */
  onHeld?(row: NewOutboxRow): void;
}

/** The connections that handlers draw on. Sessions that share them give the same `pool`. */
export interface Capacity {
  readonly pool: object;
  readonly connections: number;
}

/** Two events are the same if all of these are. */
export interface EventIdentity {
  readonly source: string;
  readonly type: string;
  readonly id: string;
}

/** A group, as distinct from deleted ones of its name. */
export interface InboxOwner {
  readonly group: string;
  readonly incarnation: string;
}

/** The transaction of one attempt. The database ends it if this process falls silent. */
export interface InboxTransaction {
  /** What the user's code gets as `tx`: a `HandlerTransaction`, on which transactions nest, or the ORM's own. */
  readonly tx: unknown;
  /** The same transaction, for the outbox. Stops working at `commit` or `discard`. */
  readonly client: Transaction;
  /**
   * Records the events, and gives the indexes of those that the group had not handled before, without any repeat among
   * them. Waits for other transactions that are handling any of them. Call it before using `tx`, if need be with none,
   * so that a store may open the transaction in the same round trip.
   */
  record(events: readonly EventIdentity[]): Promise<ReadonlySet<number>>;
  /** Goes round the handler, for a store that follows transactions by their async context. */
  within?<T>(handler: () => T): T;
  /**
   * It cannot commit, through no fault of the event's: it lost a conflict with another, or the handler asked for a
   * stricter isolation level, which the next will have.
   */
  readonly mustRestart: boolean;
  /** Rejects unless the transaction that `begin` opened is what was committed. */
  commit(): Promise<void>;
  /** Undoes it at once, though its handler goes on. `discard` follows when that has ended, or been given up on. */
  abort(reason: unknown): void;
  /** Undoes whatever is not committed, and frees the connection. Never rejects. */
  discard(): Promise<void>;
}

export interface InboxTable {
  /** How long an id is remembered. */
  readonly retention: number;
  capacity(orm: OrmAdapter | undefined): Promise<Capacity>;
  /**
   * An `incarnation` that is new to the store starts with no ids. Without one the group goes on as it last was, since a
   * broker that has lost its records, as `memory()` does at each start, has deleted no group.
   */
  enter(group: string, incarnation: string | undefined): Promise<InboxOwner>;
  /** With `orm`, the transaction is that ORM's. */
  begin(owner: InboxOwner, orm: OrmAdapter | undefined): Promise<InboxTransaction>;
  /** Deletes some of the ids that are past their time, and tells whether more are left. */
  sweep(): Promise<boolean>;
  forget(group: string): Promise<void>;
}

/** The right to commit the steps of a partition's keys. It lasts until the partition's fence gets another holder. */
export interface Fence {
  readonly partition: number;
  readonly holder: string;
}

export interface SagaQuery {
  readonly key: string;
  readonly partition?: number | undefined;
  readonly event?: EventIdentity | undefined;
}

export interface StoredTimer {
  readonly name: string;
  readonly id: string;
  /** In epoch milliseconds, by the store's clock. */
  readonly dueAt: number;
  /** Whether `stopSending` was called for it. */
  readonly isStopped: boolean;
}

/** A key as it was at one moment. */
export interface SagaRecord {
  /** Undefined if the key has neither a state nor a timer. */
  readonly version: string | undefined;
  /** JSON. */
  readonly state: string | undefined;
  readonly timers: readonly StoredTimer[];
  /** Whether the inbox has the query's event. */
  readonly isHandled: boolean;
  /** Of the fence of the query's partition. */
  readonly holder: string | undefined;
}

export interface NewTimer {
  readonly name: string;
  readonly id: string;
  /** Milliseconds from the commit, or epoch milliseconds. Both go by the store's clock. */
  readonly due: { readonly after: number } | { readonly at: number };
  /** The event that it becomes. */
  readonly type: string;
  readonly body: string;
}

export interface SagaStep {
  readonly key: string;
  readonly fence: Fence | undefined;
  /** To record in the inbox. */
  readonly event: EventIdentity | undefined;
  /** The version that the step read. */
  readonly expected: string | undefined;
  /** Undefined deletes the key, whose timers are then all in `clear`. */
  readonly version: string | undefined;
  readonly state: string | undefined;
  /** The names of timers to delete, before those of `set` are added. */
  readonly clear: readonly string[];
  readonly set: readonly NewTimer[];
  readonly publishes: readonly OutboxEntry[];
}

/** `stale`: the fence has another holder, or the key another version. `duplicate`: the inbox has the event. */
export type StepResult = "committed" | "stale" | "duplicate";

export interface TimerSending {
  readonly saga: string;
  readonly target: string;
  /** Each row's token is this, followed by a number that no other row of the call has. */
  readonly token: string;
  /** A timer is sent again after this long, or after as long as has passed since it was first sent, if that is more. */
  readonly resendAfter: number;
}

/** Each saga's states and timers. A saga goes by the name of its group, and keeps its events' ids in that inbox. */
export interface SagaTable {
  /** A record for each query. */
  load(owner: InboxOwner, queries: readonly SagaQuery[]): Promise<SagaRecord[]>;
  /** Once it resolves, no step under an earlier holder commits, not even one that was under way. */
  takeFence(saga: string, fence: Fence): Promise<void>;
  /**
   * Applies each step whole or not at all, in one transaction: its own, or the `client` of an inbox's. A step that is
   * turned down changes nothing, and does not affect the others.
   */
  commit(owner: InboxOwner, steps: readonly SagaStep[], client?: Transaction): Promise<StepResult[]>;
  /**
   * Adds some of the due timers to the outbox, under their keys and addressed to the saga: by time, and then by name,
   * however many callers race. The timers stay until a step clears them. Gives how many it sent, and if none, the
   * milliseconds until the next. The cost must not grow with the number of timers that wait.
   */
  sendDue(sending: TimerSending): Promise<{ sent: number; nextIn: number }>;
  /** Keeps the timer, if it still has this id, but sends it no more. */
  stopSending(saga: string, key: string, timerId: string): Promise<void>;
  /** Deletes the saga's fences, timers and states. */
  forget(saga: string): Promise<void>;
}

/** Times are in epoch milliseconds. */
export interface StoredSchedule {
  readonly name: string;
  readonly cron: string;
  readonly timezone: string;
  readonly next: number;
  readonly last?: number | undefined;
  /** New at each write. */
  readonly version: string;
}

export interface ScheduleTable {
  /** The one of that name, or all of them, and the store's time. */
  read(name?: string): Promise<{ now: number; schedules: StoredSchedule[] }>;
  /**
   * Stores it and adds the entries to the outbox, in one commit. False, with nothing done, unless the stored version is
   * `expected`, which is undefined for a schedule that is not there.
   */
  write(schedule: StoredSchedule, expected: string | undefined, entries: readonly OutboxEntry[]): Promise<boolean>;
  /** False if it was not there. */
  remove(name: string): Promise<boolean>;
}
