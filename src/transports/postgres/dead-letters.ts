import { lastNumber, PAGE_SIZE } from "../../kit/dead-letters.ts";
import type { DeadLetterTable } from "../../port/driver.ts";
import type { Body, LetterQuery, Snapshot, StoredLetter } from "../../port/transport.ts";
import type { Database } from "./client/database.ts";
import { isRowId } from "./client/pool.ts";
import { MAX_READ_BYTES } from "./consume/entry.ts";
import { COUNT_TIMEOUT } from "./state/counts.ts";
import { OF_GROUP } from "./storage/sql/conditions.ts";

/** Ids can commit out of order. Inserts share this lock, so that a snapshot can wait for those below its last id. */
const LOCK = "hashtext('lanebus.dead_letters'), hashtext($1::text || '/' || $2::text)";

export class PostgresDeadLetters implements DeadLetterTable {
  readonly #database: Database;
  readonly #table: string;
  readonly #group: string;

  constructor(database: Database, group: string) {
    this.#database = database;
    this.#table = `${database.schema}.dead_letters`;
    this.#group = group;
  }

  async add(body: Body, note: string): Promise<void> {
    const text = `INSERT INTO ${this.#table} (namespace, group_name, note, body)
      SELECT $1::text, $2::text, $3::text, $4::bytea FROM pg_advisory_xact_lock_shared(${LOCK})`;
    await this.#database.query(text, [this.#group, note, Buffer.from(body)]);
  }

  async *scan({ ids, after = "0", asOf }: LetterQuery, wanted: number = PAGE_SIZE): AsyncGenerator<StoredLetter> {
    const last = lastNumber(asOf ?? (await this.#lastId()));
    const text = `SELECT id, note, encode(body, 'hex') FROM (
        SELECT *, sum(length(body)) OVER (ORDER BY id ROWS UNBOUNDED PRECEDING) - length(body) AS before
        FROM ${this.#table} WHERE ${OF_GROUP} AND id > $3 AND id <= $4 ${ids ? "AND id = ANY ($6)" : ""}
        ORDER BY id LIMIT $5
      ) page WHERE before < ${MAX_READ_BYTES} ORDER BY id`;
    const values = [last, Math.min(wanted, PAGE_SIZE), ...(ids ? [ids.filter(isRowId)] : [])];
    for (let from = after; isRowId(from); ) {
      const rows = await this.#database.query<[string, string, string]>(text, [this.#group, from, ...values]);
      for (const [id, note, body] of rows) yield { id, note, body: Buffer.from(body, "hex") };
      from = rows.at(-1)?.[0] ?? "";
    }
  }

  async remove(letters: readonly StoredLetter[]): Promise<number> {
    const ids = letters.map(({ id }) => id);
    // After a burst the statistics are stale, and without the range each page would scan all the group's letters.
    const text = `DELETE FROM ${this.#table} WHERE ${OF_GROUP} AND id = ANY ($3) AND id BETWEEN $4 AND $5 RETURNING id`;
    return (await this.#database.query(text, [this.#group, ids, ids[0], ids.at(-1)])).length;
  }

  async snapshot(): Promise<Snapshot> {
    const asOf = await this.#lastId();
    await this.#database.query(`SELECT pg_advisory_xact_lock(${LOCK})`, [this.#group]);
    const text = `SELECT count(*) FROM ${this.#table} WHERE ${OF_GROUP} AND id <= $3`;
    return { count: Number((await this.#database.query(text, [this.#group, asOf], COUNT_TIMEOUT))[0]?.[0]), asOf };
  }

  async #lastId(): Promise<string> {
    const text = `SELECT max(id) FROM ${this.#table} WHERE ${OF_GROUP}`;
    return (await this.#database.query(text, [this.#group]))[0]?.[0] ?? "0";
  }
}
