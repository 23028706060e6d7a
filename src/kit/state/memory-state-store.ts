import { EventEmitter } from "node:events";
import type { ChangeNotifier, StateStore, StoredRecord } from "../../port/driver.ts";
import { type Clock, systemClock } from "../../support/clock.ts";

/** A state store inside this process. */
export class MemoryStateStore implements StateStore, ChangeNotifier {
  /** The instances live and die with the broker, so a paused debugger or a busy loop must cost none its routes. */
  readonly leaseTime: number = Infinity;
  readonly #records = new Map<string, StoredRecord>();
  readonly #signals = new EventEmitter().setMaxListeners(0);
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
    this.#signals.emit(key);
  }

  listen(key: string, listener: () => void): () => void {
    this.#signals.on(key, listener);
    return () => this.#signals.off(key, listener);
  }
}
