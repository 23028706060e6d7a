/** What users write, and what it is given. */
import type { EventDefinition } from "../event/define.ts";
import type { BusEvent, Metadata } from "../event/envelope.ts";
import type { HandlerTransaction } from "../port/store.ts";
import type { Published } from "../publish/publisher.ts";
import type { PublishOptions } from "../publish/request.ts";
import type { Awaitable } from "../support/async.ts";

export type Handler<Data = unknown, Extra = unknown, Tx = HandlerTransaction> = (
  data: Data,
  ctx: Context<Data, Tx> & Extra,
) => Awaitable<unknown>;
export type BatchHandler<Data = unknown, Extra = unknown, Tx = HandlerTransaction> = (
  items: Data[],
  batch: BatchContext<Data, Tx> & Extra,
) => Awaitable<unknown>;
export type Filter<Data = unknown> = (event: BusEvent<Data>) => Awaitable<boolean>;

/** What `decode` makes of an external message. What it leaves out keeps its default. */
export interface Decoded {
  type?: string;
  data?: unknown;
  id?: string;
  /** Default 1. */
  revision?: number;
  metadata?: Metadata;
}

/** Why an event was given up on. */
export type FailureReason =
  | "failed"
  | "expired"
  | "unreadable"
  | "invalid"
  | "version-gap"
  | "no-handler"
  | "crashed"
  | "late-replay"
  | "fallback-failed";

export interface Failure {
  readonly reason: FailureReason;
  /** What the handler or the fallback threw, or else a `LanebusError`. */
  readonly error: unknown;
  readonly attempts: number;
}

/** A group, or its name. */
export type GroupRef = string | { readonly name: string };

export interface Publishing {
  /** Resolves once the broker has stored the event. */
  publish<Input>(event: EventDefinition<Input>, data: NoInfer<Input>, options?: PublishOptions): Promise<Published>;
  /** The same, to one group alone, whatever its bindings. */
  send<Input>(
    group: GroupRef,
    event: EventDefinition<Input>,
    data: NoInfer<Input>,
    options?: PublishOptions,
  ): Promise<Published>;
}

/** A handler's second argument. Its `publish` and `send` carry the correlation on. */
export interface Context<Data = unknown, Tx = HandlerTransaction>
  extends Readonly<Omit<BusEvent<Data>, "ttl">>,
    Publishing {
  readonly group: string;
  /** From 1. */
  readonly attempt: number;
  /** Aborts on a timeout, when this instance may have lost the event's partition, and when `stop` runs out of time. */
  readonly signal: AbortSignal;
  /** How long ago the event first became due, by the broker's clock. Undefined if nothing says when that was. */
  readonly lag: number | undefined;
  /** The broker's message. */
  readonly raw: unknown;
  /** In a fallback, why the event was given up on. */
  readonly failure: Failure | undefined;
  /** In a group with `inbox`, the transaction that `publish` and `send` write in too. */
  readonly tx: Tx | undefined;
  /** Settles the event in a group with `ack: "manual"`. Elsewhere it does nothing. */
  ack(): void;
}

/** A batch handler's second argument. */
export interface BatchContext<Data = unknown, Tx = HandlerTransaction> {
  readonly group: string;
  /** The context of each item, in the same order. */
  readonly events: readonly Context<Data, Tx>[];
  /** Aborts on a timeout, when this instance may have lost any event's partition, and when `stop` runs out of time. */
  readonly signal: AbortSignal;
  /** In a group with `inbox`, the one transaction of the whole batch. */
  readonly tx: Tx | undefined;
}

/** What the handlers of a group with `inbox` can count on. */
export interface InTransaction<Tx = HandlerTransaction> {
  readonly tx: Tx;
}

/** The second argument of `currentVersion`. */
export interface VersionContext<Tx = HandlerTransaction> {
  /** In a group with `inbox`, the transaction that the handler will run in. */
  readonly tx: Tx | undefined;
}

export interface VersionOptions<Extra = unknown, Tx = HandlerTransaction> {
  /** Reads the entity's stored version: undefined or null if it is unknown. Turns the version gate on. */
  currentVersion?: (key: string, ctx: VersionContext<Tx> & Extra) => Awaitable<number | null | undefined>;
  /** The version of an unknown entity's first event. Required with `currentVersion`, unless `skipGaps`. */
  firstVersion?: number;
  /** How long an early version waits for a missing one before it is a dead letter. Default 60,000. */
  gapTimeout?: number;
  /** Handles any newer version at once, for a group that hears only some. Default false. */
  skipGaps?: boolean;
}
