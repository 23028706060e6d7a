import type { EventDefinition } from "../event/define.ts";
import type { BusEvent, Metadata } from "../event/envelope.ts";
import type { PatternMap } from "../event/patterns.ts";
import type { Inbox } from "../store/inbox.ts";
import type { Awaitable } from "../support/async.ts";
import type { Clock } from "../support/clock.ts";
import type { Layer } from "../support/compose.ts";
import type { BatchContext, Context, Outlet } from "./context.ts";
import type { ReadAllowance } from "./pace.ts";
import type { Reporter } from "./reporter.ts";
import type { RetryOptions } from "./retry.ts";
import type { VersionGate } from "./version-gate.ts";

export type Handler<Data = unknown, Extra = unknown> = (data: Data, ctx: Context<Data> & Extra) => Awaitable<unknown>;
export type BatchHandler<Data = unknown, Extra = unknown> = (
  items: Data[],
  batch: BatchContext<Data> & Extra,
) => Awaitable<unknown>;
export type Filter<Data = unknown> = (event: BusEvent<Data>) => Awaitable<boolean>;

/** What `decode` makes of an external message. What it leaves out keeps its default. */
export interface Decoded {
  type?: string;
  data?: unknown;
  id?: string;
  metadata?: Metadata;
}

/** At most `max` handler calls start in any `per` milliseconds. */
export interface RateLimitOptions {
  max: number;
  per: number;
}

export interface BatchSettings {
  readonly handler: BatchHandler;
  readonly size: number;
  readonly wait: number;
}

export type Flow = typeof import("./flow/index.ts");

/** One call of `group.on`, which gives it a `handler`, or of `group.onBatch`, which gives it a `batch`. */
export interface Listener {
  readonly definition: EventDefinition | undefined;
  readonly handler: Handler | undefined;
  readonly batch: BatchSettings | undefined;
  readonly filter: Filter | undefined;
  readonly gate: VersionGate | undefined;
}

export interface ExternalSettings {
  readonly source: string;
  readonly decode: ((raw: unknown) => Decoded) | undefined;
  readonly key: ((event: BusEvent) => string | number) | undefined;
}

/** A group's options, with the defaults filled in. */
export interface ConsumerSettings {
  readonly group: string;
  readonly listeners: PatternMap<Listener>;
  readonly concurrency: number;
  readonly ordered: boolean;
  readonly broadcast: boolean;
  readonly retry: RetryOptions;
  readonly breaker: boolean;
  readonly timeout: number | undefined;
  /** Undefined unless acks are manual. */
  readonly ackWait: number | undefined;
  readonly ttl: number | undefined;
  readonly filter: Filter | undefined;
  readonly fallback: Handler | undefined;
  readonly external: ExternalSettings | undefined;
  readonly inbox: Inbox | undefined;
  readonly middleware: readonly Layer<Context>[];
  readonly batchMiddleware: readonly Layer<BatchContext>[];
  /** 0 if no handler takes batches. */
  readonly largestBatch: number;
  readonly rateLimit: RateLimitOptions | undefined;
  /** Loaded only if one of those two needs it. */
  readonly flow: Flow | undefined;
  readonly readAllowance: ReadAllowance;
  readonly clock: Clock;
  readonly reporter: Reporter;
  readonly outlet: Outlet;
}
