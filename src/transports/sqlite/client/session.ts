import type { Presence } from "../../../driver.ts";
import type { Database, Sql } from "./database.ts";
import type { News } from "./news.ts";

/** What the parts of a driver share. */
export interface Session {
  readonly database: Database;
  readonly sql: Sql;
  readonly news: News;
  readonly presence: Presence;
}

/** One statement takes no more rows or bytes than this, since it blocks the event loop. */
export const MOST_ROWS = 2000;
export const MOST_BYTES = 4 * 1024 * 1024;

/** Deletes the rows that `where` chooses, a part at a time. */
export async function deleteAll(
  { database, sql }: Pick<Session, "database" | "sql">,
  table: string,
  where = "true",
  ...values: unknown[]
): Promise<void> {
  const lengths =
    "SELECT group_concat(format('ifnull(octet_length(\"%w\"), 0)', name), ' + ') FROM pragma_table_info(?)";
  const size = await database.read(() => sql.value<string>(lengths, table));
  const text = `DELETE FROM ${table} WHERE rowid IN (
    SELECT id FROM (
      SELECT id, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS bytes_before
      FROM (SELECT rowid AS id, ${size} AS size FROM ${table} WHERE namespace = @ns AND ${where} LIMIT ${MOST_ROWS})
    ) WHERE bytes_before < ${MOST_BYTES})`;
  while (await database.write(() => sql.run(text, ...values).changes));
}
