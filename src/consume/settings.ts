import type { EventDefinition } from "../event/define.ts";
import type { BusEvent } from "../event/envelope.ts";
import type { PatternMap } from "../event/patterns.ts";
import type { Published } from "../publish/publisher.ts";
import type { PublishOptions } from "../publish/request.ts";
import type { Clock } from "../support/clock.ts";
import type { Layer } from "../support/compose.ts";
import type {
  BatchContext,
  BatchHandler,
  Context,
  Decoded,
  Filter,
  GroupRef,
  Handler,
  VersionOptions,
} from "./handler.ts";
import type { Reporter } from "./observe/reporter.ts";
import type { RetryOptions } from "./settle/retry.ts";

/** The bus's own `publish`, or its `send` if there is a `to`. `cause` is the event whose handler calls it. */
export type PublishFn = (
  to: GroupRef | undefined,
  event: EventDefinition,
  data: unknown,
  options: PublishOptions | undefined,
  cause: BusEvent | undefined,
) => Promise<Published>;

export type VersionSettings = VersionOptions & Required<Pick<VersionOptions, "currentVersion" | "gapTimeout">>;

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

/** One call of `group.on`, which gives it a `handler`, or of `group.onBatch`, which gives it a `batch`. */
export interface Listener {
  readonly pattern: string;
  readonly definition: EventDefinition | undefined;
  readonly handler: Handler | undefined;
  readonly batch: BatchSettings | undefined;
  readonly filter: Filter | undefined;
  readonly gate: VersionSettings | undefined;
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
  readonly handlerCount: number;
  readonly concurrency: number;
  readonly ordered: boolean;
  readonly broadcast: boolean;
  readonly parkKeys: boolean;
  readonly retry: RetryOptions;
  readonly breaker: boolean;
  readonly timeout: number | undefined;
  /** Undefined unless acks are manual. */
  readonly ackWait: number | undefined;
  readonly ttl: number | undefined;
  readonly filter: Filter | undefined;
  readonly fallback: Handler | undefined;
  readonly external: ExternalSettings | undefined;
  readonly middleware: readonly Layer<Context>[];
  readonly batchMiddleware: readonly Layer<BatchContext>[];
  /** 0 if no handler takes batches. */
  readonly largestBatch: number;
  readonly rateLimit: RateLimitOptions | undefined;
  readonly clock: Clock;
  readonly reporter: Reporter;
  readonly publish: PublishFn;
  /** Told when this instance meets a revision that it does not know, and when that was long ago. */
  onOutdated(isOutdated: boolean): void;
}
