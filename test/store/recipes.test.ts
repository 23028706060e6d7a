import { sql as drizzleSql } from "drizzle-orm";
import { drizzle } from "drizzle-orm/node-postgres";
import { integer, pgTable } from "drizzle-orm/pg-core";
import knex from "knex";
import { Kysely, sql as kyselySql, PostgresDialect } from "kysely";
import type pg from "pg";
import { expect, it } from "vitest";
import type { HandlerTransaction, Transaction } from "../../src/index.ts";
import { Keyed, Loose, until } from "../../src/testing/conformance/rig.ts";
import { postgresPath } from "../support/postgres-server.ts";
import { describeWith } from "../support/requires.ts";
import { Desk, numbers, usePostgres } from "./desk.ts";

/** Query builders with no adapter: a hand-made `tx`, and a builder on `ctx.tx`. */
interface Recipe {
  /** Saves `n` and calls `publish` in one transaction. */
  save(n: number, publish: (tx: Transaction) => Promise<unknown>): Promise<unknown>;
  /** The same `tx`, made from the builder itself by mistake. */
  outside: Transaction;
  saveInHandler(n: number, tx: HandlerTransaction): PromiseLike<unknown>;
  close?(): Promise<void>;
}

const notes = pgTable("notes", { n: integer() });

const RECIPES: Record<string, (desk: Desk) => Recipe> = {
  pg: ({ pool }) => ({
    async save(n, publish) {
      const tx = await pool.connect();
      try {
        await tx.query("BEGIN");
        await tx.query("INSERT INTO notes VALUES ($1)", [n]);
        await publish(tx);
        await tx.query("COMMIT");
      } catch (error) {
        await tx.query("ROLLBACK");
        throw error;
      } finally {
        tx.release();
      }
    },
    outside: pool,
    saveInHandler: (n, tx) => tx.query("INSERT INTO notes VALUES ($1)", [n]),
  }),

  Kysely({ pool }) {
    type Tables = { notes: { n: number } };
    const db = new Kysely<Tables>({ dialect: new PostgresDialect({ pool }) });
    const txOf = (trx: Kysely<Tables>) => ({ query: (text: string) => kyselySql.raw(text).execute(trx) });
    return {
      save: (n, publish) =>
        db.transaction().execute(async (trx) => {
          await trx.insertInto("notes").values({ n }).execute();
          await publish(txOf(trx));
        }),
      outside: txOf(db),
      saveInHandler(n, tx) {
        const pool = { connect: async () => tx as pg.PoolClient, end: async () => {} };
        return new Kysely<Tables>({ dialect: new PostgresDialect({ pool }) })
          .insertInto("notes")
          .values({ n })
          .execute();
      },
    };
  },

  Drizzle({ pool }) {
    const db = drizzle(pool);
    const txOf = (trx: Pick<typeof db, "execute">) => ({ query: (text: string) => trx.execute(drizzleSql.raw(text)) });
    return {
      save: (n, publish) =>
        db.transaction(async (trx) => {
          await trx.insert(notes).values({ n });
          await publish(txOf(trx));
        }),
      outside: txOf(db),
      saveInHandler: (n, tx) =>
        drizzle({ client: tx as pg.PoolClient })
          .insert(notes)
          .values({ n }),
    };
  },

  Knex({ url }) {
    const db = knex({ client: "pg", connection: url });
    const txOf = (trx: typeof db) => ({ query: (text: string) => trx.raw(text) });
    return {
      save: (n, publish) =>
        db.transaction(async (trx) => {
          await trx("notes").insert({ n });
          await publish(txOf(trx));
        }),
      outside: txOf(db),
      saveInHandler: (n, tx) => db("notes").connection(tx).insert({ n }),
      close: () => db.destroy(),
    };
  },
};

describeWith("postgres", postgresPath, "query builders", () => {
  const db = usePostgres();

  it("tells a transaction from none through an adapter that prepares its statements, in any order", async () => {
    await using desk = await Desk.on(db.server);
    const heard = await desk.listen();
    const bus = desk.bus();
    await bus.setup();
    const preparing = (client: pg.Pool | pg.PoolClient) => ({
      query: (text: string) => client.query({ text, queryMode: "extended" } as pg.QueryConfig),
    });
    const publish = (n: number, tx: Transaction) => bus.publish(Keyed, { key: "a", n }, { tx });
    await expect(publish(1, preparing(desk.pool))).rejects.toThrow("not in a transaction");
    await desk.commit((tx) => publish(2, preparing(tx)));
    await desk.commit((tx) => {
      let calls = 0;
      return publish(3, { query: async (text) => tx.query(calls++ === 0 ? await text : text) });
    });
    await until(() => heard.length === 2);
    expect(numbers(heard)).toEqual([2, 3]);
  });

  it.each(Object.entries(RECIPES))("%s shares its transaction with the outbox and the inbox", async (_, recipeFor) => {
    await using desk = await Desk.on(db.server);
    await desk.rows("CREATE TABLE notes (n integer)");
    const recipe = recipeFor(desk);
    const saved = async () => (await desk.rows("SELECT n FROM notes ORDER BY n")).map(({ n }) => n);
    const heard = await desk.listen();
    const bus = desk.bus();
    const step = (n: number) => ({ key: "what? $1 :name", n });
    await recipe.save(1, (tx) => bus.publish(Keyed, step(1), { tx }));
    const undone = recipe.save(2, (tx) =>
      bus.publish(Keyed, step(2), { tx }).then(() => Promise.reject(new Error("undo"))),
    );
    await expect(undone).rejects.toThrow("undo");
    await expect(bus.publish(Keyed, step(3), { tx: recipe.outside })).rejects.toMatchObject({ code: "INVALID_OPTION" });
    const patient = desk.bus({ middleware: { publish: (_, next) => Promise.resolve().then(next) } });
    await recipe.save(4, (tx) => patient.publish(Keyed, step(4), { tx }));
    await until(() => heard.length === 2);
    expect([numbers(heard), await saved()]).toEqual([
      [1, 4],
      [1, 4],
    ]);

    const consumer = await desk.instance((bus) =>
      bus.group("g", { inbox: true, retry: { delay: 1 } }).on(Loose, async (_, ctx) => {
        await recipe.saveInHandler(10 + ctx.attempt, ctx.tx);
        if (ctx.attempt === 1) throw new Error("undo");
      }),
    );
    await consumer.publish(Loose, step(0));
    await until(() => consumer.health().groups[0]?.handled === 1);
    expect(await saved()).toEqual([1, 4, 12]);
    await recipe.close?.();
  });
});
