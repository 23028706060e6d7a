import type { Clock } from "../../support/clock.ts";
import type { Cancel } from "../../support/time.ts";
import type { StuckKey } from "../observe/stuck.ts";

interface Shelved {
  /** What the key's first event looked like to `health()`. Undefined if a breaker held it before it ever failed. */
  readonly stuck: StuckKey | undefined;
  readonly isHeld: boolean;
  readonly cancel: Cancel;
}

/** The keys that wait for a retry or a breaker with none of their events in memory. Their queues are read again in time. */
export class Shelf {
  readonly #clock: Clock;
  readonly #onDue: (key: string) => void;
  readonly #byKey = new Map<string, Shelved>();

  constructor(clock: Clock, onDue: (key: string) => void) {
    this.#clock = clock;
    this.#onDue = onDue;
  }

  get size(): number {
    return this.#byKey.size;
  }

  get stuck(): StuckKey[] {
    return [...this.#byKey.values()].flatMap(({ stuck }) => stuck ?? []);
  }

  get keys(): [key: string, stuck: StuckKey | undefined][] {
    return Array.from(this.#byKey, ([key, { stuck }]) => [key, stuck]);
  }

  get(key: string): Shelved | undefined {
    return this.#byKey.get(key);
  }

  put(key: string, ms: number, shelved: Omit<Shelved, "cancel">): void {
    this.#byKey.set(key, { ...shelved, cancel: this.#clock.after(ms, () => this.take(key)) });
  }

  take(key: string): void {
    this.#byKey.get(key)?.cancel();
    if (this.#byKey.delete(key)) this.#onDue(key);
  }

  /** For when a breaker has closed. */
  takeHeld(): void {
    for (const [key, { isHeld }] of this.#byKey) if (isHeld) this.take(key);
  }

  clear(): void {
    for (const { cancel } of this.#byKey.values()) cancel();
    this.#byKey.clear();
  }
}
