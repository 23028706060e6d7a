import type { ListOptions } from "../index.ts";
import type { GlobalOptions } from "./connect.ts";
import { print, printNotice, screenWidth } from "./terminal.ts";
import { table } from "./text.ts";

const PAGE_SIZE = 500;

export interface ListingOptions extends GlobalOptions {
  limit: number;
  after?: string;
}

interface Listing<Item> {
  read(page: Pick<ListOptions, "after" | "limit">): Promise<Item[]>;
  /** Whether a read may give fewer than it was asked for, though there are more. */
  readonly hasShortPages?: boolean;
  readonly head: readonly string[];
  rowOf(item: Item): (string | number)[];
  asJson(item: Item): object;
  /** What to say if there is nothing to list. */
  readonly none: string;
}

/** Prints a table or JSON lines, a page at a time. */
export async function printListing<Item extends { id: string }>(
  options: ListingOptions,
  { read, hasShortPages, head, rowOf, asJson, none }: Listing<Item>,
): Promise<void> {
  let { after } = options;
  let left = options.all ? Infinity : options.limit;
  const noteRest = (): void => printNotice(options, `There are more. Add --after ${after}, or --all.`);
  for (let first = true; ; first = false) {
    const size = Math.min(left, PAGE_SIZE);
    // One more than is shown tells whether there are more.
    const found = await read({ after, limit: size + 1 });
    const page = found.slice(0, size);
    if (found.length === 0)
      return first ? printNotice(options, after ? `Nothing comes after "${after}".` : none) : undefined;
    if (size === 0) return noteRest();
    const lines = options.json
      ? page.map((item) => JSON.stringify(asJson(item)))
      : table(head, page.map(rowOf), screenWidth());
    if (!(await print(first || options.json ? lines : lines.slice(1)))) return;
    after = page.at(-1)?.id;
    left -= page.length;
    if (found.length <= size && !hasShortPages) return;
    if (found.length > size && left === 0) return noteRest();
  }
}
