import { listFrom, takeFrom } from "../../transport/letters.ts";
import type { Body, DeadLetterStore, LetterTest, StoredLetter } from "../../transport/port.ts";

export class MemoryDeadLetters implements DeadLetterStore {
  readonly #letters = new Map<string, StoredLetter>();
  #added = 0;

  get size(): number {
    return this.#letters.size;
  }

  async add(body: Body, note: string): Promise<void> {
    const id = String(++this.#added);
    this.#letters.set(id, { id, body, note });
  }

  list(limit: number, after: string | undefined, only?: LetterTest): Promise<StoredLetter[]> {
    return listFrom(this.#pick([...this.#letters.keys()].filter((id) => Number(id) > Number(after ?? 0))), limit, only);
  }

  take(
    ids: readonly string[] | "all",
    use: (page: StoredLetter[]) => Promise<void>,
    only?: LetterTest,
  ): Promise<number> {
    const chosen = ids === "all" ? [...this.#letters.keys()] : ids.toSorted((a, b) => Number(a) - Number(b));
    return takeFrom(this.#pick(chosen), only, async (page) => {
      await use(page);
      return page.filter(({ id }) => this.#letters.delete(id)).length;
    });
  }

  *#pick(ids: readonly string[]): Generator<StoredLetter> {
    for (const id of ids) {
      const letter = this.#letters.get(id);
      if (letter) yield letter;
    }
  }
}
