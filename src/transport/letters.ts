/** `DeadLetterStore`'s filter, limit and pages, for a broker that can read its letters in order. */
import type { LetterTest, StoredLetter } from "./port.ts";

const PAGE_SIZE = 256;
const PAGE_BYTES = 8 * 1024 * 1024;

type Letters<Letter> = AsyncIterable<Letter> | Iterable<Letter>;

export async function listFrom(
  letters: Letters<StoredLetter>,
  limit: number,
  only: LetterTest | undefined,
): Promise<StoredLetter[]> {
  const found: StoredLetter[] = [];
  for await (const letter of letters) if ((!only || only(letter)) && found.push(letter) === limit) break;
  return found;
}

/** `settle` uses a page and then removes it, and gives the number removed. */
export async function takeFrom<Letter extends StoredLetter>(
  letters: Letters<Letter>,
  only: LetterTest | undefined,
  settle: (page: Letter[]) => Promise<number>,
): Promise<number> {
  let page: Letter[] = [];
  let bytes = 0;
  let count = 0;
  for await (const letter of letters) {
    if (only && !only(letter)) continue;
    bytes += letter.body.length + letter.note.length;
    if (page.push(letter) < PAGE_SIZE && bytes < PAGE_BYTES) continue;
    count += await settle(page);
    [page, bytes] = [[], 0];
  }
  return page.length > 0 ? count + (await settle(page)) : count;
}
