import { LanebusError } from "../../errors.ts";
import type { BusEvent } from "../../event/envelope.ts";
import { isThenable } from "../../support/async.ts";
import { explain, framesOf, printable } from "../../support/describe.ts";
import type { Failure } from "../handler.ts";

/** Hooks only watch: they are not awaited, and one that throws changes nothing. */
export interface Hooks {
  /** A handler is about to be called, on each attempt. */
  onEvent?(event: BusEvent): unknown;
  /** The handler succeeded. */
  onAck?(event: BusEvent): unknown;
  /** An attempt failed. `error` is what was thrown. */
  onNack?(event: BusEvent, error: unknown): unknown;
  /** A dead letter has been stored. */
  onDeadLetter?(event: BusEvent, failure: Failure): unknown;
  /** Anything went wrong, with an event or with the broker. Without this hook, errors are logged. */
  onError?(error: LanebusError, event?: BusEvent): unknown;
}

/** `console` and pino both fit. */
export interface Logger {
  warn(details: object, message: string): void;
  error(details: object, message: string): void;
}

function logToConsole(level: "warn" | "error"): Logger["warn"] {
  return (details: { err?: Error }, message) => {
    console[level]("lanebus: %s", message, ...framesOf(details.err?.cause));
  };
}

export const consoleLogger: Logger = { warn: logToConsole("warn"), error: logToConsole("error") };

/** Tells the hooks of a bus, and of one group, what happened. */
export class Reporter {
  readonly #logger: Logger;
  readonly #hooks: readonly Hooks[];
  readonly #group: string | undefined;

  constructor(logger: Logger, hooks: readonly (Hooks | undefined)[], group?: string) {
    this.#logger = logger;
    this.#hooks = hooks.filter((each) => each !== undefined);
    this.#group = group;
  }

  forGroup(group: string, hooks: readonly (Hooks | undefined)[]): Reporter {
    return new Reporter(this.#logger, [...hooks, ...this.#hooks], group);
  }

  emit<Name extends keyof Hooks>(name: Name, ...args: Parameters<NonNullable<Hooks[Name]>>): void {
    for (const hooks of this.#hooks) {
      const hook = hooks[name] as ((...args: unknown[]) => unknown) | undefined;
      if (!hook) continue;
      try {
        const result = hook.apply(hooks, args);
        if (isThenable(result)) result.then(undefined, (cause: unknown) => this.#hookFailed(name, cause));
      } catch (cause) {
        this.#hookFailed(name, cause);
      }
    }
  }

  /** `warn` is for what lanebus will try again. */
  report(level: "warn" | "error", error: LanebusError, event?: BusEvent): void {
    if (this.#hooks.some((hooks) => hooks.onError)) this.emit("onError", error, event);
    else this.log(level, error.message, event, error);
  }

  log(level: "warn" | "error", message: string, event?: BusEvent, err?: LanebusError): void {
    const details = { err, group: this.#group, event: event && { id: event.id, type: event.type, key: event.key } };
    try {
      this.#logger[level](details, printable(message));
    } catch {
      // A broken logger leaves nowhere to tell.
    }
  }

  #hookFailed(name: keyof Hooks, cause: unknown): void {
    const message = `The ${name} hook threw: ${explain(cause)}. Fix the hook.`;
    const error = new LanebusError("HOOK_FAILED", message, { cause });
    if (name === "onError") this.log("error", error.message, undefined, error);
    else this.report("error", error);
  }
}

/** Names an event in a message. */
export function label(event: BusEvent, group: string): string {
  return `Event ${event.id} (${event.type}) in group "${group}"`;
}
