import type { BatchContext, Context } from "../consume/handler.ts";
import type { Hooks, Logger } from "../consume/observe/reporter.ts";
import { checkName } from "../event/names.ts";
import type { Store } from "../port/store.ts";
import { MAX_PARTITIONS, type Transport } from "../port/transport.ts";
import type { OutgoingEvent } from "../publish/publisher.ts";
import { aClock, type Clock } from "../support/clock.ts";
import type { Layer } from "../support/compose.ts";
import {
  aBoolean,
  aFunction,
  anObject,
  checkOptions,
  checkValue,
  durationFrom,
  either,
  integerFrom,
  isRecord,
  oneOf,
  type Rule,
  type Rules,
  rule,
} from "../support/options.ts";

/** Each function wraps the step in Koa's style: do something, `await next()`, do something more. */
export interface Middleware {
  /** Runs after validation. If it never calls `next`, the event is not sent. */
  publish?: Layer<OutgoingEvent>;
  /** Runs around each call of a handler or a fallback. */
  handle?: Layer<Context>;
  /** Runs around each call of an `onBatch` handler, which needs it of every middleware that has `handle`. */
  handleBatch?: Layer<BatchContext>;
  /** Called once for each group of the bus, to give hooks that watch that group. */
  watch?(group: string): Omit<Hooks, "onError">;
}

export interface BusOptions {
  transport: Transport;
  /** The database for `tx` and `inbox`, such as `postgresStore(pool)`. The `postgres` transport brings its own. */
  store?: Store;
  /** For a bus with an outbox: it starts, and stays `ready`, while the broker is down. Default false. */
  tolerateOutage?: boolean;
  /** Buses in different namespaces share a broker and nothing else. Default "default". */
  namespace?: string;
  /** With false, a namespace that is not there is `UNKNOWN_NAMESPACE`, and nothing is created. Default true. */
  createNamespace?: boolean;
  /** The `source` of the events that this bus publishes. Default "lanebus". */
  service?: string;
  /** How many instances of a group can share its keyed events. Fixed when the namespace is created. Default 16. */
  partitions?: number;
  /** How long settled events are kept. Connecting never shortens it: `setRetention` does. A new namespace has 7 days. */
  retention?: number;
  /** How long `publish` waits for a broker that confirms nothing. Default 30,000. */
  publishTimeout?: number;
  /** How long the `dedupe` value of a publish is remembered. Default a day. */
  dedupeWindow?: number;
  /** In bytes, with the envelope. Default 1,000,000, or the broker's limit if that is lower. */
  maxEventSize?: number;
  /** Escapes what CloudEvents forbids in a key or an id, such as a newline. 0.1.0 cannot undo that. Default false. */
  escapeAttributes?: boolean;
  /** Default: the console. */
  logger?: Logger;
  hooks?: Hooks;
  /** The first is outermost. */
  middleware?: Middleware | readonly Middleware[];
  /** For tests: what retries and time limits go by. Give `memory()` the same one. Default: the system's. */
  clock?: Clock;
}

export const DEFAULT_PUBLISH_TIMEOUT = 30_000;
export const DEFAULT_MAX_EVENT_SIZE = 1_000_000;

export const aTransport: Rule = rule(
  "a transport, such as memory() or nats(url)",
  (value) => isRecord(value) && typeof value.open === "function",
);

const HOOK_RULES: Rules<Hooks> = {
  onEvent: aFunction,
  onAck: aFunction,
  onNack: aFunction,
  onDeadLetter: aFunction,
  onError: aFunction,
};

const MIDDLEWARE_RULES: Rules<Middleware> = {
  publish: aFunction,
  handle: aFunction,
  handleBatch: aFunction,
  watch: aFunction,
};

const checkedLater: Rule = rule("anything", () => true);

export const aRetention: Rule = either(durationFrom(0), oneOf(Infinity));

const RULES: Rules<BusOptions> = {
  transport: aTransport,
  store: rule(
    "a store, such as postgresStore(pool)",
    (value) => isRecord(value) && typeof value.session === "function",
  ),
  tolerateOutage: aBoolean,
  namespace: checkedLater,
  createNamespace: aBoolean,
  service: rule(
    "a name or URI of up to 200 characters, with no spaces or quotes",
    (value) => typeof value === "string" && /^[\w.:/@+~%#?=&-]{1,200}$/.test(value),
  ),
  partitions: integerFrom(1, MAX_PARTITIONS),
  retention: aRetention,
  publishTimeout: durationFrom(1),
  dedupeWindow: durationFrom(1),
  maxEventSize: integerFrom(256),
  escapeAttributes: aBoolean,
  logger: rule(
    "an object with warn and error functions",
    (value) => typeof (value as Logger | null)?.warn === "function" && typeof (value as Logger).error === "function",
  ),
  hooks: anObject,
  clock: aClock,
  middleware: rule("an object with publish or handle, or an array of them", (value) => [value].flat().every(isRecord)),
};

export function checkHooks(hooks: Hooks | undefined): void {
  if (hooks) checkOptions("hooks", hooks, HOOK_RULES);
}

export function checkBusOptions(options: BusOptions): void {
  checkOptions("createBus()", options, RULES);
  checkValue(`"transport" of createBus()`, options.transport, aTransport);
  if (options.namespace !== undefined) checkName("namespace", options.namespace);
  checkHooks(options.hooks);
  for (const middleware of [options.middleware ?? []].flat()) checkOptions("middleware", middleware, MIDDLEWARE_RULES);
}
