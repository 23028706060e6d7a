import { spawnSync } from "node:child_process";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import type { EntityManager } from "typeorm";
import { expect, it } from "vitest";
import type { Bus, Context, GroupOptions } from "../../src/index.ts";
import {
  Keyed,
  Loose,
  latch,
  range,
  type Step,
  until,
  untilSettled,
  Versioned,
} from "../../src/testing/conformance/rig.ts";
import { postgresStore } from "../../src/transports/postgres/index.ts";
import { postgresPath } from "../support/postgres-server.ts";
import { describeWith } from "../support/requires.ts";
import { Desk, numbers, usePostgres } from "./desk.ts";
import { hasPrisma, KITS } from "./orms.ts";

const step = (n: number) => ({ key: "what? $1 :name", n });
const undo = () => Promise.reject(new Error("undo"));
const CONNECTIONS = "pg_stat_activity WHERE datname = current_database()";
const NOT_IN_TRANSACTION = { code: "INVALID_OPTION", message: expect.stringContaining("not in a transaction") };

describeWith("postgres", postgresPath, "ORMs", () => {
  const db = usePostgres();

  for (const [name, kitFor] of Object.entries(KITS)) {
    describeWith(name, name !== "Prisma" || hasPrisma, name, () => {
      /** An ORM's tests share a database, and run one at a time. */
      let url: string | undefined;
      async function open() {
        url ??= await db.server.createDatabase();
        const desk = new Desk(url);
        await desk.rows(
          "DROP TABLE IF EXISTS notes; CREATE TABLE notes (id serial, n integer UNIQUE INITIALLY DEFERRED)",
        );
        const orm = await kitFor(url);
        return {
          desk,
          orm,
          saved: async () => (await desk.rows("SELECT n FROM notes ORDER BY id")).map(({ n }) => n),
          consume: (handler: (step: Step, ctx: Context<Step>) => unknown, options: GroupOptions = {}) =>
            desk.instance((bus) =>
              bus.group("g", { inbox: orm.adapt(orm.root), retry: { delay: 1 }, ...options }).on(Keyed, handler),
            ),
          [Symbol.asyncDispose]: () => desk[Symbol.asyncDispose]().then(() => void orm.close()),
        };
      }

      it("publishes if its transaction commits, in call order, and refuses a client that is in none", async () => {
        await using scene = await open();
        const { desk, orm } = scene;
        const heard = await desk.listen();
        const bus = desk.bus();
        const patient = desk.bus({ middleware: { publish: (_, next) => Promise.resolve().then(next) } });
        const publish = (n: number, client: unknown, on = bus) => on.publish(Keyed, step(n), { tx: orm.adapt(client) });
        let ended: unknown;
        await orm.transaction(async (tx) => {
          ended = tx;
          await orm.save(tx, 1);
          await Promise.all([publish(1, tx), publish(2, tx, patient), publish(3, tx)]);
        });
        await expect(orm.transaction((tx) => publish(-1, tx).then(undo))).rejects.toThrow("undo");
        await expect(publish(-2, orm.root)).rejects.toMatchObject(NOT_IN_TRANSACTION);
        await expect(publish(-3, ended)).rejects.toMatchObject(NOT_IN_TRANSACTION);
        const failed = orm.transaction(async (tx) => {
          await orm.sql(tx, "SELECT 1 / 0").then(undefined, () => {});
          await publish(-4, tx);
        });
        await expect(failed).rejects.toThrow("An earlier statement");
        await orm.transaction(async (tx) => void (await publish(4, tx)));
        await until(() => numbers(heard).includes(4));
        expect([numbers(heard), await scene.saved()]).toEqual([range(4, 1), [1]]);
      });

      it("gives a handler its transaction, which commits the writes, the events and the id together", async () => {
        await using scene = await open();
        const { desk, orm } = scene;
        const heard: number[] = [];
        await desk.instance((bus) => bus.group("after").on(Loose, ({ n }) => heard.push(n)));
        const bus: Bus = await scene.consume(async (_, ctx) => {
          await orm.save(ctx.tx, ctx.attempt);
          await ctx.publish(Loose, step(ctx.attempt));
          await bus.publish(Loose, step(ctx.attempt * 10), { tx: orm.adapt(ctx.tx) });
          if (ctx.attempt === 1) await undo();
          if (ctx.attempt === 2) await orm.sql(ctx.tx, "SELECT 1 / 0").then(undefined, () => {});
          if (ctx.attempt === 3) await orm.save(ctx.tx, 3);
          if (ctx.attempt === 4) await orm.sql(ctx.tx, "COMMIT").then(undefined, () => {});
        });
        for (const _ of range(2)) await bus.publish(Keyed, step(1), { id: "same" });
        await untilSettled(bus, "g");
        await until(() => heard.includes(50));
        expect([await scene.saved(), heard]).toEqual([[5], [5, 50]]);
        expect(bus.health().groups).toMatchObject([{ handled: 1, duplicates: 1 }]);
        expect(desk.errors.map(({ message }) => message)).toEqual(
          ["undo", "the handler went on", "", "ended ctx.tx itself"].map((text) => expect.stringContaining(text)),
        );
      });

      it("gives currentVersion the handler's transaction, at the level that was asked for", async () => {
        await using scene = await open();
        const { desk, orm } = scene;
        const read = "SELECT max(n), current_setting('transaction_isolation') AS level FROM notes";
        const readers = new Set<unknown>();
        const levels = new Set<string>();
        const currentVersion = async (_: string, { tx }: { tx: unknown }) => {
          const [{ max, level }] = (await orm.sql(tx, read)) as [{ max: number; level: string }];
          readers.add(tx);
          levels.add(level);
          return max;
        };
        const bus = await desk.instance((bus) =>
          bus
            .group("g", { inbox: orm.adapt(orm.root, { isolation: "repeatable read" }) })
            .on(Versioned, ({ n }, { tx }) => readers.has(tx) && orm.save(tx, n), { currentVersion, firstVersion: 1 }),
        );
        for (const n of [3, 1, 1, 2]) await bus.publish(Versioned, step(n));
        await untilSettled(bus, "g");
        expect([await scene.saved(), [...levels]]).toEqual([[1, 2, 3], ["repeatable read"]]);
      });

      it("frees the locks of an aborted handler at once, and saves nothing that it writes later", async () => {
        await using scene = await open();
        const { desk, orm } = scene;
        const goOn = latch();
        let late: PromiseSettledResult<unknown>[] = [];
        const bus = await scene.consume(async (_, ctx) => {
          await orm.save(ctx.tx, 1);
          await orm.sql(ctx.tx, "SELECT 1 AS one FROM pg_sleep(100)").then(undefined, () => {});
          await goOn.opened;
          late = await Promise.allSettled([ctx.publish(Loose, step(2)), orm.save(ctx.tx, 2)]);
        });
        await bus.publish(Keyed, step(1));
        await until(async () => (await desk.count("pg_stat_activity WHERE wait_event = 'PgSleep'")) === 1);
        const stopped = bus.stop({ timeout: 0 });
        await desk.commit((tx) => tx.query("SET LOCAL lock_timeout = '20s'; LOCK notes"));
        goOn.open();
        await until(() => late.length > 0);
        await stopped;
        await until(async () => (await desk.count("pg_stat_activity WHERE state LIKE 'idle in%'")) === 0);
        expect([late[0]?.status, await scene.saved()]).toEqual(["rejected", []]);
      });

      // It takes a second, and only Drizzle would run the late statement.
      if (name === "Drizzle")
        it.each(["group", "saga"] as const)(
          "frees the connection of a %s's handler that never ends, which can then write nothing",
          async (kind) => {
            await using scene = await open();
            const { desk, orm } = scene;
            let kept: unknown;
            const hang = (_: Step, { tx }: { tx: unknown }) => {
              kept = tx;
              return new Promise(() => {});
            };
            const options = { inbox: orm.adapt(orm.root) };
            const bus = await desk.instance((bus) =>
              kind === "saga" ? bus.saga("s", options).on(Keyed, hang) : bus.group("g", options).on(Keyed, hang),
            );
            await bus.publish(Keyed, step(1));
            await until(() => kept !== undefined);
            await bus.stop({ timeout: 0 });
            await until(async () => (await desk.count(`${CONNECTIONS} AND state LIKE 'idle in%'`)) === 0);
            await expect(async () => await orm.save(kept, 1)).rejects.toThrow();
            expect(await scene.saved()).toEqual([]);
          },
        );

      it("neither loses nor doubles an event whose handler leaves a statement behind", async () => {
        await using scene = await open();
        const { orm } = scene;
        const behind: PromiseLike<unknown>[] = [];
        const bus = await scene.consume(async (_, { tx, attempt }) => {
          await orm.save(tx, attempt);
          const leave = async (last: () => PromiseLike<unknown>) => {
            await orm.sql(tx, "SELECT 1 AS one FROM pg_sleep(0.05)");
            await last();
          };
          // The first comes just behind the ROLLBACK, and the second just ahead of the COMMIT.
          if (attempt === 1) behind.push(leave(() => orm.sql(tx, "INSERT INTO notes (n) VALUES (-1)")).catch(() => {}));
          if (attempt === 1) await sleep(10).then(undo);
          if (attempt === 2) behind.push(leave(() => orm.sql(tx, "SELECT 1 / 0")).catch(() => {}));
          await sleep(10);
        });
        await bus.publish(Keyed, step(1));
        await untilSettled(bus, "g");
        await Promise.all(behind);
        expect(await scene.saved()).toBeOneOf([[2], [3]]);
      });

      if (name === "TypeORM") {
        it("commits nothing, and leaves no transaction open, when a nested one has no end", async () => {
          await using scene = await open();
          const { desk, orm } = scene;
          const bus = await scene.consume(async (_, { tx, attempt }) => {
            await orm.save(tx, attempt);
            if (attempt < 3) await (tx as unknown as EntityManager).queryRunner?.startTransaction();
            if (attempt === 2) await undo();
          });
          await bus.publish(Keyed, step(1));
          await untilSettled(bus, "g");
          expect(await scene.saved()).toEqual([3]);
          expect(desk.errors.map(({ message }) => message)).toEqual(
            ["left a transaction open", "undo"].map((text) => expect.stringContaining(text)),
          );
        });

        it("saves nothing that an aborted handler writes in nested transactions", async () => {
          await using scene = await open();
          const { desk, orm } = scene;
          const handler = async (_: Step, { tx, attempt }: Context) => {
            if (attempt > 1) return;
            await until(async () => (await desk.count(`${CONNECTIONS} AND state LIKE '%(aborted)'`)) === 1);
            for (const n of [1, 2])
              await (tx as unknown as EntityManager).transaction(async (inner) => orm.save(inner, n)).catch(() => {});
          };
          const bus = await scene.consume(handler, { timeout: 300 });
          await bus.publish(Keyed, step(1));
          await untilSettled(bus, "g");
          expect(await scene.saved()).toEqual([]);
        });
      }

      it("retries when its connection is lost, whatever retry.when says", async () => {
        await using scene = await open();
        const { desk, orm } = scene;
        if (orm.pool) postgresStore(orm.pool);
        const handler = async (_: Step, ctx: Context) => {
          await orm.save(ctx.tx, ctx.attempt);
          const [{ pid }] = (await orm.sql(ctx.tx, "SELECT pg_backend_pid() AS pid")) as [{ pid: number }];
          if (ctx.attempt === 1) await desk.rows(`SELECT pg_terminate_backend(${pid}, 10000)`);
        };
        const bus = await scene.consume(handler, { retry: { delay: 1, when: () => false } });
        await bus.publish(Keyed, step(1));
        await untilSettled(bus, "g");
        expect(await scene.saved()).toEqual([2]);
      });

      it("refuses a transaction as an inbox, and names an ORM that is on another database", async () => {
        await using scene = await open();
        const { desk, orm } = scene;
        await orm.transaction(async (tx) => {
          await expect(scene.consume(() => {}, { inbox: orm.adapt(tx) })).rejects.toThrow("a client that is in none");
        });
        const stranger = await kitFor(new URL("/postgres", desk.url).href);
        const bus = await scene.consume(() => {}, { inbox: stranger.adapt(stranger.root), retry: { attempts: 1 } });
        await bus.publish(Keyed, step(1));
        await untilSettled(bus, "g");
        await stranger.close();
        expect(desk.errors[0]?.message).toContain("Give the store and the ORM one database");
      });
    });
  }
});

describeWith("Prisma", hasPrisma, "Prisma's types", () => {
  it("reach a handler", () => {
    const root = fileURLToPath(new URL("../..", import.meta.url));
    const tsc = spawnSync("node_modules/.bin/tsc", ["--project", "test/store/prisma"], { cwd: root, encoding: "utf8" });
    expect([tsc.stdout, tsc.status]).toEqual(["", 0]);
  });
});
