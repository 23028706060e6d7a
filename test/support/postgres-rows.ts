import { sql } from "./postgres-server.ts";

/** "table namespace", for each table of the schema and each namespace that has a row in it. */
export async function namespaceRows(url: string): Promise<string[]> {
  const tables = await sql(
    url,
    "SELECT table_name FROM information_schema.columns WHERE table_schema = 'lanebus' AND column_name = 'namespace'",
  );
  const selects = tables.map(({ table_name: table }) => `SELECT '${table} ' || namespace AS row FROM lanebus.${table}`);
  return (await sql(url, selects.join(" UNION "))).map(({ row }) => row).sort();
}
