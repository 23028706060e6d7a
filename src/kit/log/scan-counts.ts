import type { Counts, LogDriver } from "../../port/driver.ts";
import { unavailable } from "../../port/errors.ts";
import type { FetchLimit } from "../../port/transport.ts";

/** For each route, and all of them may be read at once. */
const PAGE: FetchLimit = { events: 1024, bytes: 256 * 1024 };
const SCAN_TIMEOUT = 60_000;

/** Counts by reading, for a driver that cannot count. */
export function scanCounts(driver: LogDriver): Counts {
  return {
    dead: async (group) => (await driver.deadLetters(group).snapshot()).count,
    async entries(route, after, matches): Promise<number> {
      const head = (await driver.heads(route + 1))[route] as number;
      const log = driver.route(route);
      // A read would wait for the next entry if all were trimmed.
      if (head <= after || (await log.fetch([head])).length === 0) return 0;
      const timeout = AbortSignal.timeout(SCAN_TIMEOUT);
      const reader = await log.open(after, timeout);
      let count = 0;
      try {
        for (let position = after; position < head; ) {
          const entries = await reader.read(PAGE);
          if (timeout.aborted) throw unavailable(`Counting a backlog took over ${SCAN_TIMEOUT} ms`);
          count += entries.filter(({ type, to }) => matches(type, to)).length;
          position = entries.at(-1)?.position ?? position;
        }
        return count;
      } finally {
        await reader.close();
      }
    },
  };
}
