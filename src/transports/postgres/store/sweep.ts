import type { StoreDatabase } from "./database.ts";

const ROWS_PER_DELETE = 5000;

/** Deletes the first of the `chosen` rows, and tells whether more may be left. */
export async function deleteFirst(
  database: StoreDatabase,
  table: string,
  chosen: string,
  values: unknown[],
  ifLocked = "",
): Promise<boolean> {
  const text = `
    WITH gone AS (
      DELETE FROM ${table} WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM ${table} WHERE ${chosen} LIMIT ${ROWS_PER_DELETE} FOR UPDATE ${ifLocked}
      )) RETURNING 1
    ) SELECT count(*) FROM gone`;
  return Number((await database.query(text, values))[0]?.[0]) === ROWS_PER_DELETE;
}

/** The same for rows that have expired, in every namespace. */
export function sweep(database: StoreDatabase, table: string): Promise<boolean> {
  return deleteFirst(database, table, "expires_at < now() ORDER BY expires_at", [], "SKIP LOCKED");
}
