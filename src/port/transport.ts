/**
 * What the engine needs of a broker. A transport stores bytes and grants ownership; lanes, retries, expiry and
 * every other policy live above this port.
 *
 * Every promise here settles within seconds, outage or not, unless its comment says otherwise. Failures are
 * `LanebusError`s, and the code `UNAVAILABLE` means that the same call may work later.
 */

import type { LanebusError } from "../errors.ts";
import type { RouteStore } from "./route-store.ts";
import type { Store } from "./store.ts";

/** A string stands for its UTF-8 bytes. */
export type Body = string | Uint8Array;

export interface ServerAddress {
  /** A host's name or IP address, or a Unix socket's path. */
  readonly address: string;
  readonly port: number;
}

export interface Transport {
  /** For messages: "NATS". */
  readonly name: string;
  /** For telemetry: the broker's address as it was given; of several, the first. */
  readonly server?: ServerAddress | undefined;
  /** For a broker that is also a database: the store of a bus that names none. Its outbox rows are kept apart. */
  readonly store?: Store | undefined;
  /** Tries once. From then on the connection heals by itself, until it is closed. */
  open(settings: OpenSettings): Promise<Connection>;
}

/** An undefined setting was left to its default. One that the user set is honoured or refused, never ignored. */
export interface OpenSettings {
  readonly namespace: string;
  readonly service: string;
  readonly partitions: number | undefined;
  readonly retention: number | undefined;
  /** Whether this is only some group's transport, so that the two above may be meant for the bus's own. */
  readonly secondary?: boolean;
  /** A namespace that is not there is `UNKNOWN_NAMESPACE`, and nothing is created for it. */
  readonly mustExist?: boolean;
  /** Comes with `mustExist`: what is left of a namespace whose deletion was cut short must open too. */
  readonly deleting?: boolean;
  /** For faults that no call is waiting to hear about. */
  report(error: LanebusError): void;
}

export const DEFAULT_PARTITIONS = 16;
export const MAX_PARTITIONS = 256;

/** How long a silent instance keeps its routes, in milliseconds. */
export const LEASE_TIME = 6000;

/** The most events that an instance holds of one route. */
export const MAX_WINDOW = 4096;

/** A group's partitions share one budget. Part of RabbitMQ's stored format: every instance must use the same. */
export function partitionWindow(partitions: number): number {
  return Math.min(MAX_WINDOW, Math.max(256, Math.ceil(16_384 / partitions)));
}

/** The bytes that a transport must leave beside the largest event, for a note. */
export const MAX_NOTE_SIZE = 12_288;

/** For a broker that stores reports: the least time between two writes of an instance's report. */
export const REPORT_INTERVAL = 1000;

/** What keeps a resend from being stored twice, and a late send from landing behind later events. */
export interface Fencing {
  /** Unique to this append and the same on its resends, for a broker that can drop duplicates. */
  readonly token: string;
  /** By `Connection.now`. Others may send later events after it, so a broker that can should refuse to store it then. */
  readonly deadline?: number;
  /** Comes with `deadline`, and is the same throughout a batch. For a broker that has to `revoke` instead. */
  readonly term?: string;
}

export interface Outgoing extends Fencing {
  readonly type: string;
  readonly body: Body;
  /** Undefined for the shared route. */
  readonly partition: number | undefined;
  /** The one group that gets it, whatever that group's bindings. An unknown one is `UNKNOWN_GROUP`. */
  readonly to: string | undefined;
  /** It joins its route this much later. */
  readonly delay: number | undefined;
  /** The engine's own record, in printable ASCII, to hand back with the delivery. Only set along with `to`. */
  readonly note: string | undefined;
  /** For an event that has waited elsewhere: its `Delivery.time`. Never set along with `delay` or `note`. */
  readonly due?: number | undefined;
}

export interface Batching {
  /** The most events in one append. */
  readonly size: number;
  /** The most appends under way at once. */
  readonly parallel: number;
  /** Whether an append is stored in order, and whole or not at all. If not, a key gets one event or run in flight. */
  readonly atomic: boolean;
  /** False if the broker stores a resend whatever its token. The outbox then deletes a key's rows together. */
  readonly dropsDuplicates?: boolean;
}

export interface GroupSpec {
  readonly name: string;
  /** Patterns to collect, on top of those that the group has already. */
  readonly bindings: readonly string[];
  /** Patterns that this instance has a handler for. */
  readonly handles: readonly string[];
  /**
   * - `ordered`: instances compete for the shared route, and each partition has one owner. With `external`, one
   *   instance at a time reads everything.
   * - `unordered`: instances compete for everything.
   * - `broadcast`: each instance gets all that is appended while it is joined.
   */
  readonly mode: "ordered" | "unordered" | "broadcast";
  readonly from: "now" | "beginning";
  /** The queue, subject or stream, written by other software, to read. The group still gets what is sent to it. */
  readonly external: string | undefined;
  /** The longer of the user's `timeout` and `ackWait`, for a broker whose limit differs from group to group. */
  readonly handlerTime?: number | undefined;
}

/**
 * `join` awaits this before it consumes. It gives a token, the same for every instance, if the group was created in
 * place of a deleted one, or has been reset. A group that is new, or that the broker lost, has none.
 */
export type Prepare = (incarnation: string | undefined) => Promise<void>;

export interface GroupStats {
  name: string;
  /** Events that the group has not settled, those being handled or waiting for a retry included. */
  backlog: number;
  /** The `Delivery.time` of the oldest of them, if the broker can tell. Those in key queues may be left out. */
  oldest?: number | undefined;
  dead: number;
  /** The keys that a dead letter holds up, and the events that wait behind those letters. They are not in `backlog`. */
  parked: { keys: number; events: number };
  /** Live instances that are consuming. */
  instances: number;
  bindings: string[];
  /** The last report of each of those instances. One that has only just joined may have none. */
  reports: string[];
}

/** Where a group is to go on from. A number is a `Delivery.time`: no event of that time or later is skipped. */
export type ResetPoint = "beginning" | "now" | number;

export interface ResetCounts {
  /** Events that the group has passed, and would be given. */
  readonly repeat: number;
  /** Events that it has not settled, and never would. */
  readonly skip: number;
}

export interface ResetPlan extends ResetCounts {
  /**
   * Aborts every `Membership.reset` of the group, waits until all have left, and moves the group. Its key queues go, and
   * its dead letters stay. A `join` waits meanwhile, and ends a reset that was cut short. It takes as long as it needs.
   * `whileStopped` is awaited once, when all have left and none can join. If it rejects, the reset is cut short there.
   */
  run(whileStopped: () => Promise<void>): Promise<void>;
}

/** What only some brokers have or need. The engine does without each. */
export interface ConnectionAbilities {
  /** For a broker that takes old deliveries back: the default and the limit of `GroupSpec.handlerTime`. */
  readonly maxHandlerTime: number;
  /** For a broker on which lanebus keeps settled events. */
  readonly retention: Retention;
  /** For a broker whose clock can step: how long ago a `Delivery.time` was, without the steps. */
  ageOf(time: number): number;
  /** What the broker is holding up. Unlike a `problem`, it is no reason to hold appends back. */
  stall(): string | undefined;
  /**
   * For a broker that is not `atomic`: stores one key's events in order, and none unless all before it are. They have no
   * `to` or `delay`. Gives how many it stored, which may be none, and rejects if it cannot tell.
   */
  appendRun(run: readonly Outgoing[]): Promise<number>;
  /** Once it resolves, no append under these terms is stored any more, whichever connection has sent it. */
  revoke(terms: readonly string[]): Promise<void>;
  /** Whether any other bus is at work in the namespace. It may wait for the lease of a dead one to run out. */
  isInUse(): Promise<boolean>;
  /** Rebuilds the `raw` of a message that was stored elsewhere, from its `origin()`. */
  revive(origin: string, body: Body): unknown;
  /**
   * For a broker whose claims have a `store`: the journal of each of the group's routes that has parked events. With a
   * partition, it is the journal of that one, or of the external source, whatever it holds.
   */
  journals(group: string, partition?: number): Promise<string[]>;
  /**
   * For a broker whose backlog can be read without changing it: visits what the group has not settled on a partition, until
   * `stop`. Gives whether that was all.
   */
  peek(group: string, partition: number, visit: (delivery: Delivery) => void, stop: AbortSignal): Promise<boolean>;
  /** Counts, and changes nothing. It takes as long as it needs. */
  planReset(group: string, from: ResetPoint): Promise<ResetPlan>;
}

export interface Connection extends Partial<ConnectionAbilities> {
  readonly partitions: number;
  /** The largest body that can be stored, with a note beside it. */
  readonly maxEventSize: number;
  readonly batching: Batching;
  /** The broker's time in epoch milliseconds, as near as is known. */
  now(): number;
  /** Why the broker cannot be used just now. */
  problem(): string | undefined;
  /** Stores events durably, with a result for each. A rejection fails them all. */
  append(batch: readonly Outgoing[]): Promise<readonly (LanebusError | undefined)[]>;
  /** Creates the group or adds to its bindings. Once it resolves, no later event is missed. */
  declare(group: GroupSpec): Promise<void>;
  /**
   * Calls `consume` for each route that this instance is given, now and later. When that call resolves, the route's
   * acks are flushed and its other deliveries go back to the broker, in order. `report` gives the engine's own text,
   * for the `stats` of every connection.
   */
  join(
    group: GroupSpec,
    consume: (claim: Claim) => Promise<void>,
    report: () => string,
    prepare?: Prepare,
  ): Promise<Membership>;
  /**
   * Copies of the events that are appended from now on with no `to`. No group is touched, and no publisher waits.
   * A broker that keeps none through an outage calls `onGap` once the tap is back.
   */
  tap(pattern: string, onGap?: () => void): Promise<Tap>;
  /** Stops the group collecting a pattern. What it has collected stays. */
  unbind(group: string, pattern: string): Promise<void>;
  deleteGroup(group: string): Promise<void>;
  /** Takes as long as it needs, and can be run again if it is cut short. Only `close` follows it. */
  deleteNamespace(): Promise<void>;
  stats(): Promise<GroupStats[]>;
  deadLetters(group: string): DeadLetterStore;
  starts(group: string): StartCounter;
  /** Leaves nothing that keeps the process alive, even if a membership is still open. */
  close(): Promise<void>;
}

/** The namespace's, in milliseconds or `Infinity`. Opening a connection may lengthen it, and only `set` shortens it. */
export interface Retention {
  get(): Promise<number>;
  set(ms: number): Promise<void>;
}

/** It holds a bounded amount for a slow reader, and may miss events rather than hold more. */
export interface Tap {
  /** Waits for deliveries, through any outage. Undefined once the tap or its connection is closed. */
  read(): Promise<readonly Delivery[] | undefined>;
  /** Leaves nothing on the broker. */
  close(): Promise<void>;
}

export interface Membership {
  /** Aborts when the group is being reset. The engine then lets its handlers end, leaves, and joins again. */
  readonly reset?: AbortSignal;
  /** Why this instance is not consuming as it should. */
  problem(): string | undefined;
  /** While true, this instance counts as one that lacks a handler: the work goes to those that do not, if any is live. */
  setOutdated?(isOutdated: boolean): void;
  /**
   * Drains every claim, which takes as long as `consume` does, and lets other instances have the routes. A handler can outlive
   * its claim, so a reset must also wait for `handlersEnded`, which is given while any is running.
   */
  leave(handlersEnded?: Promise<void>): Promise<void>;
}

/** The right to work on a route, for as long as it lasts. */
export interface Assignment {
  /** Finish what runs, and start nothing. */
  readonly draining: AbortSignal;
  /** Another instance may have the route: abort what runs. `draining` aborts with it. */
  readonly lost: AbortSignal;
  /** Asked before every handler, since a frozen process wakes before its timers do. False once `lost` has aborted. */
  held(): boolean;
  /**
   * While the lease's renewal is late, gives a promise of it. No handler starts meanwhile, since handlers that keep the
   * event loop busy would starve the heartbeat. The promise may never settle, if `draining` aborts.
   */
  readonly renewal?: (() => Promise<void> | undefined) | undefined;
}

export interface FetchLimit {
  readonly events: number;
  readonly bytes: number;
  /** Further events that would fit, for a read that expects to skip many. */
  readonly spare?: number;
}

export interface Claim extends Assignment {
  /** Whether this instance alone reads the route, and in order. If not, instances compete for it. */
  readonly exclusive: boolean;
  readonly partition: number | undefined;
  /**
   * On each owned route of an ordered group. With `external` it is on the source's claim, and the claim that brings the
   * group's replays drains whenever that one does. Without it, no key is parked, and a stuck key can fill the window.
   */
  readonly store?: RouteStore | undefined;
  /** Waits for deliveries, or for `draining`. Never rejects. One event may pass `room.bytes`. */
  read(room: FetchLimit): Promise<readonly Delivery[]>;
  ack(delivery: Delivery): void;
  /**
   * Gets the delivery before each attempt. A broker that takes deliveries back after a time answers false if too little
   * of it is left, and lets that delivery go, to come again.
   */
  held(delivery?: Delivery): boolean;
  /** What is known of earlier deliveries; undefined for a first one. */
  history(delivery: Delivery): History | undefined;
  /** Keeps a count of failed attempts for the route's next owner, where the broker allows. */
  recordAttempts(delivery: Delivery, attempts: number): void;
  /** For an external message that has no handler here: false lets it be acked unhandled. */
  mustKeep(type: string): boolean;
}

export interface History {
  /** The last count given to `recordAttempts`. */
  readonly attempts: number;
  /** How often the event was with an instance that vanished. Too high a guess costs only time, or a repeat. */
  readonly crashes: number;
}

export interface Delivery {
  readonly body: Body;
  /** The type that it was appended with; for an external message, the broker's own type, routing key or subject. */
  readonly type: string;
  readonly note: string | undefined;
  /** When it became due, by the clock of `Connection.now`. */
  readonly time: number | undefined;
  /** The broker's message. */
  readonly raw: unknown;
  /** What `Connection.revive` needs besides the body. */
  origin?(): string;
  /** Only on a message from an external source. */
  readonly external?: ExternalMessage | undefined;
}

export interface ExternalMessage {
  /** The same on every delivery of the message. */
  readonly id: string;
  /** The message has no identity, so `id` may change between deliveries, or be shared with an equal message. */
  readonly anonymous?: boolean;
  /** Objects inside it are new at each reading, so that what a handler does to them does not reach a retry. */
  readonly metadata: Record<string, unknown>;
  /** What `Connection.revive` needs besides the body. */
  origin(): string;
}

export interface StoredLetter {
  readonly id: string;
  readonly body: Body;
  readonly note: string;
  /** In place of the note, for an external message that the broker or other software gave up on. */
  readonly rejected?: RejectedMessage | undefined;
}

export interface RejectedMessage {
  readonly type: string;
  readonly source: string;
  readonly external: ExternalMessage;
  /** In the broker's words. */
  readonly reason: string;
  /** When it was given up on, in epoch milliseconds. */
  readonly time: number;
}

/** Chooses the letters that meet every condition, among those that are there at the call. */
export interface LetterQuery {
  readonly ids?: readonly string[] | undefined;
  /** The id of a letter, which need not be there any more. */
  readonly after?: string | undefined;
  /** From a snapshot: leaves out the letters that came later. Any other text is `INVALID_OPTION`. */
  readonly asOf?: string | undefined;
  /** It never throws. */
  readonly only?: ((letter: StoredLetter) => boolean) | undefined;
}

export interface Snapshot {
  readonly count: number;
  /** Opaque text that tells what was counted from what comes later. It is good in any process. */
  readonly asOf: string;
}

/** An unknown group is `UNKNOWN_GROUP`. Calls that read take as long as they need. */
export interface DeadLetterStore {
  /** `delivery` is acked next. A broker that can only set it aside itself must see to that instead. */
  add(body: Body, note: string, delivery?: Delivery): Promise<void>;
  /** Oldest first. */
  list(query: LetterQuery, limit: number): Promise<StoredLetter[]>;
  snapshot(query: Pick<LetterQuery, "asOf" | "only">): Promise<Snapshot>;
  /**
   * Passes letters to `use` in pages, oldest first, removes each page once `use` has resolved, and gives the count.
   * A group's takes run one at a time, across processes. `stop` ends the wait for that, or the work between two pages.
   */
  take(query: LetterQuery, use: (page: StoredLetter[]) => Promise<void>, stop?: AbortSignal): Promise<number>;
}

/** Durable counts of handler calls that began and never ended. Used only after repeated crashes, so it may be slow. */
export interface StartCounter {
  /** `id` is 32 hexadecimal digits. An unknown one reads 0. */
  read(id: string): Promise<number>;
  /** 0 forgets the id. */
  write(id: string, count: number): Promise<void>;
}
