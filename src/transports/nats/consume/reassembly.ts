/** Readers that put split entries together again. Only a replayed dead letter can be one. */

import type { Entry, Queue, RouteLog } from "../../../port/driver.ts";
import { ignore } from "../../../support/async.ts";
import { isSplit, type Parts } from "../publish/parts.ts";
import type { NatsEntry } from "./entry.ts";

interface Reassembled extends Entry {
  readonly head?: NatsEntry;
}

function needsReassembly(entry: Entry): boolean {
  return entry.to !== undefined && isSplit((entry as NatsEntry).message);
}

async function reassembleAll(
  parts: Parts,
  entries: readonly Entry[],
  settled: (entry: Entry) => void,
): Promise<Entry[]> {
  const joined: Reassembled[] = [];
  for (const head of entries as NatsEntry[]) {
    if (!needsReassembly(head)) {
      joined.push(head);
      continue;
    }
    const { route, position, type, to, time, raw } = head;
    const whole = await parts.join(head.message);
    if (whole) joined.push({ route, position, type, to, time, raw, ...whole, head });
    else settled(head);
  }
  return joined;
}

export function reassemblingLog(log: RouteLog, parts: Parts): RouteLog {
  const join = <List extends readonly Entry[]>(entries: List): List | Promise<Entry[]> =>
    entries.some(needsReassembly) ? reassembleAll(parts, entries, ignore) : entries;
  return {
    fetch: (positions) => log.fetch(positions).then(join),
    async open(after, stop) {
      const reader = await log.open(after, stop);
      return { read: (limit) => reader.read(limit).then(join), close: () => reader.close() };
    },
  };
}

export function reassemblingQueue(queue: Queue, parts: Parts, group: string): Queue {
  return {
    ...queue,
    async open(assignment) {
      const reader = await queue.open(assignment);
      if (!reader) return undefined;
      const join = (entries: readonly Entry[]): readonly Entry[] | Promise<Entry[]> =>
        entries.some(needsReassembly) ? reassembleAll(parts, entries, (entry) => reader.ack(entry)) : entries;
      return {
        read: (limit) => reader.read(limit).then(join),
        redeliveries: (entry: Reassembled) => reader.redeliveries(entry.head ?? entry),
        ack(entry: Reassembled): void {
          reader.ack(entry.head ?? entry);
          if (entry.head && entry.to === group) parts.removeRest(entry.head.message).catch(ignore);
        },
        close: (skips) => reader.close(skips),
      };
    },
  };
}
