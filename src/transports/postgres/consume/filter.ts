import type { Interest } from "../../../port/driver.ts";

/** The most events of a route that a query looks at, so that it is answered in time though none is of interest. */
export const SPAN = 2048;

/** An interest as the SQL functions take it, with spaces between the items of each list. */
export interface Filter {
  readonly group: string;
  readonly types: string;
  readonly prefixes: string;
}

export function filterOf({ group, patterns }: Interest): Filter {
  const prefixes = patterns.filter((pattern) => pattern.endsWith("*")).map((pattern) => pattern.slice(0, -1));
  return { group, types: patterns.filter((pattern) => !pattern.endsWith("*")).join(" "), prefixes: prefixes.join(" ") };
}
