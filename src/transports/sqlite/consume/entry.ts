import type { Body, Entry, FetchLimit } from "../../../driver.ts";
import type { Sql } from "../client/database.ts";
import { MOST_BYTES } from "../client/session.ts";
import type { SqliteMessage } from "../options.ts";

type Row = [position: number, time: number, type: string, recipient: string | null, note: string | null, body: Body];

const SELECT = "SELECT position, time, type, recipient, note, body FROM events";

export class SqliteEntry implements Entry {
  readonly route: number;
  readonly position: number;
  readonly time: number;
  readonly type: string;
  readonly to: string | undefined;
  readonly note: string | undefined;
  readonly body: Body;

  constructor(route: number, row: Row) {
    this.route = route;
    this.position = row[0];
    this.time = row[1];
    this.type = row[2];
    this.to = row[3] ?? undefined;
    this.note = row[4] ?? undefined;
    this.body = row[5];
  }

  origin(): string {
    return JSON.stringify({ route: this.route, position: this.position, type: this.type });
  }

  get raw(): SqliteMessage {
    return { route: this.route, position: this.position, type: this.type, body: this.body };
  }
}

export function entriesAfter(sql: Sql, route: number, after: number, { events, bytes }: FetchLimit): SqliteEntry[] {
  // SQLite would plan a statement again for each new value of a plain `LIMIT ?`.
  const text = `${SELECT} WHERE namespace = @ns AND route = ? AND position > ? ORDER BY position LIMIT +?`;
  const rows = sql.upTo<Row>(Math.min(bytes, MOST_BYTES), text, route, after, Math.ceil(events));
  return rows.map((row) => new SqliteEntry(route, row));
}

export function entriesAt(sql: Sql, route: number, positions: readonly number[], bytes = Infinity): SqliteEntry[] {
  const text = `${SELECT} WHERE position IN (SELECT value FROM json_each(?)) AND +namespace = @ns ORDER BY position`;
  return sql.upTo<Row>(bytes, text, JSON.stringify(positions)).map((row) => new SqliteEntry(route, row));
}
