import type { StartCounter } from "../port.ts";
import { keys } from "./keys.ts";
import { type Ledger, type RecordKind, readRecord, updateRecord } from "./ledger.ts";
import { aCount } from "./shapes.ts";

const STARTS: RecordKind<number> = { shape: aCount, dispensable: true };

export function startCounter(ledger: Ledger, group: string): StartCounter {
  return {
    read: async (id) => (await readRecord(ledger, keys.starts(group, id), STARTS)) ?? 0,
    async write(id: string, count: number): Promise<void> {
      if (count === 0) await ledger.remove(keys.starts(group, id));
      else await updateRecord(ledger, keys.starts(group, id), STARTS, () => count);
    },
  };
}
