import { pagesOf } from "../../../kit/dead-letters.ts";
import type { PageStore } from "../../../port/driver.ts";
import { coalesce } from "../client/coalesce.ts";
import type { Database } from "../client/database.ts";
import { MAX_READ_BYTES } from "../consume/entry.ts";

const PAGE_SIZE = 128 * 1024;
const CLEAR_ROWS = 1000;

const keyOf = (name: string): string => `page.${name}`;

/** Rows beside the records. They take the pool that events do, so that they cannot hold up a heartbeat. */
export function postgresPageStore(database: Database): PageStore {
  const table = `${database.schema}.ledger`;
  return {
    pageSize: PAGE_SIZE,
    async putPages(pages) {
      const text = `INSERT INTO ${table} (namespace, key, value) SELECT $1, * FROM unnest($2::text[], $3::text[])
        ON CONFLICT DO NOTHING`;
      for await (const some of pagesOf(pages, (page) => page.text.length))
        await database.query(text, [some.map(({ name }) => keyOf(name)), some.map((page) => page.text)]);
    },
    getPage: coalesce(
      async (names: string[]) => {
        const text = `SELECT key, value FROM ${table} WHERE namespace = $1 AND key = ANY ($2)`;
        const found = new Map(await database.query<[string, string]>(text, [names.map(keyOf)]));
        return names.map((name) => found.get(keyOf(name)));
      },
      () => (2 * MAX_READ_BYTES) / PAGE_SIZE,
    ),
    async removePages(names) {
      await database.query(`DELETE FROM ${table} WHERE namespace = $1 AND key = ANY ($2)`, [names.map(keyOf)]);
    },
    async clearPages(prefix) {
      // "/" is the character after ".".
      const text = `DELETE FROM ${table} WHERE namespace = $1 AND key = ANY (ARRAY(
        SELECT key FROM ${table} WHERE namespace = $1 AND key > $2 AND key < $3 LIMIT ${CLEAR_ROWS}
      )) RETURNING 1`;
      while ((await database.query(text, [keyOf(`${prefix}.`), keyOf(`${prefix}/`)])).length === CLEAR_ROWS);
    },
  };
}
