/** Copies a bus's two files to SQL, and back. */
import { type SqliteFolder, sqliteClient, sqlOn } from "../support/sqlite-folder.ts";

const BETWEEN_FILES = "\n\n-- The store\n\n";
const TIMES = new Set(["time", "due", "send_at", "expires"]);

const columnsOf = (path: string, table: string): string[] =>
  sqlOn(path, "SELECT name FROM pragma_table_info(?)", table).map(({ name }) => name);

function dumpFile(path: string) {
  const objects = sqlOn(
    path,
    "SELECT type, name, sql FROM sqlite_schema WHERE sql NOT NULL ORDER BY name GLOB 'sqlite_*', rowid",
  );
  const lines = objects.flatMap(({ type, name, sql }) => {
    if (type !== "table") return `${sql};`;
    const values = columnsOf(path, name).map((column) => `quote(${column})`);
    const rows = sqlOn(path, `SELECT concat_ws(', ', ${values}) AS row FROM ${name}`);
    const inserts = rows.map(({ row }) => `INSERT INTO ${name} VALUES (${row});`);
    return [name === "sqlite_sequence" ? "DELETE FROM sqlite_sequence;" : `${sql};`, ...inserts];
  });
  const header = ["application_id", "user_version"].map(
    (name) => `PRAGMA ${name} = ${sqlOn(path, `PRAGMA ${name}`)[0][name]};`,
  );
  return [...header, ...lines].join("\n");
}

export function dumpSqlite({ path, storePath }: SqliteFolder) {
  return `${[path, storePath].map(dumpFile).join(BETWEEN_FILES)}\n`;
}

/** Moves every time forward or back, as though the dump had been taken just now. */
export function restoreSqlite({ path, storePath }: SqliteFolder, dump: string) {
  const paths = [path, storePath];
  for (const [index, text] of dump.split(BETWEEN_FILES).entries())
    new (sqliteClient())(paths[index]).exec(text).close();
  const shift = Date.now() - sqlOn(path, "SELECT max(time) AS time FROM events")[0].time;
  for (const file of paths) {
    for (const { name } of sqlOn(file, "SELECT name FROM sqlite_schema WHERE type = 'table'"))
      for (const column of columnsOf(file, name).filter((each) => TIMES.has(each)))
        sqlOn(file, `UPDATE ${name} SET ${column} = ${column} + ?`, shift);
  }
}
