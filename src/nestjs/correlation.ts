import { AsyncLocalStorage } from "node:async_hooks";
import type { Bus, Context, PublishOptions } from "../index.ts";
import { CAUSE } from "../support/instrumenting.ts";

type CausedOptions = PublishOptions & { [CAUSE]?: Context };

/**
 * Makes the event in the returned storage the cause of what `bus` publishes. The bus itself is changed, so that one
 * that a test provides carries the correlation on too.
 */
export function carryCorrelation(bus: Bus): AsyncLocalStorage<Context> {
  const handled = new AsyncLocalStorage<Context>();
  const publish = bus.publish.bind(bus);
  const send = bus.send.bind(bus);
  const caused = (options: PublishOptions | undefined): CausedOptions | undefined => {
    const cause = handled.getStore();
    return cause ? { ...options, [CAUSE]: cause } : options;
  };
  bus.publish = (event, data, options) => publish(event, data, caused(options));
  bus.send = (group, event, data, options) => send(group, event, data, caused(options));
  return handled;
}
