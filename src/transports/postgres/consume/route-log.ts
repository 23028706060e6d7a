import type { Entry, Reader, RouteLog } from "../../../port/driver.ts";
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
export class RouteLogs {
  readonly #database: Database;
  readonly #watch: Watch;
  /** Each reader gets an event however large it is, so fewer share a query until events are known to be small. */
  #readersPerQuery = FIRST_READERS_PER_QUERY;

  constructor(database: Database, watch: Watch) {
    this.#database = database;
    this.#watch = watch;
  }

  route(route: number): RouteLog {
    return {
      open: (after, stop) => this.#open(route, after, stop),
      fetch: (positions) => this.#fetch(route, positions),
    };
  }

  async #open(route: number, start: number, stop: AbortSignal): Promise<Reader> {
    let after = start;
    // Only a reader that cannot be opened shows in health().
    await this.#probe({ route, after, events: 0, bytes: 0 });
    const waiter = new TopicWaiter(this.#watch, [topics.route(route)], stop);
    return {
      read: async (limit) => {
        while (await waiter.next()) {
          const { entries, full } = await this.#read({ route, after, ...limit });
          if (full) waiter.wake();
          after = entries.at(-1)?.position ?? after;
          if (entries.length > 0) return entries;
        }
        return [];
      },
      close: async () => waiter.close(),
    };
  }

  readonly #probe = coalesce((requests: ReadRequest[]) => this.#readTogether(requests));

  readonly #read = coalesce(
    async (requests: ReadRequest[]) => {
      const answers = await this.#readTogether(requests);
      let largest = 0;
      for (const { entries } of answers) for (const { body } of entries) largest = Math.max(largest, body.length);
      // Bodies travel as hex.
      const fitting = Math.max(1, Math.floor(MAX_READ_BYTES / (2 * largest)));
      this.#readersPerQuery = Math.min(fitting, 2 * this.#readersPerQuery, MOST_READERS_PER_QUERY);
      return answers;
    },
    () => this.#readersPerQuery,
  );

  async #readTogether(wanted: ReadRequest[]): Promise<{ entries: PostgresEntry[]; full: boolean }[]> {
    const share = MAX_READ_BYTES / wanted.length;
    const requests = wanted.map((request) => ({ ...request, bytes: Math.ceil(Math.min(request.bytes, share)) }));
    const columns = (["route", "after", "events", "bytes"] as const).map((column) =>
      requests.map((request) => request[column]),
    );
    const text = `SELECT * FROM ${this.#database.schema}.read($1, $2, $3, $4, $5)`;
    const lists = requests.map((): PostgresEntry[] => []);
    for (const row of await this.#database.query<DeliveryRow>(text, columns)) {
      lists[Number(row[0]) - 1]?.push(new PostgresEntry(row));
    }
    return lists.map((entries, index) => ({ entries, full: fills(entries, requests[index] as ReadRequest) }));
  }

  async #fetch(route: number, positions: readonly number[]): Promise<Entry[]> {
    // With ORDER BY, the planner may walk the whole route to save itself a sort.
    const text = `SELECT 0, 0, route, position, ${CONTENT} FROM ${this.#database.schema}.events e
      WHERE namespace = $1 AND route = $2 AND position = ANY ($3)`;
    const rows = await this.#database.query<DeliveryRow>(text, [route, positions]);
    return rows.map((row) => new PostgresEntry(row)).sort((a, b) => a.position - b.position);
  }
}
