import type { Counts, Entry, Interest, LogDriver, RouteLog } from "../../port/driver.ts";
import { unavailable } from "../../port/errors.ts";
import type { FetchLimit } from "../../port/transport.ts";

/** For each route, and all of them may be read at once. */
const PAGE: FetchLimit = { events: 1024, bytes: 256 * 1024 };
const SCAN_TIMEOUT = 60_000;

export async function headOf(driver: LogDriver, route: number): Promise<number> {
  return (await driver.heads(route + 1))[route] as number;
}

/** It waits at the route's end, so the caller must know where to stop. */
export async function* scan(
  log: RouteLog,
  after: number,
  stop: AbortSignal,
  interest?: Interest,
): AsyncGenerator<readonly Entry[]> {
  const reader = await log.open(after, stop, interest);
  try {
    while (!stop.aborted) yield await reader.read(PAGE);
  } finally {
    await reader.close();
  }
}

/** The driver's own counts, or else counts that are made by reading. */
export function countsOf(driver: LogDriver): Promise<Counts> | Counts {
  /** Visits the entries up to `head` until `isIt`, and gives that one. */
  async function find(route: number, after: number, head: number, isIt: (entry: Entry) => boolean) {
    const log = driver.route(route);
    // A read would wait for the next entry if all were trimmed.
    if (head <= after || (await log.fetch([head])).length === 0) return undefined;
    for await (const entries of scan(log, after, AbortSignal.timeout(SCAN_TIMEOUT))) {
      const found = entries.find(isIt);
      if (found || (entries.at(-1)?.position ?? 0) >= head) return found;
    }
    throw unavailable(`Counting a backlog took over ${SCAN_TIMEOUT} ms`);
  }

  const byReading: Counts = {
    dead: async (group) => (await driver.deadLetters(group).snapshot()).count,
    async entries(route, after, matches): Promise<number> {
      let count = 0;
      await find(route, after, await headOf(driver, route), ({ type, to }) => {
        if (matches(type, to)) count++;
        return false;
      });
      return count;
    },
    first: async (route, after, matches) =>
      find(route, after, await headOf(driver, route), ({ type, to }) => matches(type, to)),
    async positionAt(route, time): Promise<number> {
      const head = await headOf(driver, route);
      const found = await find(route, 0, head, (entry) => (entry.time ?? time) >= time);
      return found ? found.position - 1 : head;
    },
  };
  return driver.counts?.() ?? byReading;
}
