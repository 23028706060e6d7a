import { TopicWaiter } from "../../../kit/topic-waiter.ts";
import type { RouteLog } from "../../../port/driver.ts";
import type { FetchLimit } from "../../../port/transport.ts";
import { coalesce } from "../client/coalesce.ts";
import type { Database } from "../client/database.ts";
import { topics, type Watch } from "../client/watch.ts";
import { CONTENT } from "../storage/sql/routine.ts";
import { type DeliveryRow, fills, MAX_READ_BYTES, PostgresEntry } from "./entry.ts";
import { type Filter, filterOf, SPAN } from "./filter.ts";

const FIRST_READERS_PER_QUERY = 4;
const MOST_READERS_PER_QUERY = 32;
/** With many groups, the server looks for the events of some while this process handles those of others. */
const PARALLEL_QUERIES = 2;

interface ReadRequest extends FetchLimit, Partial<Filter> {
  readonly route: number;
  readonly after: number;
}

interface Answer {
  readonly entries: PostgresEntry[];
  readonly passed: number;
  /** If not, the read got to the route's end. */
  readonly more: boolean;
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
    PARALLEL_QUERIES,
  );
  return (route) => ({
    async open(start, stop, interest) {
      const filter = interest && filterOf(interest);
      let after = start;
      // Only a reader that cannot be opened shows in health().
      await probe({ route, after, events: 0, bytes: 0 });
      const waiter = new TopicWaiter(watch, [topics.route(route)], stop);
      return {
        async read(limit) {
          while (await waiter.next()) {
            const { entries, passed, more } = await read({ route, after, ...limit, ...filter });
            if (more) waiter.wake();
            if (passed === after) continue;
            after = passed;
            return entries;
          }
          return [];
        },
        get passed() {
          return after;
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

async function readTogether(database: Database, wanted: ReadRequest[]): Promise<Answer[]> {
  const share = MAX_READ_BYTES / wanted.length;
  const requests = wanted.map((request) => ({ ...request, bytes: Math.ceil(Math.min(request.bytes, share)) }));
  const columns = (["route", "after", "events", "bytes", "group", "types", "prefixes"] as const).map((column) =>
    requests.map((request) => request[column]),
  );
  const text = `SELECT * FROM ${database.schema}.read_heard($1, $2, $3, $4, $5, $6, $7, $8, ${SPAN})`;
  const lists = requests.map((): DeliveryRow[] => []);
  for (const row of await database.query<DeliveryRow>(text, columns)) lists[Number(row[0]) - 1]?.push(row);
  return lists.map((rows, index) => answerOf(rows, requests[index] as ReadRequest));
}

function answerOf(rows: DeliveryRow[], request: ReadRequest): Answer {
  const end = rows.at(-1)?.[4] === null ? rows.pop() : undefined;
  const entries = rows.map((row) => new PostgresEntry(row));
  const full = fills(entries, request);
  // The limit on bytes may have cut off events that the query looked at.
  if (full || !end) return { entries, passed: entries.at(-1)?.position ?? request.after, more: full };
  return { entries, passed: Number(end[3]), more: Number(end[1]) === SPAN };
}
