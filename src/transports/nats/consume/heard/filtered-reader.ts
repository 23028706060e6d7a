import type { Reader } from "../../../../port/driver.ts";
import { ignore } from "../../../../support/async.ts";
import type { Bounds } from "../../storage/streams.ts";
import { messageMissing, readInOrder, type StreamView, startingAfter } from "../ephemeral.ts";
import { nextPosition } from "./lookup.ts";

/** A check takes a request for each filter, so this many milliseconds for each pass before the next. */
const REST_PER_FILTER = 1000;

export interface FilteredRoute {
  /** Of the whole route. */
  readonly view: StreamView;
  readonly route: number;
  readonly filters: readonly string[];
  /** May be seconds old. */
  recentBounds(): Promise<Bounds>;
}

/** Reads the part of a route that matches the filters. While that is quiet, it checks how far the rest has gone on. */
export async function readFiltered(
  { view, route, filters, recentBounds }: FilteredRoute,
  after: number,
  bounds: Bounds,
  stop: AbortSignal,
): Promise<Reader> {
  const { base } = bounds;
  const config = { filter_subjects: [...filters], ...startingAfter(after, bounds) };
  const reader = await readInOrder(view, config, stop, (message, stamp) => view.entry(message, stamp, base));
  let passed = after;
  /** From before the last pull ran out, so the consumer has had its chance to deliver all up to here. */
  let head = base + bounds.last;
  let checkedAt = performance.now();

  /** Tells whether it has passed any entry. */
  const passQuiet = async (): Promise<boolean> => {
    if (head <= passed) return false;
    const isEmpty = (await nextPosition(view, base, passed)) > head;
    const next = isEmpty
      ? []
      : await Promise.all(filters.map((filter) => nextPosition({ ...view, filter }, base, passed)));
    // Otherwise only the next delivery would show the gap, and that may be days away.
    if (Math.min(...next) <= head) throw messageMissing();
    passed = head;
    return !isEmpty;
  };

  return {
    get passed() {
      return passed;
    },
    async read(limit) {
      for (;;) {
        const entries = await reader.readOnce(limit);
        passed = Math.max(passed, entries.at(-1)?.position ?? 0);
        // While a cluster is upgraded, the consumer may be on a server that ignores its filters.
        if (entries.length > 0 || stop.aborted) return entries.filter((entry) => entry.route === route);
        if (performance.now() - checkedAt < REST_PER_FILTER * filters.length) continue;
        checkedAt = performance.now();
        const hasPassed = await passQuiet();
        const recent = await recentBounds().catch(ignore);
        if (recent?.base === base) head = base + recent.last;
        if (hasPassed) return [];
      }
    },
    close: reader.close,
  };
}
