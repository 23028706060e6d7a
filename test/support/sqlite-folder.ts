import { mkdtempSync, rmSync } from "node:fs";
import { createRequire } from "node:module";
import { tmpdir } from "node:os";
import { join } from "node:path";
import type Client from "better-sqlite3";

export const sqliteClient = (): typeof Client => createRequire(import.meta.url)("better-sqlite3");

/** `npm ci` leaves the client out. */
export const hasSqlite = (() => {
  try {
    return Boolean(new (sqliteClient())(":memory:").close());
  } catch {
    return false;
  }
})();

/** A temporary folder for a bus's files. */
export class SqliteFolder implements AsyncDisposable {
  readonly folder = mkdtempSync(join(tmpdir(), "lanebus-sqlite-"));
  readonly path = join(this.folder, "bus.db");
  readonly storePath = `${this.path}-store`;
  readonly url = `sqlite:${this.path}`;

  async [Symbol.asyncDispose]() {
    rmSync(this.folder, { recursive: true, force: true });
  }
}

/** Each table of the file that has rows of a namespace. */
export function tablesInUse(path: string): string[] {
  const text =
    "SELECT s.name FROM sqlite_schema s, pragma_table_info(s.name) c WHERE s.type = 'table' AND c.name = 'namespace'";
  const tables: string[] = sqlOn(path, text).map(({ name }) => name);
  return tables.filter((name) => sqlOn(path, `SELECT 1 FROM ${name} LIMIT 1`).length > 0);
}

/** Runs one statement on a connection of its own. */
// biome-ignore lint/suspicious/noExplicitAny: rows are whatever the statement gives
export function sqlOn(path: string, text: string, ...values: unknown[]): any[] {
  const client = new (sqliteClient())(path);
  try {
    const statement = client.prepare(text);
    return statement.reader ? statement.all(...values) : [statement.run(...values)];
  } finally {
    client.close();
  }
}
