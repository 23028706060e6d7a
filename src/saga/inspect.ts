import { toKey } from "../event/names.ts";
import type { SagaRecord, SagaTable } from "../port/store.ts";

export interface SagaKey {
  /** As it is stored, before any schema. */
  state: unknown;
  /** Soonest first. `dueAt` is in ISO 8601, and in the past for a timer that is on its way. */
  timers: { name: string; dueAt: string }[];
}

export async function loadKey(table: SagaTable, saga: string, key: string | number): Promise<SagaRecord> {
  const [record] = await table.load({ group: saga, incarnation: "" }, [{ key: toKey(key, saga) }]);
  return record as SagaRecord;
}

export async function inspectKey(table: SagaTable, saga: string, key: string | number): Promise<SagaKey | undefined> {
  const { version, state, timers } = await loadKey(table, saga, key);
  if (version === undefined) return undefined;
  return {
    state: state === undefined ? undefined : JSON.parse(state),
    timers: timers
      .toSorted((a, b) => a.dueAt - b.dueAt || (a.name < b.name ? -1 : 1))
      .map(({ name, dueAt }) => ({ name, dueAt: new Date(dueAt).toISOString() })),
  };
}
