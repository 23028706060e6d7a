import type { StateStore } from "../../port/driver.ts";
import type { StartCounter } from "../../port/transport.ts";
import { aCount } from "../../support/shapes.ts";
import { keys } from "./keys.ts";
import { type RecordKind, readRecord, updateRecord } from "./state-store.ts";

const STARTS: RecordKind<number> = { shape: aCount, dispensable: true };

export function startCounter(stateStore: StateStore, group: string): StartCounter {
  return {
    read: async (id) => (await readRecord(stateStore, keys.starts(group, id), STARTS)) ?? 0,
    async write(id: string, count: number): Promise<void> {
      if (count === 0) await stateStore.remove(keys.starts(group, id));
      else await updateRecord(stateStore, keys.starts(group, id), STARTS, () => count);
    },
  };
}
