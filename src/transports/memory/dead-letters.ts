import { lastNumber } from "../../kit/dead-letters.ts";
import type { DeadLetterTable } from "../../port/driver.ts";
import type { Body, LetterQuery, Snapshot, StoredLetter } from "../../port/transport.ts";

export class MemoryDeadLetters implements DeadLetterTable {
  readonly #letters = new Map<string, StoredLetter>();
  #added = 0;

  get size(): number {
    return this.#letters.size;
  }

  async add(body: Body, note: string): Promise<void> {
    const id = String(++this.#added);
    this.#letters.set(id, { id, body, note });
  }

  *scan({ ids, after = "0", asOf = String(this.#added) }: LetterQuery): Generator<StoredLetter> {
    const last = Number(lastNumber(asOf));
    for (const id of ids?.toSorted((a, b) => Number(a) - Number(b)) ?? this.#letters.keys()) {
      const letter = this.#letters.get(id);
      if (letter && Number(id) > last) return;
      if (letter && Number(id) > Number(after)) yield letter;
    }
  }

  async remove(letters: readonly StoredLetter[]): Promise<number> {
    return letters.filter(({ id }) => this.#letters.delete(id)).length;
  }

  async snapshot(): Promise<Snapshot> {
    return { count: this.size, asOf: String(this.#added) };
  }
}
