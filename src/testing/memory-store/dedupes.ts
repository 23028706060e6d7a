import type { Clock, DedupeClaim } from "../../index.ts";
import type { MemoryTransaction } from "./transaction.ts";

interface Taken {
  readonly id: string;
  readonly writer: MemoryTransaction;
  readonly expiresAt: number;
}

/** The names that one namespace's deduplicated publishes have taken. */
export class MemoryDedupes {
  readonly #taken = new Map<string, Taken>();
  readonly #clock: Clock;

  constructor(clock: Clock) {
    this.#clock = clock;
  }

  /** Gives the id of the event that has the name, or takes it. */
  async claim(writer: MemoryTransaction, { name, id, window }: DedupeClaim): Promise<string | undefined> {
    for (;;) {
      writer.checkOpen();
      const taken = this.#taken.get(name);
      if (!taken || !this.#counts(taken)) break;
      if (taken.writer === writer || taken.writer.state === "committed") return taken.id;
      await Promise.race([taken.writer.ended, writer.ended]);
    }
    this.#taken.set(name, { id, writer, expiresAt: this.#clock.elapsed() + window });
    return undefined;
  }

  isHeld(name: string): boolean {
    return this.#taken.get(name)?.writer.state === "open";
  }

  sweep(): void {
    for (const [name, taken] of this.#taken) if (!this.#counts(taken)) this.#taken.delete(name);
  }

  clear(): void {
    this.#taken.clear();
  }

  #counts({ writer: { state }, expiresAt }: Taken): boolean {
    return state === "open" || (state === "committed" && expiresAt > this.#clock.elapsed());
  }
}
