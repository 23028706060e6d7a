import type { ListOptions } from "../index.ts";
import type { GlobalOptions } from "./connect.ts";
import { print, remark, screenWidth } from "./terminal.ts";
import { table } from "./text.ts";

const PAGE_SIZE = 500;

export interface ListingOptions extends GlobalOptions {
  limit: number;
  after?: string;
  all?: boolean;
}

interface Listing<Item> {
  read(page: Pick<ListOptions, "after" | "limit">): Promise<Item[]>;
  readonly head: readonly string[];
  rowOf(item: Item): (string | number)[];
  asJson(item: Item): object;
  /** What to say if there is nothing to list. */
  readonly none: string;
}

/** Prints a table or JSON lines, a page at a time. */
export async function printListing<Item extends { id: string }>(
  options: ListingOptions,
  { read, head, rowOf, asJson, none }: Listing<Item>,
): Promise<void> {
  let { after } = options;
  let left = options.all ? Infinity : options.limit;
  for (let first = true; ; first = false) {
    const size = Math.min(left, PAGE_SIZE);
    // One more than is shown tells whether there are more.
    const found = await read({ after, limit: size + 1 });
    const page = found.slice(0, size);
    if (found.length === 0)
      return first ? remark(options, after ? `Nothing comes after "${after}".` : none) : undefined;
    const lines = options.json
      ? page.map((item) => JSON.stringify(asJson(item)))
      : table(head, page.map(rowOf), screenWidth());
    if (!(await print(first || options.json ? lines : lines.slice(1))) || found.length <= size) return;
    after = page.at(-1)?.id;
    left -= size;
    if (left === 0) return remark(options, `There are more. Add --after ${after}, or --all.`);
  }
}
