import type { BusOptions } from "../index.ts";
import { aBoolean, checkOptions, durationFrom, either, type Rules, rule } from "../support/options.ts";

/** The token of the bus. A test overrides it with `createTestBus()`. */
export const LANEBUS: symbol = Symbol.for("lanebus.bus");
export const LANEBUS_OPTIONS: symbol = Symbol.for("lanebus.options");

export interface LifecycleOptions {
  /** Which groups this process runs: all, none, or those with these names. Default true. */
  consume?: boolean | readonly string[];
  /** How long the application's shutdown waits for running handlers. Default 20,000. */
  stopTimeout?: number;
}

export interface LanebusModuleOptions extends BusOptions, LifecycleOptions {}

const RULES: Rules<LifecycleOptions> = {
  consume: either(aBoolean, rule("a list of group names", Array.isArray)),
  stopTimeout: durationFrom(0),
};

export function lifecycleOptionsOf({
  consume = true,
  stopTimeout = 20_000,
}: LifecycleOptions): Required<LifecycleOptions> {
  const options = { consume, stopTimeout };
  checkOptions("LanebusModule", options, RULES);
  return options;
}
