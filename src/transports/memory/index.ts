import { aClock, type Clock } from "../../support/clock.ts";
import { checkOptions } from "../../support/options.ts";
import { unknownNamespace } from "../../transport/errors.ts";
import { connectLog } from "../../transport/log/connection.ts";
import type { Transport } from "../../transport/port.ts";
import { MemoryLog } from "./log.ts";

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
