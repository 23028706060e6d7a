import type { Positions, Queue, QueueProgress, QueueReader } from "../../../port/driver.ts";
import type { Database } from "../client/database.ts";
import type { Watch } from "../client/watch.ts";
import { PostgresQueueReader } from "./queue-reader.ts";

const OF_GROUP = "namespace = $1 AND group_name = $2";

/** A position in each route, and a claim for each batch of events that was given out and is not all acked. */
export class PostgresQueue implements Queue {
  readonly #database: Database;
  readonly #watch: Watch;
  readonly #group: string;
  readonly #routes: number;

  constructor(database: Database, watch: Watch, group: string, routes: number) {
    this.#database = database;
    this.#watch = watch;
    this.#group = group;
    this.#routes = routes;
  }

  async create(after: Positions): Promise<void> {
    const { schema } = this.#database;
    const text = `WITH queue AS (INSERT INTO ${schema}.queues VALUES ($1, $2) ON CONFLICT DO NOTHING RETURNING *)
      INSERT INTO ${schema}.cursors SELECT *, 0, $3::bigint[] FROM queue`;
    await this.#database.query(text, [this.#group, after.slice(0, this.#routes)]);
  }

  async delete(): Promise<void> {
    await this.#database.query(`DELETE FROM ${this.#database.schema}.queues WHERE ${OF_GROUP}`, [this.#group]);
  }

  async open(stop: AbortSignal): Promise<QueueReader | undefined> {
    const text = `SELECT FROM ${this.#database.schema}.queues WHERE ${OF_GROUP}`;
    if ((await this.#database.query(text, [this.#group])).length === 0) return undefined;
    return new PostgresQueueReader(this.#database, this.#watch, this.#group, this.#routes, stop);
  }

  async progress(): Promise<QueueProgress | undefined> {
    const { schema } = this.#database;
    const text = `SELECT r.position, least(r.position, c.first - 1), c.pending
      FROM ${schema}.cursors, unnest(positions) WITH ORDINALITY r (position, n), LATERAL (
        SELECT min(positions[1]) AS first, sum(cardinality(positions)) AS pending
        FROM ${schema}.claims WHERE ${OF_GROUP} AND route = r.n - 1
      ) c WHERE ${OF_GROUP} ORDER BY n`;
    const rows = await this.#database.query(text, [this.#group]);
    if (rows.length === 0) return undefined;
    const column = (index: number): number[] => rows.map((row) => Number(row[index]));
    return { positions: column(0), floors: column(1), pending: column(2).reduce((sum, count) => sum + count) };
  }
}
