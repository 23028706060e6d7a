import { sql as drizzleSql } from "drizzle-orm";
import { drizzle } from "drizzle-orm/node-postgres";
import knex from "knex";
import { Kysely, sql as kyselySql, PostgresDialect } from "kysely";
import pg from "pg";
import { expect, it } from "vitest";
import type { Context } from "../../src/index.ts";
import { Keyed, Loose, untilSettled } from "../../src/testing/conformance/rig.ts";
import { postgresPath } from "../support/postgres-server.ts";
import { describeWith } from "../support/requires.ts";
import { Desk, usePostgres } from "./desk.ts";

type Work = (tx: pg.PoolClient, ctx: Context) => Promise<unknown>;

const add = (n: number | string) => `INSERT INTO notes (n) VALUES (${n})`;
const ignore = () => {};

/** Sends each text in turn, and goes on past one that divides by zero. */
const script =
  (...texts: string[]): Work =>
  async (tx) => {
    for (const text of texts) await tx.query(text).catch((error) => expect(error.code).toBe("22012"));
  };

/** Commits 1 and rolls 2 back, by a builder's `transaction()`. */
const builder =
  (transact: (tx: pg.PoolClient, text: string, then: () => void) => Promise<unknown>): Work =>
  async (tx) => {
    await transact(tx, add(1), ignore);
    await expect(transact(tx, add(2), () => expect.fail("undo"))).rejects.toThrow("undo");
  };

const NESTED: [string, Work, number[]][] = [
  ["BEGIN and COMMIT", script("BEGIN", add(1), "COMMIT"), [1]],
  ["a ROLLBACK", script(add(1), "begin work", add(2), "Rollback Work;", add(3)), [1, 3]],
  ["END and ABORT", script("START TRANSACTION", add(1), "END TRANSACTION", "BEGIN", add(2), "ABORT AND NO CHAIN"), [1]],
  ["modes", script("BEGIN ISOLATION LEVEL SERIALIZABLE, READ WRITE NOT DEFERRABLE", add(1), "END"), [1]],
  ["SET TRANSACTION", script("BEGIN", "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ", add(1), "COMMIT"), [1]],
  ["chains", script("BEGIN", add(1), "COMMIT AND CHAIN", add(2), "ROLLBACK AND CHAIN", add(3), "COMMIT"), [1, 3]],
  ["comments, in one text", script(`/* a */ BEGIN -- b\n; ${add(1)} -- c\n; COMMIT/**/WORK -- d`), [1]],
  ["two levels", script("BEGIN", add(1), "BEGIN", add(2), "ROLLBACK", "BEGIN", add(3), "COMMIT", "COMMIT"), [1, 3]],
  ["an outer ROLLBACK", script("BEGIN", "BEGIN", add(1), "COMMIT", "ROLLBACK", add(2)), [2]],
  ["one left open", script("BEGIN", add(1)), [1]],
  ["a COMMIT with no BEGIN", script("BEGIN; COMMIT", add(1), "COMMIT", add(2)), [1, 2]],
  ["a text that fails halfway", script(add(1), `BEGIN; ${add(2)}; SELECT 1 / 0; COMMIT`, "ROLLBACK", add(3)), [1, 3]],
  ["savepoints", script("BEGIN", add(1), "SAVEPOINT a", add(2), "ROLLBACK WORK TO SAVEPOINT a", "COMMIT"), [1]],
  [
    "the same words as data",
    script(
      `BEGIN; ${add("length('; COMMIT;')")}; ${add("length($a$;END;$a$)")}; ${add("CASE WHEN true THEN 1 END")}`,
      `CREATE FUNCTION two() RETURNS integer BEGIN ATOMIC SELECT 2; END; DO $$ BEGIN ${add("two()")}; END $$; END`,
    ),
    [9, 5, 1, 2],
  ],
  [
    "READ ONLY",
    async (tx, ctx) => {
      await tx.query("BEGIN READ ONLY");
      await expect(tx.query(add(1))).rejects.toMatchObject({ code: "25006" });
      await script("ROLLBACK", "BEGIN READ ONLY", "COMMIT", add(2))(tx, ctx);
    },
    [2],
  ],
  [
    "each form of query()",
    async (tx) => {
      await tx.query({ text: "BEGIN", name: "begin" });
      await tx.query(add(1));
      await new Promise((resolve) => tx.query("COMMIT", [], resolve));
      await new Promise((resolve) => tx.query(new pg.Query("BEGIN")).on("end", resolve));
      await tx.query(add(2));
      expect(await tx.query({ text: "ROLLBACK", name: "undo" })).toMatchObject({ command: "ROLLBACK", rows: [] });
      const results = await new Promise((resolve) => tx.query("BEGIN; SELECT 1 n; ABORT", (_, all) => resolve(all)));
      expect(results).toMatchObject([{ command: "BEGIN" }, { rows: [{ n: 1 }] }, { command: "ROLLBACK" }]);
      await Promise.all(["BEGIN", add(3), "COMMIT", "BEGIN", add(4), "ROLLBACK"].map((text) => tx.query(text)));
    },
    [1, 3],
  ],
  [
    "Knex",
    builder((connection, text, then) =>
      knex({ client: "pg" }).transaction((trx) => trx.raw(text).then(then), {
        connection,
        isolationLevel: "serializable",
      }),
    ),
    [1],
  ],
  [
    "Kysely",
    builder((tx, text, then) =>
      new Kysely({ dialect: new PostgresDialect({ pool: { connect: async () => tx, end: async () => {} } }) })
        .transaction()
        .setIsolationLevel("serializable")
        .execute((trx) => kyselySql.raw(text).execute(trx).then(then)),
    ),
    [1],
  ],
  [
    "Drizzle",
    builder((client, text, then) =>
      drizzle({ client }).transaction((trx) => trx.execute(drizzleSql.raw(text)).then(then), {
        isolationLevel: "serializable",
      }),
    ),
    [1],
  ],
];

describeWith("postgres", postgresPath, "a handler's own transaction", () => {
  const db = usePostgres();

  /** Gives what one event leaves behind. With `failOnce`, the first attempt throws after its work. */
  async function outcomeOf(work: Work, failOnce: boolean) {
    await using desk = await Desk.on(db.server);
    await desk.rows("CREATE TABLE notes (id serial, n integer)");
    const bus = await desk.instance((bus) => {
      bus.group("g", { inbox: true, retry: { attempts: 2, delay: 1 } }).on(Keyed, async (_, ctx) => {
        await work(ctx.tx as pg.PoolClient, ctx);
        if (failOnce && ctx.attempt === 1) throw new Error("once");
      });
      bus.group("after").on(Loose, ({ n }) => heard.push(n));
    });
    const heard: number[] = [];
    await bus.publish(Keyed, { key: "a", n: 1 });
    await untilSettled(bus, "g");
    await desk.untilRelayed();
    await untilSettled(bus, "after");
    return {
      notes: (await desk.rows("SELECT n FROM notes ORDER BY id")).map(({ n }) => n),
      heard,
      duplicates: bus.health().groups[0]?.duplicates,
      dead: (await bus.deadLetters("g").list()).map(({ error }) => error.message),
    };
  }

  it.concurrent.each(NESTED)("nests, with %s", async (_, work, notes) => {
    expect(await outcomeOf(work, true)).toEqual({ notes, heard: [], duplicates: 0, dead: [] });
  });

  const levelOf = async (tx: pg.PoolClient) =>
    (await tx.query("SHOW transaction_isolation")).rows[0].transaction_isolation;

  it.concurrent.each([
    ["read committed", ["BEGIN ISOLATION LEVEL READ UNCOMMITTED"]],
    ["repeatable read", ["START TRANSACTION READ WRITE, ISOLATION LEVEL REPEATABLE READ"]],
    ["serializable", ["BEGIN", "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE"]],
    ["serializable", ["BEGIN ISOLATION LEVEL REPEATABLE READ; END", "BEGIN ISOLATION LEVEL SERIALIZABLE"]],
  ])("is %s after %s, at no cost in attempts", async (level, texts) => {
    const seen: unknown[] = [];
    const work: Work = async (tx, ctx) => {
      await tx.query(add(1));
      for (const text of texts) await tx.query(text);
      seen.push([await levelOf(tx), ctx.attempt]);
    };
    expect(await outcomeOf(work, false)).toEqual({ notes: [1], heard: [], duplicates: 0, dead: [] });
    expect(seen).toEqual([[level, 1]]);
  });

  it.concurrent("gets its isolation level even if the handler swallows the first refusal", async () => {
    const work: Work = async (tx) => {
      await tx.query("BEGIN ISOLATION LEVEL SERIALIZABLE").catch(() => tx.query("ROLLBACK"));
      await tx.query(add((await levelOf(tx)) === "serializable" ? 1 : 0));
    };
    expect(await outcomeOf(work, false)).toEqual({ notes: [1], heard: [], duplicates: 0, dead: [] });
  });

  it.concurrent("takes its publishes with it when it rolls back", async () => {
    const work: Work = async (tx, ctx) => {
      for (const [n, end] of ["COMMIT", "ROLLBACK"].entries()) {
        await tx.query("BEGIN");
        await ctx.publish(Loose, { key: "a", n });
        await tx.query(end);
      }
    };
    expect(await outcomeOf(work, true)).toEqual({ notes: [], heard: [0], duplicates: 0, dead: [] });
  });

  it.concurrent.each<[string, (tx: pg.PoolClient) => Promise<unknown>, string]>([
    ["PREPARE TRANSACTION", (tx) => tx.query("PREPARE TRANSACTION 'a'"), "cannot nest"],
    ["COMMIT PREPARED", (tx) => tx.query("COMMIT PREPARED 'a'"), "failed and the handler went on"],
    ["a COMMIT in a DO block", (tx) => tx.query("DO $$ BEGIN COMMIT; END $$"), "failed and the handler went on"],
    [
      "a COMMIT that goes round query()",
      (tx) => (pg.Client.prototype.query as (text: string) => Promise<unknown>).call(tx, "COMMIT"),
      "ended ctx.tx itself",
    ],
  ])("fails with nothing committed, at %s", async (_, send, message) => {
    const work: Work = (tx) => tx.query(add(1)).then(() => send(tx).catch(ignore));
    const dead = [expect.stringContaining(message)];
    expect(await outcomeOf(work, false)).toEqual({ notes: [], heard: [], duplicates: 0, dead });
  });
});
