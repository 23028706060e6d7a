import { connectLog } from "../../kit/log/connection.ts";
import { unknownNamespace } from "../../port/errors.ts";
import type { Transport } from "../../port/transport.ts";
import { aClock, type Clock } from "../../support/clock.ts";
import { checkOptions } from "../../support/options.ts";
import { MemoryLog } from "./driver.ts";

export interface MemoryOptions {
  /** For tests: what delays and ages go by. Default: the system's, without its steps. */
  clock?: Clock;
}

/** A broker inside this process. Buses that share the returned value are instances on one broker. */
export function memory(options: MemoryOptions = {}): Transport {
  checkOptions("memory()", options, { clock: aClock });
  const namespaces = new Map<string, MemoryLog>();
  return {
    name: "memory",
    async open(settings) {
      if (settings.mustExist && !namespaces.has(settings.namespace)) throw unknownNamespace(settings.namespace);
      const log = namespaces.get(settings.namespace) ?? new MemoryLog(options.clock);
      namespaces.set(settings.namespace, log);
      return connectLog(log, settings);
    },
  };
}
