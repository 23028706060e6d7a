/** What a group's options come to, for the transport and for the consumer. */
import type { Handler } from "../consume/handler.ts";
import type { ConsumerSettings } from "../consume/settings.ts";
import { unsupported } from "../port/errors.ts";
import type { Connection, GroupSpec } from "../port/transport.ts";
import type { HandlerDescription } from "./description.ts";
import type { GroupOptions } from "./group-options.ts";

const DEFAULT_CONCURRENCY = 32;
const DEFAULT_ACK_WAIT = 30_000;

type Policy = Pick<
  ConsumerSettings,
  | "concurrency"
  | "rateLimit"
  | "ordered"
  | "broadcast"
  | "parkKeys"
  | "retry"
  | "breaker"
  | "timeout"
  | "ackWait"
  | "ttl"
  | "filter"
  | "fallback"
  | "external"
>;

function isOrdered({ external, key, ordered = true }: GroupOptions): boolean {
  return external === undefined ? ordered : key !== undefined;
}

export function specOf(name: string, options: GroupOptions, handlers: readonly HandlerDescription[]): GroupSpec {
  const { broadcast, from = "now", external, timeout = 0, ackWait = 0 } = options;
  const handlerTime = Math.max(timeout, ackWait) || undefined;
  const mode = broadcast ? "broadcast" : isOrdered(options) ? "ordered" : "unordered";
  const handles = handlers.map(({ pattern }) => pattern);
  const bindings = handlers.flatMap(({ pattern, bound }) => (bound ? pattern : []));
  return { name, bindings, handles, mode, from, external, handlerTime };
}

/** Fills in the defaults, which shrink to the broker's limit. */
export function policyOf(options: GroupOptions, { maxHandlerTime }: Connection): Policy {
  const { external: source, decode, key } = options;
  const ackWait = options.ackWait ?? Math.min(DEFAULT_ACK_WAIT, maxHandlerTime ?? Infinity);
  return {
    concurrency: options.concurrency ?? (source !== undefined && !key ? 1 : DEFAULT_CONCURRENCY),
    rateLimit: options.rateLimit && { ...options.rateLimit },
    ordered: isOrdered(options),
    broadcast: options.broadcast ?? false,
    parkKeys: options.parkKeys ?? (isOrdered(options) && !options.broadcast),
    retry: options.retry ?? {},
    breaker: options.breaker ?? true,
    timeout: options.timeout ?? maxHandlerTime,
    ackWait: options.ack === "manual" ? ackWait : undefined,
    ttl: options.ttl,
    filter: options.filter,
    fallback: options.fallback as Handler | undefined,
    external: source === undefined ? undefined : { source, decode, key },
  };
}

export function checkTimeLimits(
  options: GroupOptions,
  transport: string,
  { maxHandlerTime = Infinity }: Connection,
): void {
  for (const option of ["timeout", "ackWait"] as const) {
    const value = options[option] ?? 0;
    if (value <= maxHandlerTime) continue;
    const remedy = `The broker takes old deliveries back, so use ${maxHandlerTime} or less.`;
    throw unsupported(transport, `${option}: ${value}`, remedy);
  }
}
