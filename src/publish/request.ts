/** One call of `publish` or `send`: its options, checked, and the event that it stands for. */
import { randomUUID } from "node:crypto";
import { anEvent, derive, type EventDefinition, revisionOf, versionOf } from "../event/define.ts";
import type { BusEvent, Metadata } from "../event/envelope.ts";
import { snapshot } from "../event/json.ts";
import { toKey } from "../event/names.ts";
import type { Transaction } from "../port/store.ts";
import type { Clock } from "../support/clock.ts";
import { CAUSE } from "../support/instrumenting.ts";
import {
  aDate,
  checkOptions,
  checkValue,
  durationFrom,
  either,
  invalidOption,
  isRecord,
  type Rule,
  type Rules,
  rule,
  someText,
} from "../support/options.ts";
import type { Batcher } from "./batcher.ts";
import type { Address } from "./pending-publish.ts";

export interface PublishOptions {
  /** Any JSON, for handlers to read as `ctx.metadata`. */
  metadata?: Metadata;
  /** Takes the place of the definition's key. */
  key?: string | number;
  /** Default: a random UUID. */
  id?: string;
  /** Names the chain that the event is part of, such as by a request's id. Default: the handled event's, or `id`. */
  correlationId?: string;
  /** The event is due, and joins its key's order, this much later. */
  delay?: number;
  /** The same as `delay`, until this time by the publisher's clock. One that has passed is no delay. */
  at?: Date;
  /** Of the publishes of a type with this value, only the first in `dedupeWindow` goes out. Needs a store. */
  dedupe?: string | number | undefined;
  /** The event expires once it has been due for this long. */
  ttl?: number;
  /** A client with an open transaction, to write the event in. It goes out if that commits. Needs a store. */
  tx?: Transaction | undefined;
}

export interface Destination {
  /** The first is awaited before the rest are written to. */
  readonly batchers: readonly [Batcher, ...Batcher[]];
  readonly group: string | undefined;
}

export interface Request {
  readonly destination: Destination;
  readonly definition: EventDefinition;
  readonly options: PublishOptions;
  /** The event whose handler is publishing. */
  readonly cause: BusEvent | undefined;
  readonly admit?: Admit;
}

/** Decides, once the event has its place in its key's order, whether to `send` it. */
export type Admit = (address: Address, body: string, id: string, send: () => Promise<void>) => Promise<void>;

const anId: Rule = rule(
  "a string of 1 to 256 characters",
  (value) => typeof value === "string" && /^.{1,256}$/s.test(value),
);

const RULES: Rules<PublishOptions> = {
  metadata: rule("a plain object", (value) => isRecord(value) && !(Symbol.iterator in value)),
  key: rule("a string or a number", (value) => typeof value === "string" || typeof value === "number"),
  id: anId,
  correlationId: anId,
  delay: durationFrom(0),
  at: aDate,
  dedupe: either(someText, rule("a finite number", Number.isFinite)),
  ttl: durationFrom(1),
  tx: rule(
    "a client that is in a transaction and has pg's query(), or an ORM's through lanebus/orm",
    (value) => typeof (value as Transaction | null)?.query === "function",
  ),
};

const NO_OPTIONS: PublishOptions = {};

let clockMs = Number.NaN;
let clockText = "";

function isoTime(now: number): string {
  if (now !== clockMs) [clockMs, clockText] = [now, new Date(now).toISOString()];
  return clockText;
}

export function requestOf(
  destination: Destination,
  definition: EventDefinition,
  options: (PublishOptions & { [CAUSE]?: BusEvent }) | undefined,
  cause: BusEvent | undefined,
  clock: Clock,
): Request {
  checkValue("The event to publish", definition, anEvent);
  if (options === undefined) return { destination, definition, options: NO_OPTIONS, cause };
  checkOptions("publish()", options, RULES);
  // The event may be built after the call has returned, and the caller may reuse its options by then.
  const { id, correlationId, key, at, ttl, metadata } = options;
  if (at && options.delay !== undefined) throw invalidOption("In publish(), at and delay cannot be combined.");
  const delay = at ? Math.max(0, at.getTime() - clock.now()) : options.delay;
  return {
    destination,
    definition,
    options: { id, correlationId, key, delay, ttl, metadata: snapshot({ ...metadata }, true) },
    cause: cause ?? options[CAUSE],
  };
}

export function addressOf({ destination, options }: Request, { type, key }: BusEvent): Address {
  return { type, key, to: destination.group, delay: options.delay || undefined };
}

export function eventOf({ definition, options, cause }: Request, data: unknown, source: string, now: number): BusEvent {
  const id = options.id ?? randomUUID();
  const keyed = options.key !== undefined || definition.key !== undefined;
  return {
    id,
    type: definition.type,
    key: keyed ? toKey(options.key ?? derive(definition, "key", data), definition.type) : undefined,
    version: versionOf(definition, data),
    revision: revisionOf(definition),
    data,
    metadata: options.metadata ?? {},
    time: isoTime(now),
    source,
    correlationId: options.correlationId ?? cause?.correlationId ?? id,
    causationId: cause?.id,
    ttl: options.ttl === undefined ? undefined : Math.ceil(options.ttl),
    traceparent: cause?.traceparent,
  };
}
