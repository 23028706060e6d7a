import { logTransport } from "../../kit/log/connection.ts";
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
  return logTransport("memory", ({ namespace, mustExist }) => {
    if (mustExist && !namespaces.has(namespace)) throw unknownNamespace(namespace);
    const log = namespaces.get(namespace) ?? new MemoryLog(options.clock, () => namespaces.delete(namespace));
    namespaces.set(namespace, log);
    return log;
  });
}
