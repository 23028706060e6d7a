import type { ChangeNotifier, StateStore, StoredRecord } from "../../port/driver.ts";
import { type Clock, systemClock } from "../../support/clock.ts";

/** A state store inside this process. */
export class MemoryStateStore implements StateStore, ChangeNotifier {
  /** The instances live and die with the broker, so a paused debugger or a busy loop must cost none its routes. */
  readonly leaseTime: number = Infinity;
  readonly #records = new Map<string, StoredRecord>();
  readonly #listeners = new Map<string, Set<() => void>>();
  readonly #clock: Clock;
  #revision = 0;

  constructor(clock: Clock = systemClock) {
    this.#clock = clock;
  }

  now(): number {
    return this.#clock.now();
  }

  async get(key: string): Promise<StoredRecord | undefined> {
    return this.#records.get(key);
  }

  async put(key: string, value: string, expected: StoredRecord | undefined): Promise<number | undefined> {
    if (this.#records.get(key)?.revision !== expected?.revision) return undefined;
    this.#records.set(key, { value, revision: ++this.#revision });
    return this.#revision;
  }

  async remove(key: string): Promise<void> {
    this.#records.delete(key);
  }

  signal(key: string): void {
    for (const listener of this.#listeners.get(key) ?? []) listener();
  }

  listen(key: string, listener: () => void): () => void {
    const listeners = this.#listeners.get(key) ?? new Set();
    this.#listeners.set(key, listeners.add(listener));
    return () => {
      listeners.delete(listener);
      if (listeners.size === 0) this.#listeners.delete(key);
    };
  }
}
