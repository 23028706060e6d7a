import { LanebusError } from "../../errors.ts";
import type { StateStore, StoredRecord } from "../../port/driver.ts";
import { checkFormat } from "../../port/errors.ts";
import { parseOrUndefined } from "../../support/fields.ts";
import { aCount, objectWith, type Shape } from "../../support/shapes.ts";
import { sleep } from "../../support/time.ts";

export interface RecordKind<Value> {
  readonly shape: Shape<Value>;
  /** Nothing is lost without it, so a damaged one counts as absent. Any other is an error. */
  readonly dispensable?: boolean;
  /** Puts right, in place, what an earlier release stored and could not read. The next update stores the result. */
  mend?(value: unknown): void;
}

const hasFormat = objectWith<{ format: number }>({ format: aCount });

/** For the record that holds a namespace's format. One of a newer format is refused as such, whatever its shape. */
export function inFormat<Value>(namespace: string, format: number, shape: Shape<Value>): RecordKind<Value> {
  return {
    shape(value): value is Value {
      if (hasFormat(value)) checkFormat(namespace, value.format, format);
      return shape(value);
    },
  };
}

export function parseRecord<Value>(
  key: string,
  kind: RecordKind<Value>,
  stored: StoredRecord | undefined,
): Value | undefined {
  if (!stored) return undefined;
  const value = parseOrUndefined(stored.value);
  kind.mend?.(value);
  if (kind.shape(value)) return value;
  if (kind.dispensable) return undefined;
  throw damagedRecord(key);
}

export function damagedRecord(key: string, cause?: unknown): LanebusError {
  const message = `The record "${key}" on the broker is not as lanebus writes it, so the work that depends on it waits. Find out what changed it, and put back its last good value.`;
  return new LanebusError("DAMAGED_RECORD", message, { cause });
}

export async function readRecord<Value>(
  stateStore: StateStore,
  key: string,
  kind: RecordKind<Value>,
): Promise<Value | undefined> {
  return parseRecord(key, kind, await stateStore.get(key));
}

/** The text to store. It must pass the reader's check, since a record that no bus can read stops them all. */
export function formatRecord<Value>(key: string, kind: RecordKind<Value>, record: Value): string {
  let text: string;
  try {
    text = JSON.stringify(record);
  } catch (cause) {
    // Other software's fields are written back too, and may be nested beyond what the stack allows.
    throw damagedRecord(key, cause);
  }
  if (kind.shape(parseOrUndefined(text))) return text;
  const message = `The record "${key}" keeps its last value, because lanebus could not have read the new one back. Report this as a fault in lanebus.`;
  throw new LanebusError("DAMAGED_RECORD", message);
}

export type Updated<Value> = { record: Value; stored: StoredRecord };

const MAX_CONFLICTS = 200;
const CONFLICTS_BEFORE_PAUSING = 3;

/** Applies `change` atomically, again and again if others get in between. It may change its argument. */
export async function updateRecord<Value>(
  stateStore: StateStore,
  key: string,
  kind: RecordKind<Value>,
  change: (current: Value | undefined) => Value | Promise<Value>,
): Promise<Updated<Value>> {
  for (let conflicts = 0; conflicts < MAX_CONFLICTS; conflicts++) {
    const stored = await stateStore.get(key);
    const record = await change(parseRecord(key, kind, stored));
    const value = formatRecord(key, kind, record);
    const revision = value === stored?.value ? stored.revision : await stateStore.put(key, value, stored);
    if (revision !== undefined) return { record, stored: { value, revision } };
    // Within one process someone wins every round, and a pause would hang under a test runner's fake timers.
    if (conflicts >= CONFLICTS_BEFORE_PAUSING && stateStore.leaseTime !== Infinity) {
      await sleep(Math.random() * Math.min(2 * conflicts, 50));
    }
  }
  throw new LanebusError("UNAVAILABLE", `Too many instances are changing "${key}" at once. Try again.`);
}
