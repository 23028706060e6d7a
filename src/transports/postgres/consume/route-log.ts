import type { RouteLog } from "../../../port/driver.ts";
import type { FetchLimit } from "../../../port/transport.ts";
import { coalesce } from "../client/coalesce.ts";
import type { Database } from "../client/database.ts";
import { topics, type Watch } from "../client/watch.ts";
import { CONTENT } from "../storage/sql/routine.ts";
import { type DeliveryRow, fills, MAX_READ_BYTES, PostgresEntry } from "./entry.ts";
import { TopicWaiter } from "./topic-waiter.ts";

const FIRST_READERS_PER_QUERY = 4;
const MOST_READERS_PER_QUERY = 32;

interface ReadRequest extends FetchLimit {
  readonly route: number;
  readonly after: number;
}

/** The routes of a namespace, read in order. Readers that are waiting share a query. */
export function routeLogs(database: Database, watch: Watch): (route: number) => RouteLog {
  // Each reader gets an event however large it is, so fewer share a query until events are known to be small.
  let readersPerQuery = FIRST_READERS_PER_QUERY;
  const probe = coalesce((requests: ReadRequest[]) => readTogether(database, requests));
  const read = coalesce(
    async (requests: ReadRequest[]) => {
      const answers = await readTogether(database, requests);
      let largest = 0;
      for (const { entries } of answers) for (const { body } of entries) largest = Math.max(largest, body.length);
      // Bodies travel as hex.
      const fitting = Math.max(1, Math.floor(MAX_READ_BYTES / (2 * largest)));
      readersPerQuery = Math.min(fitting, 2 * readersPerQuery, MOST_READERS_PER_QUERY);
      return answers;
    },
    () => readersPerQuery,
  );
  return (route) => ({
    async open(start, stop) {
      let after = start;
      // Only a reader that cannot be opened shows in health().
      await probe({ route, after, events: 0, bytes: 0 });
      const waiter = new TopicWaiter(watch, [topics.route(route)], stop);
      return {
        async read(limit) {
          while (await waiter.next()) {
            const { entries, full } = await read({ route, after, ...limit });
            if (full) waiter.wake();
            after = entries.at(-1)?.position ?? after;
            if (entries.length > 0) return entries;
          }
          return [];
        },
        close: async () => waiter.close(),
      };
    },
    async fetch(positions) {
      // With ORDER BY, the planner may walk the whole route to save itself a sort.
      const text = `SELECT 0, 0, route, position, ${CONTENT} FROM ${database.schema}.events e
        WHERE namespace = $1 AND route = $2 AND position = ANY ($3)`;
      const rows = await database.query<DeliveryRow>(text, [route, positions]);
      return rows.map((row) => new PostgresEntry(row)).sort((a, b) => a.position - b.position);
    },
  });
}

async function readTogether(
  database: Database,
  wanted: ReadRequest[],
): Promise<{ entries: PostgresEntry[]; full: boolean }[]> {
  const share = MAX_READ_BYTES / wanted.length;
  const requests = wanted.map((request) => ({ ...request, bytes: Math.ceil(Math.min(request.bytes, share)) }));
  const columns = (["route", "after", "events", "bytes"] as const).map((column) =>
    requests.map((request) => request[column]),
  );
  const rows = await database.query<DeliveryRow>(`SELECT * FROM ${database.schema}.read($1, $2, $3, $4, $5)`, columns);
  const lists = requests.map((): PostgresEntry[] => []);
  for (const row of rows) lists[Number(row[0]) - 1]?.push(new PostgresEntry(row));
  return lists.map((entries, index) => ({ entries, full: fills(entries, requests[index] as ReadRequest) }));
}
