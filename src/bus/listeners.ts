import type { BatchHandler, Handler, VersionOptions } from "../consume/handler.ts";
import type { Listener, VersionSettings } from "../consume/settings.ts";
import { anEvent, type EventDefinition } from "../event/define.ts";
import { checkPattern } from "../event/names.ts";
import { aFunction, checkValue } from "../support/options.ts";
import type { HandlerDescription } from "./description.ts";
import {
  type BatchOptions,
  checkBatchOptions,
  checkHandlerOptions,
  type GroupOptions,
  type HandlerOptions,
} from "./group-options.ts";
import type { Middleware } from "./options.ts";

const DEFAULT_BATCH_SIZE = 100;
const DEFAULT_BATCH_WAIT = 50;
const DEFAULT_GAP_TIMEOUT = 60_000;

/** One call of `on` or `onBatch`, checked. */
export interface Registration extends HandlerDescription {
  readonly listener: Listener;
}

function readTarget(method: string, target: EventDefinition | string, handler: unknown) {
  if (typeof target !== "string") checkValue(`The first argument of ${method}()`, target, anEvent);
  const [pattern, event] = typeof target === "string" ? [target, undefined] : [target.type, target];
  checkPattern(pattern);
  checkValue(`The handler of ${method}("${pattern}")`, handler, aFunction);
  return { pattern, event };
}

function gateOf(options: VersionOptions): VersionSettings | undefined {
  const { currentVersion, firstVersion, skipGaps, gapTimeout = DEFAULT_GAP_TIMEOUT } = options;
  return currentVersion && { currentVersion, firstVersion, skipGaps, gapTimeout };
}

export function singleRegistration(
  target: EventDefinition | string,
  handler: Handler,
  options: HandlerOptions,
  group: GroupOptions,
): Registration {
  const { pattern, event } = readTarget("on", target, handler);
  checkHandlerOptions(pattern, event, options, group);
  const { filter, bind = true } = options;
  const gate = gateOf(options);
  return {
    pattern,
    event,
    bound: bind,
    listener: { pattern, definition: event, handler, batch: undefined, filter, gate },
  };
}

export function batchRegistration(
  target: EventDefinition | string,
  handler: BatchHandler,
  options: BatchOptions,
  group: GroupOptions,
  middleware: readonly Middleware[],
): Registration {
  const { pattern, event } = readTarget("onBatch", target, handler);
  checkBatchOptions(pattern, event, options, group, middleware);
  const { filter, bind = true, size = DEFAULT_BATCH_SIZE, wait = DEFAULT_BATCH_WAIT } = options;
  const listener = {
    pattern,
    definition: event,
    handler: undefined,
    batch: { handler, size, wait },
    filter,
    gate: gateOf(options),
  };
  return { pattern, event, bound: bind, listener };
}
