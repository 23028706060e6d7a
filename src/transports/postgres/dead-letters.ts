import { listFrom, takeFrom } from "../../transport/letters.ts";
import type { Body, DeadLetterStore, LetterTest, StoredLetter } from "../../transport/port.ts";
import type { Database } from "./database.ts";
import { MAX_READ_BYTES } from "./entry.ts";

const PAGE_SIZE = 256;
const OF_GROUP = "namespace = $1 AND group_name = $2";

/** Anything else is no letter's id, and would be an error as a `bigint`. */
function isId(text: string): boolean {
  return /^\d{1,18}$/.test(text);
}

export class PostgresDeadLetters implements DeadLetterStore {
  readonly #database: Database;
  readonly #table: string;
  readonly #group: string;

  constructor(database: Database, group: string) {
    this.#database = database;
    this.#table = `${database.schema}.dead_letters`;
    this.#group = group;
  }

  async add(body: Body, note: string): Promise<void> {
    const text = `INSERT INTO ${this.#table} (namespace, group_name, note, body) VALUES ($1, $2, $3, $4)`;
    await this.#database.query(text, [this.#group, note, Buffer.from(body)]);
  }

  async list(limit: number, after = "0", only?: LetterTest): Promise<StoredLetter[]> {
    return isId(after) ? listFrom(this.#scan(after, only ? PAGE_SIZE : limit, "true", []), limit, only) : [];
  }

  async take(
    ids: readonly string[] | "all",
    use: (page: StoredLetter[]) => Promise<void>,
    only?: LetterTest,
  ): Promise<number> {
    const [chosen, value] = ids === "all" ? ["id <= $5", await this.#lastId()] : ["id = ANY ($5)", ids.filter(isId)];
    return takeFrom(this.#scan("0", PAGE_SIZE, chosen, [value]), only, async (page) => {
      const taken = page.map(({ id }) => id);
      await use(page);
      // After a burst the statistics are stale, and without the range each page would scan all the group's letters.
      const text = `DELETE FROM ${this.#table} WHERE ${OF_GROUP} AND id = ANY ($3) AND id BETWEEN $4 AND $5`;
      await this.#database.query(text, [this.#group, taken, taken[0], taken.at(-1)]);
      return taken.length;
    });
  }

  async #lastId(): Promise<string | undefined> {
    return (await this.#database.query(`SELECT max(id) FROM ${this.#table} WHERE ${OF_GROUP}`, [this.#group]))[0]?.[0];
  }

  async *#scan(start: string, pageSize: number, chosen: string, values: unknown[]): AsyncGenerator<StoredLetter> {
    const text = `SELECT id, note, encode(body, 'hex') FROM (
        SELECT *, sum(length(body)) OVER (ORDER BY id ROWS UNBOUNDED PRECEDING) - length(body) AS before
        FROM ${this.#table} WHERE ${OF_GROUP} AND id > $3 AND ${chosen} ORDER BY id LIMIT $4
      ) page WHERE before < ${MAX_READ_BYTES} ORDER BY id`;
    for (let after: string | undefined = start; after !== undefined; ) {
      const all: unknown[] = [this.#group, after, Math.min(pageSize, PAGE_SIZE), ...values];
      const rows = await this.#database.query<[string, string, string]>(text, all);
      for (const [id, note, body] of rows) yield { id, note, body: Buffer.from(body, "hex") };
      after = rows.at(-1)?.[0];
    }
  }
}
