import { keys } from "../../../kit/state/keys.ts";
import type { LogDriver } from "../../../port/driver.ts";
import { MAX_PARTITIONS } from "../../../port/transport.ts";
import type { Database } from "../client/database.ts";

const ROWS_PER_DELETE = 5000;
const BYTES_PER_DELETE = 16 * 1024 * 1024;

/**
 * A statement that deletes some of the rows of namespace `$1`, and gives a row if it found any. All at once could
 * outlast the time limit of a query. `size` is an expression for a row's bytes.
 */
export function deleteSome(table: string, size = "0", only = "true"): string {
  return `
    WITH gone AS (
      DELETE FROM ${table} WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM (
          SELECT ctid, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS bytes_before
          FROM (SELECT ctid, coalesce(${size}, 0) AS size FROM ${table}
            WHERE namespace = $1 AND ${only} LIMIT ${ROWS_PER_DELETE}) chosen
        ) counted WHERE bytes_before < ${BYTES_PER_DELETE}
      )) RETURNING 1
    ) SELECT FROM gone LIMIT 1`;
}

/** The tables stay, since other namespaces share them. */
export async function deleteRows(database: Database, trim: LogDriver["trim"]): Promise<void> {
  const { schema } = database;
  const drain = async (text: string): Promise<void> => {
    while ((await database.query(text)).length > 0);
  };
  await trim({
    floors: new Array(MAX_PARTITIONS + 1).fill(Number.MAX_SAFE_INTEGER),
    olderThan: Infinity,
    memoryBudget: 0,
  });
  for (const table of ["events", "delayed", "dead_letters"])
    await drain(deleteSome(`${schema}.${table}`, "length(body)"));
  // A queue takes its cursor and its claims with it.
  for (const table of ["trims", "queues"]) await drain(deleteSome(`${schema}.${table}`));
  await drain(deleteSome(`${schema}.ledger`, "octet_length(value)", `key <> '${keys.namespace}'`));
  await drain(deleteSome(`${schema}.ledger`));
}
