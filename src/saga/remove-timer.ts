import type { BusEvent } from "../event/envelope.ts";
import { timerNameOf } from "../event/names.ts";
import type { SagaTable } from "../port/store.ts";
import { newToken } from "../support/token.ts";
import { loadKey } from "./inspect.ts";

/** If `event` is a timer that its key still has, deletes that without a step of the handler, and a key that is left empty. */
export async function removeTimer(table: SagaTable, saga: string, { type, key, id }: BusEvent): Promise<void> {
  const name = timerNameOf(type);
  if (name === undefined || key === undefined) return;
  for (;;) {
    const { version: expected, state, timers } = await loadKey(table, saga, key);
    if (!timers.some((timer) => timer.id === id)) return;
    const version = state !== undefined || timers.length > 1 ? newToken() : undefined;
    const change = { key, expected, version, state, clear: [name], set: [], publishes: [] };
    const [result] = await table.commit({ group: saga, incarnation: "" }, [
      { ...change, fence: undefined, event: undefined },
    ]);
    if (result === "committed") return;
  }
}
