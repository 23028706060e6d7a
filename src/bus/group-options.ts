import type { Context, Decoded, Failure, Filter, VersionOptions } from "../consume/handler.ts";
import type { Hooks } from "../consume/observe/reporter.ts";
import type { RateLimitOptions } from "../consume/settings.ts";
import type { RetryOptions } from "../consume/settle/retry.ts";
import type { EventDefinition } from "../event/define.ts";
import type { BusEvent } from "../event/envelope.ts";
import type { HandlerTransaction, OrmAdapter } from "../port/store.ts";
import type { Transport } from "../port/transport.ts";
import type { Awaitable } from "../support/async.ts";
import {
  aBoolean,
  aFunction,
  anInteger,
  anObject,
  checkOptions,
  checkValue,
  durationFrom,
  either,
  integerFrom,
  invalidOption,
  isRecord,
  oneOf,
  type Rules,
  rule,
  someText,
} from "../support/options.ts";
import { aTransport, checkHooks, type Middleware } from "./options.ts";

export interface GroupOptions<Tx = HandlerTransaction> {
  /** Handlers running at once in this instance. Default 32; 1 for an `external` group with no `key`. */
  concurrency?: number;
  retry?: RetryOptions;
  /** Aborts `ctx.signal` and fails the attempt. Default: none. */
  timeout?: number;
  /** With "manual", only `ctx.ack()` settles an event. Default "auto". */
  ack?: "auto" | "manual";
  /** How long a manual ack may take before the attempt fails. Default 30,000. */
  ackWait?: number;
  /** False acks the event without handling it. */
  filter?: Filter;
  /** An event that has been due for longer than this at its turn expires. Default: none. */
  ttl?: number;
  /** Takes what failed for good or expired. If it throws, the event is a dead letter. */
  fallback?(data: unknown, ctx: Context<unknown, Tx> & { readonly failure: Failure }): Awaitable<unknown>;
  /** Where a new group starts. Default "now". */
  from?: "now" | "beginning";
  /** False ignores keys: instances compete for every event. Default true. */
  ordered?: boolean;
  /** A dead letter holds its key's later events back until it is replayed or dropped. Default true, if ordered. */
  parkKeys?: boolean;
  /** Every instance gets its own copy, while it runs. Default false. */
  broadcast?: boolean;
  /** Puts this group on another transport than the bus's. */
  transport?: Transport;
  /** The queue, subject or stream, written by other software, to consume. */
  external?: string;
  /** Reads an external message, given the broker's own object. */
  decode?(raw: unknown): Decoded;
  /** Orders an external source. One instance at a time then reads it. */
  key?(event: BusEvent): string | number;
  /** At most `max` handler calls start in any `per` ms, in this instance. A batch is one call. Default: none. */
  rateLimit?: RateLimitOptions;
  /** Slows a handler to one try a second, spending no attempts, while it fails on everything. Default true. */
  breaker?: boolean;
  /** Handles each event once, in a transaction, `ctx.tx`: the store's, or that of an adapter's ORM. Default false. */
  inbox?: boolean | OrmAdapter;
  hooks?: Hooks;
}

export interface HandlerOptions<Data = unknown, Extra = unknown, Tx = HandlerTransaction>
  extends VersionOptions<Extra, Tx> {
  /** False acks the event without handling it. */
  filter?: Filter<Data>;
  /** With false, the handler gets only what is sent to the group. Default true. */
  bind?: boolean;
}

export interface BatchOptions<Data = unknown, Extra = unknown, Tx = HandlerTransaction>
  extends HandlerOptions<Data, Extra, Tx> {
  /** The most events in one call, up to 1,000. Default 100. */
  size?: number;
  /** How long an event that could run waits for its batch to fill. Default 50. */
  wait?: number;
}

const HANDLER_RULES: Rules<HandlerOptions> = {
  filter: aFunction,
  bind: aBoolean,
  currentVersion: aFunction,
  firstVersion: anInteger,
  gapTimeout: durationFrom(1),
  skipGaps: aBoolean,
};

const BATCH_RULES: Rules<BatchOptions> = { size: integerFrom(1, 1000), wait: durationFrom(0), ...HANDLER_RULES };

const RATE_RULES: Rules<RateLimitOptions> = { max: integerFrom(1, 1_000_000), per: durationFrom(1) };

const RETRY_RULES: Rules<RetryOptions> = {
  attempts: either(integerFrom(1), oneOf(Infinity)),
  delay: either(durationFrom(0), aFunction),
  maxDelay: durationFrom(0),
  when: aFunction,
};

const anOrmAdapter = rule(
  "an adapter from lanebus/orm, such as fromTypeOrm(dataSource)",
  (value) => isRecord(value) && typeof value.capacity === "function" && typeof value.transaction === "function",
);

export const GROUP_RULES: Rules<GroupOptions> = {
  concurrency: integerFrom(1, 100_000),
  retry: anObject,
  timeout: durationFrom(1),
  ack: oneOf("auto", "manual"),
  ackWait: durationFrom(1),
  filter: aFunction,
  ttl: durationFrom(1),
  fallback: aFunction,
  from: oneOf("now", "beginning"),
  ordered: aBoolean,
  parkKeys: aBoolean,
  broadcast: aBoolean,
  transport: aTransport,
  external: someText,
  decode: aFunction,
  key: aFunction,
  rateLimit: anObject,
  breaker: aBoolean,
  inbox: either(aBoolean, anOrmAdapter),
  hooks: anObject,
};

function refuseAny(owner: string, contradictions: [found: unknown, message: string][]): void {
  for (const [found, message] of contradictions) if (found) throw invalidOption(`In ${owner}, ${message}.`);
}

function checkRateLimit(owner: string, limit: RateLimitOptions): void {
  checkOptions(owner, limit, RATE_RULES);
  for (const name of ["max", "per"] as const) checkValue(`"${name}" of ${owner}`, limit[name], RATE_RULES[name]);
}

export function checkBatchOptions(
  pattern: string,
  definition: EventDefinition | undefined,
  options: BatchOptions,
  group: GroupOptions,
  middleware: readonly Middleware[],
): void {
  const owner = `onBatch("${pattern}")`;
  refuseAny(owner, [
    [
      group.ack === "manual",
      `the group's ack: "manual" cannot be used: a batch is acked when its handler resolves. Use another group`,
    ],
    [
      middleware.some((each) => each.handle && !each.handleBatch),
      "a middleware's handle would be passed over. Give that middleware a handleBatch too",
    ],
  ]);
  checkOptions(owner, options, BATCH_RULES);
  checkGate(owner, definition, options, group);
}

export function checkGroupOptions(name: string, options: GroupOptions): void {
  const owner = `group("${name}")`;
  checkOptions(owner, options, GROUP_RULES);
  if (options.retry) checkOptions(`retry in ${owner}`, options.retry, RETRY_RULES);
  if (options.rateLimit) checkRateLimit(`rateLimit in ${owner}`, options.rateLimit);
  checkHooks(options.hooks);
  const { retry: { delay, maxDelay = Infinity } = {}, external, key, ordered } = options;
  refuseAny(owner, [
    [options.ackWait && options.ack !== "manual", `ackWait needs ack: "manual"`],
    [(options.decode || key) && !external, "decode and key need external; other events get a key in defineEvent()"],
    [external && options.broadcast, "external and broadcast cannot be combined"],
    [external && ordered === true && !key, "an external group needs a key to be ordered"],
    [options.inbox && options.ack === "manual", `inbox and ack: "manual" cannot be combined: the commit is the ack`],
    [
      options.inbox && options.broadcast,
      "inbox and broadcast cannot be combined: only one instance would get each event",
    ],
    [
      options.parkKeys && (options.broadcast || ordered === false || (external && !key)),
      "parkKeys needs an ordered group that is no broadcast",
    ],
    [key && ordered === false, "key and ordered: false cannot be combined"],
    [typeof delay === "number" && delay > maxDelay, "retry.delay must not exceed retry.maxDelay"],
  ]);
}

export function checkHandlerOptions(
  pattern: string,
  definition: EventDefinition | undefined,
  options: HandlerOptions,
  group: GroupOptions,
): void {
  const owner = `on("${pattern}")`;
  checkOptions(owner, options, HANDLER_RULES);
  checkGate(owner, definition, options, group);
}

function checkGate(
  owner: string,
  definition: EventDefinition | undefined,
  options: VersionOptions,
  group: GroupOptions,
): void {
  const { currentVersion: gated, firstVersion, gapTimeout, skipGaps } = options;
  refuseAny(owner, [
    [!gated && (firstVersion ?? gapTimeout ?? skipGaps) !== undefined, "the version options need currentVersion"],
    [
      gated && firstVersion === undefined && !skipGaps,
      "currentVersion needs firstVersion, such as 0 or 1, or skipGaps",
    ],
    [gated && definition && !definition.version, "currentVersion needs an event that is defined with a version"],
    [gated && group.external && !(group.key && definition), "currentVersion needs the group's key and a defined event"],
    [gated && group.ordered === false, "currentVersion needs an ordered group"],
  ]);
}
