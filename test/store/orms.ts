import { existsSync } from "node:fs";
import { sql as drizzleSql } from "drizzle-orm";
import { drizzle } from "drizzle-orm/node-postgres";
import { integer, pgTable } from "drizzle-orm/pg-core";
import knex from "knex";
import { Kysely, sql as kyselySql, PostgresDialect } from "kysely";
import pg from "pg";
import { DataSource, EntitySchema } from "typeorm";
import type { OrmAdapter } from "../../src/index.ts";
import { fromDrizzle, fromKnex, fromKysely, fromTypeOrm, type OrmOptions } from "../../src/orm/index.ts";

/** One ORM, on a pool of its own, with a table of notes. */
// biome-ignore lint/suspicious/noExplicitAny: each ORM has its own type of client
export interface Kit<Client = any> {
  root: Client;
  /** Where the ORM leaves the errors of its connections to its user. */
  pool?: pg.Pool;
  adapt(client: Client, options?: OrmOptions): OrmAdapter<Client>;
  transaction(work: (tx: Client) => Promise<void>): Promise<unknown>;
  /** Through the ORM's own models or builder. */
  save(tx: Client, n: number): PromiseLike<unknown>;
  sql(tx: Client, text: string): PromiseLike<unknown>;
  close(): Promise<unknown>;
}

export const hasPrisma = existsSync(new URL("prisma/generated/client.ts", import.meta.url));

export const KITS: Record<string, (url: string) => Promise<Kit>> = {
  async TypeORM(url) {
    const columns = { id: { type: Number, primary: true, generated: true }, n: { type: Number } } as const;
    const Note = new EntitySchema({ name: "Note", tableName: "notes", columns });
    const root = await new DataSource({ type: "postgres", url, entities: [Note] }).initialize();
    return {
      root,
      adapt: fromTypeOrm,
      transaction: (work) => root.transaction(work),
      save: (manager, n) => manager.save(Note, { n }),
      sql: (manager, text) => manager.query(text),
      close: () => root.destroy(),
    };
  },

  async Prisma(url) {
    const path = "./prisma/kit.ts";
    return (await import(path)).prismaKit(url);
  },

  async Drizzle(url) {
    const root = drizzle(url);
    const notes = pgTable("notes", { n: integer() });
    return {
      root,
      pool: root.$client,
      adapt: fromDrizzle,
      transaction: (work) => root.transaction(work),
      save: (tx, n) => tx.insert(notes).values({ n }),
      sql: async (tx, text) => (await tx.execute(drizzleSql.raw(text))).rows,
      close: () => root.$client.end(),
    };
  },

  async Kysely(url) {
    const pool = new pg.Pool({ connectionString: url });
    const root = new Kysely({ dialect: new PostgresDialect({ pool }) });
    return {
      root,
      pool,
      adapt: fromKysely,
      transaction: (work) => root.transaction().execute(work),
      save: (trx, n) => trx.insertInto("notes").values({ n }).execute(),
      sql: async (trx, text) => (await kyselySql.raw(text).execute(trx)).rows,
      close: () => root.destroy(),
    };
  },

  async Knex(url) {
    const root = knex({ client: "pg", connection: url });
    return {
      root,
      adapt: fromKnex,
      transaction: (work) => root.transaction(work),
      save: (trx, n) => trx("notes").insert({ n }),
      sql: async (trx, text) => (await trx.raw(text)).rows,
      close: () => root.destroy(),
    };
  },
};
