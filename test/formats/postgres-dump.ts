/** Copies a database out of a server and into another, with pg_dump and pg alone. */
import { runTool, sql } from "../support/postgres-server.ts";

export async function dumpPostgres(url: string) {
  const env = { PGOPTIONS: "-c bytea_output=escape -c timezone=UTC" };
  const { stdout } = await runTool("pg_dump", ["--no-owner", "--no-privileges", "--inserts", url], { env });
  // Its headings, psql commands and session settings are what differ between versions.
  const noise =
    /^(--( Name:.*| Data for.*| Dumped.*| PostgreSQL database.*)?|\\.*|SET \w+ = .*;|SELECT pg_catalog\.set_config.*)\n/gm;
  return `SET check_function_bodies = false;${String(stdout).replace(noise, "")}`.replace(/\n{3,}/g, "\n\n");
}

/** Moves every time forward or back, as though the dump had been taken just now. `latest` selects when it was. */
const makeRecent = (latest: string) => `DO $$
DECLARE
  shift interval := now() - (${latest});
  found record;
BEGIN
  FOR found IN
    SELECT table_name, column_name FROM information_schema.columns JOIN pg_tables ON tablename = table_name
    WHERE table_schema = 'lanebus' AND schemaname = 'lanebus' AND udt_name = 'timestamptz'
  LOOP
    EXECUTE format('UPDATE lanebus.%I SET %2$I = %2$I + $1', found.table_name, found.column_name) USING shift;
  END LOOP;
END $$`;

export async function restorePostgres(url: string, dump: string, latest: string) {
  await sql(url, dump);
  await sql(url, `SET timezone = 'UTC'; ${makeRecent(latest)}`);
}
