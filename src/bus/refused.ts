import { type BusEvent, readOrUnreadable } from "../event/envelope.ts";
import type { OutboxTable, Refusal, RefusedChoice } from "../port/store.ts";
import type { Snapshot } from "../port/transport.ts";
import { checkOptions, checkValue, either, isRecord, rule } from "../support/options.ts";
import { aSelection, LIST_RULES, type ListOptions } from "./dead-letters.ts";

export interface RefusedEvent {
  id: string;
  event: BusEvent;
  /** The group, if it came from `send`. */
  group: string | undefined;
  error: Refusal;
  /** In ISO 8601. */
  refusedAt: string;
}

/** Events in the outbox that the broker would not take. */
export interface RefusedEvents {
  /** Oldest first. A page also ends once it holds 8 MiB, so only an empty one is the last. */
  list(options?: ListOptions): Promise<RefusedEvent[]>;
  /** Counts for a question. Given its `asOf`, `replay` and `drop` take no event that was refused later. */
  snapshot(): Promise<Snapshot>;
  /** Offers them to the broker again, behind the events that have passed them. Gives the count. */
  replay(choice: RefusedChoice): Promise<number>;
  /** Deletes them for good. Gives the count. */
  drop(choice: RefusedChoice): Promise<number>;
}

const aChoice = either(
  aSelection,
  rule("{ asOf } from snapshot()", (value) => isRecord(value) && typeof (value as Partial<Snapshot>).asOf === "string"),
);

export function refusedEventsOf(table: OutboxTable): RefusedEvents {
  return {
    async list(options: ListOptions = {}): Promise<RefusedEvent[]> {
      checkOptions("list()", options, LIST_RULES);
      const rows = await table.listRefused(options.limit ?? 100, options.after);
      return rows.map((row) => ({
        id: row.id,
        event: readOrUnreadable(row.id, row.type, row.body),
        group: row.to,
        error: row.refusal,
        refusedAt: row.refusedAt,
      }));
    },
    snapshot: () => table.snapshotRefused(),
    async replay(choice: RefusedChoice): Promise<number> {
      checkValue("The choice of refused events", choice, aChoice);
      return table.replayRefused(choice);
    },
    async drop(choice: RefusedChoice): Promise<number> {
      checkValue("The choice of refused events", choice, aChoice);
      return table.dropRefused(choice);
    },
  };
}
