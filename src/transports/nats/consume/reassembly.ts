/** Readers that put split entries together again. Only a replayed dead letter can be one. */

import type { Entry, Queue, RouteLog } from "../../../port/driver.ts";
import { ignore } from "../../../support/async.ts";
import { isSplit, type MessageParts } from "../publish/parts.ts";
import type { NatsEntry } from "./entry.ts";

function isFirstPart(entry: Entry): entry is NatsEntry {
  return entry.to !== undefined && isSplit((entry as NatsEntry).message);
}

/** Leaves out an entry whose other parts are gone, and passes it to `settled`. */
async function reassemble(
  parts: MessageParts,
  entries: readonly Entry[],
  settled: (entry: Entry) => void = ignore,
): Promise<readonly Entry[]> {
  const gone = new Set<Entry>();
  for (const entry of entries.filter(isFirstPart)) {
    const whole = await parts.join(entry.message);
    if (whole) [entry.body, entry.joinedNote] = [whole.body, whole.note];
    else gone.add(entry);
  }
  gone.forEach(settled);
  return gone.size === 0 ? entries : entries.filter((entry) => !gone.has(entry));
}

export function reassemblingLog(log: RouteLog, parts: MessageParts): RouteLog {
  return {
    fetch: async (positions) => [...(await reassemble(parts, await log.fetch(positions)))],
    async open(after, stop, interest) {
      const reader = await log.open(after, stop, interest);
      return {
        read: async (limit) => reassemble(parts, await reader.read(limit)),
        get passed() {
          return reader.passed;
        },
        close: () => reader.close(),
      };
    },
  };
}

export function reassemblingQueue(queue: Queue, parts: MessageParts, group: string): Queue {
  return {
    ...queue,
    async open(assignment) {
      const reader = await queue.open(assignment);
      if (!reader) return undefined;
      return {
        read: async (limit) => reassemble(parts, await reader.read(limit), (entry) => reader.ack(entry)),
        redeliveries: (entry) => reader.redeliveries(entry),
        ack(entry): void {
          reader.ack(entry);
          if (entry.to === group && isFirstPart(entry)) parts.removeRest(entry.message).catch(ignore);
        },
        close: (skips) => reader.close(skips),
      };
    },
  };
}
