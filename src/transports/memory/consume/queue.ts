import type { Positions, Queue, QueueAssignment, QueueProgress, QueueReader } from "../../../port/driver.ts";
import { type Condition, onAbort } from "../../../support/async.ts";
import { ChurnSet } from "../../../support/churn.ts";
import { type MemoryEntry, type MemoryRouteLog, takeUpTo } from "./partition.ts";

export class MemoryQueue implements Queue {
  readonly #logs: readonly MemoryRouteLog[];
  readonly #changed: Condition;
  /** What each open reader has taken and not acked. */
  readonly #taken = new Set<ChurnSet<MemoryEntry>>();
  /** Newest first. */
  #returned: MemoryEntry[] = [];
  #positions: number[] | undefined;
  #turn = 0;

  /** `changed` is notified when any of the logs grows. */
  constructor(logs: readonly MemoryRouteLog[], changed: Condition) {
    this.#logs = logs;
    this.#changed = changed;
  }

  async create(after: Positions): Promise<void> {
    this.#positions ??= after.slice(0, this.#logs.length);
  }

  async delete(): Promise<void> {
    this.#positions = undefined;
    this.#returned = [];
    this.#taken.clear();
  }

  async progress(): Promise<QueueProgress | undefined> {
    if (!this.#positions) return undefined;
    const pending = [this.#returned, ...this.#taken].flatMap((entries) => [...entries]);
    const floors = [...this.#positions];
    for (const { route, position } of pending) floors[route] = Math.min(floors[route] as number, position - 1);
    return { floors, positions: [...this.#positions], pending: pending.length };
  }

  async open({ draining: stop }: QueueAssignment): Promise<QueueReader | undefined> {
    if (!this.#positions) return undefined;
    const taken = new ChurnSet<MemoryEntry>();
    this.#taken.add(taken);
    onAbort(stop, this.#changed.notify);
    return {
      read: async (limit) => {
        while (!stop.aborted) {
          const entries = takeUpTo({ events: this.#share(limit.events), bytes: limit.bytes }, this.#next);
          for (const entry of entries) taken.add(entry);
          if (entries.length > 0) return entries;
          await this.#changed.wait();
        }
        return [];
      },
      ack: (entry) => void taken.delete(entry as MemoryEntry),
      redeliveries: () => 0,
      close: async (skips) => {
        stop.removeEventListener("abort", this.#changed.notify);
        if (!this.#taken.delete(taken)) return;
        const wanted = [...taken].filter((entry) => !skips?.(entry));
        this.#returned = [...this.#returned, ...wanted].sort((a, b) => b.position - a.position);
        this.#changed.notify();
      },
    };
  }

  /** Readers wake one after another, and the first must not take all that a burst has brought. */
  #share(wanted: number): number {
    if (this.#taken.size < 2) return wanted;
    const unread = this.#logs.reduce((sum, log, route) => sum + log.last - (this.#positions?.[route] ?? 0), 0);
    return Math.min(wanted, Math.ceil((unread + this.#returned.length) / this.#taken.size));
  }

  readonly #next = (): MemoryEntry | undefined => {
    const positions = this.#positions;
    if (this.#returned.length > 0 || !positions) return this.#returned.pop();
    for (let tried = 0; tried < positions.length; tried++) {
      this.#turn = (this.#turn + 1) % positions.length;
      const entry = this.#logs[this.#turn]?.next(positions[this.#turn] as number);
      if (!entry) continue;
      positions[this.#turn] = entry.position;
      return entry;
    }
    return undefined;
  };
}
