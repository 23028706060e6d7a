import type { Queue } from "../../../port/driver.ts";
import type { Database } from "../client/database.ts";
import type { Watch } from "../client/watch.ts";
import { OF_GROUP } from "../storage/sql/conditions.ts";
import { PostgresQueueReader } from "./queue-reader.ts";

/** A position in each route, and a claim for each batch of events that was given out and is not all acked. */
export function postgresQueue(database: Database, watch: Watch, group: string, routes: number): Queue {
  const { schema } = database;
  return {
    async create(after) {
      const text = `WITH queue AS (INSERT INTO ${schema}.queues VALUES ($1, $2) ON CONFLICT DO NOTHING RETURNING *)
        INSERT INTO ${schema}.cursors SELECT *, 0, $3::bigint[] FROM queue`;
      await database.query(text, [group, after.slice(0, routes)]);
    },
    async delete() {
      await database.query(`DELETE FROM ${schema}.queues WHERE ${OF_GROUP}`, [group]);
    },
    async open(assignment) {
      const found = await database.query(`SELECT FROM ${schema}.queues WHERE ${OF_GROUP}`, [group]);
      return found.length === 0 ? undefined : new PostgresQueueReader(database, watch, group, routes, assignment);
    },
    async progress() {
      const text = `SELECT r.position, least(r.position, c.first - 1), c.pending
        FROM ${schema}.cursors, unnest(positions) WITH ORDINALITY r (position, n), LATERAL (
          SELECT min(positions[1]) AS first, sum(cardinality(positions)) AS pending
          FROM ${schema}.claims WHERE ${OF_GROUP} AND route = r.n - 1
        ) c WHERE ${OF_GROUP} ORDER BY n`;
      const rows = await database.query(text, [group]);
      if (rows.length === 0) return undefined;
      const column = (index: number): number[] => rows.map((row) => Number(row[index]));
      return { positions: column(0), floors: column(1), pending: column(2).reduce((sum, count) => sum + count) };
    },
  };
}
