/** Filters, pages and counts dead letters, for any broker that can read them in order. */

import type { LanebusError } from "../errors.ts";
import type { DeadLetterTable, StateStore } from "../port/driver.ts";
import { unavailable } from "../port/errors.ts";
import type { DeadLetterStore, LetterQuery, Snapshot, StoredLetter } from "../port/transport.ts";
import { describe } from "../support/describe.ts";
import { invalidOption } from "../support/options.ts";
import { keys } from "./state/keys.ts";
import { exclusively } from "./state/lock.ts";

export const PAGE_SIZE = 256;
const PAGE_BYTES = 8 * 1024 * 1024;

type Letters<Letter> = AsyncIterable<Letter> | Iterable<Letter>;

export function invalidAsOf(asOf: string): LanebusError {
  return invalidOption(`asOf must come from snapshot(), but it is ${describe(asOf)}.`);
}

/** For an `asOf` that is the last number given out. */
export function lastNumber(asOf: string): string {
  if (!/^\d{1,18}$/.test(asOf)) throw invalidAsOf(asOf);
  return asOf;
}

export function sizeOf({ body, note }: StoredLetter): number {
  return body.length + note.length;
}

export async function* pagesOf<Item>(items: Letters<Item>, size: (item: Item) => number): AsyncGenerator<Item[]> {
  let page: Item[] = [];
  let bytes = 0;
  for await (const item of items) {
    bytes += size(item);
    if (page.push(item) < PAGE_SIZE && bytes < PAGE_BYTES) continue;
    yield page;
    [page, bytes] = [[], 0];
  }
  if (page.length > 0) yield page;
}

async function* choose(table: DeadLetterTable, query: LetterQuery, wanted?: number): AsyncGenerator<StoredLetter> {
  const { only } = query;
  for await (const letter of table.scan(query, only ? undefined : wanted)) if (!only || only(letter)) yield letter;
}

/** `open` refuses an unknown group. */
export function letterStore(
  stateStore: StateStore,
  group: string,
  open: () => Promise<DeadLetterTable>,
): Omit<DeadLetterStore, "add"> {
  return {
    async list(query, limit): Promise<StoredLetter[]> {
      const found: StoredLetter[] = [];
      for await (const letter of choose(await open(), query, limit)) if (found.push(letter) === limit) break;
      return found;
    },
    async snapshot(query): Promise<Snapshot> {
      const table = await open();
      if (!query.only && query.asOf === undefined) return table.snapshot();
      const asOf = query.asOf ?? (await table.snapshot()).asOf;
      let count = 0;
      for await (const _ of choose(table, { ...query, asOf })) count++;
      return { count, asOf };
    },
    async take(query, use, stop): Promise<number> {
      const table = await open();
      // Before the wait, or this call would take the letters that another has replayed and that have failed again.
      const asOf = query.asOf ?? (query.ids ? undefined : (await table.snapshot()).asOf);
      let count = 0;
      await exclusively(stateStore, keys.letters(group), stop, async (checkLease) => {
        for await (const page of pagesOf(choose(table, { ...query, asOf }), sizeOf)) {
          if (stop?.aborted) return;
          checkLease();
          const { era } = stateStore;
          await use(page);
          if (stateStore.era !== era) throw unavailable("The letters stay, as a failover may have lost their replays");
          count += await table.remove(page);
        }
      });
      return count;
    },
  };
}
