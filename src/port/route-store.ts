import { aCount, objectWith, type Shape } from "../support/shapes.ts";

/** What a route's store holds, for `stats`. */
export interface StoreCounts {
  readonly parkedKeys: number;
  readonly parkedEvents: number;
  /** Events of keys that are not parked. They belong to the group's backlog. */
  readonly backlog: number;
}

export const someCounts: Shape<StoreCounts> = objectWith({ parkedKeys: aCount, parkedEvents: aCount, backlog: aCount });

export const NOTHING_STORED: StoreCounts = { parkedKeys: 0, parkedEvents: 0, backlog: 0 };

/** Adds the stores of a group's routes to what its routes hold. */
export function withStores(
  backlog: number,
  stores: readonly (StoreCounts | undefined)[],
): { backlog: number; parked: { keys: number; events: number } } {
  const sum = (name: keyof StoreCounts): number => stores.reduce((total, counts) => total + (counts?.[name] ?? 0), 0);
  return { backlog: backlog + sum("backlog"), parked: { keys: sum("parkedKeys"), events: sum("parkedEvents") } };
}

export interface Page {
  /** Never used for another text. */
  readonly name: string;
  readonly text: string;
}

/** Texts under names. Both are ASCII, and a name is dot-separated words of `a-z`, `0-9`, `-` and `_`. */
export interface Pages {
  /** The longest text. */
  readonly pageSize: number;
  putPages(pages: readonly Page[]): Promise<void>;
  /** Undefined only if the page is sure to be gone. It takes as long as it needs. */
  getPage(name: string): Promise<string | undefined>;
  removePages(names: readonly string[]): Promise<void>;
}

/**
 * What a route's owner keeps beside the route, for the keys that cannot go on: pages of their events, and a journal
 * that says which pages are whose. The engine gives both their meaning. A call that has failed may be made again.
 */
export interface RouteStore extends Pages {
  /** The least time between two appends. Changes that come meanwhile share the next. */
  readonly appendInterval: number;
  /**
   * Comes before any other call, and gives the journal. It resolves once the route is this claim's and no earlier owner
   * can append, or at `draining`.
   */
  open(): Promise<string>;
  /**
   * Adds ASCII text of any length to the journal, or replaces the journal with it, whole or not at all. The claim's acks
   * so far are stored no later than the text.
   */
  append(text: string, counts: StoreCounts, replace: boolean): Promise<void>;
  /** Empties the journal, as `append` would, and removes every page. */
  clear(): Promise<void>;
  /** Whether any instance would take the route if the claim ended now. */
  hasSuccessor(): Promise<boolean>;
}
