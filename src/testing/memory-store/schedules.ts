import type { Clock, OutboxEntry, ScheduleTable, StoredSchedule } from "../../index.ts";
import type { MemoryOutbox } from "./outbox.ts";
import { MemoryTransaction } from "./transaction.ts";

/** One namespace's. */
export class MemorySchedules implements ScheduleTable {
  readonly #schedules = new Map<string, StoredSchedule>();
  readonly #clock: Clock;
  readonly #outbox: MemoryOutbox;

  constructor(clock: Clock, outbox: MemoryOutbox) {
    this.#clock = clock;
    this.#outbox = outbox;
  }

  clear(): void {
    this.#schedules.clear();
  }

  async read(name?: string): Promise<{ now: number; schedules: StoredSchedule[] }> {
    const schedules = [...this.#schedules.values()].filter((each) => name === undefined || each.name === name);
    return { now: this.#clock.now(), schedules };
  }

  async write(
    schedule: StoredSchedule,
    expected: string | undefined,
    entries: readonly OutboxEntry[],
  ): Promise<boolean> {
    if (this.#schedules.get(schedule.name)?.version !== expected) return false;
    this.#schedules.set(schedule.name, schedule);
    const transaction = new MemoryTransaction();
    for (const entry of entries) this.#outbox.add(transaction, entry);
    transaction.commit();
    return true;
  }

  async remove(name: string): Promise<boolean> {
    return this.#schedules.delete(name);
  }
}
