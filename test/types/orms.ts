import type { NodePgDatabase } from "drizzle-orm/node-postgres";
import type { Knex } from "knex";
import type { Kysely, Transaction } from "kysely";
import type { DataSource, EntityManager } from "typeorm";
import { expectTypeOf } from "vitest";
import { type Bus, defineEvent, type Group, type HandlerTransaction } from "../../src/index.ts";
import { fromDrizzle, fromKnex, fromKysely, fromTypeOrm } from "../../src/orm/index.ts";

type Tables = { notes: { n: number } };
declare const bus: Bus;
declare const dataSource: DataSource;
declare const knex: Knex;
declare const kysely: Kysely<Tables>;
declare const drizzle: NodePgDatabase;
const Noted = defineEvent<{ n: number }>("noted");

bus
  .group("g", {
    inbox: fromTypeOrm(dataSource),
    fallback: (_, { tx }) => expectTypeOf(tx).toEqualTypeOf<EntityManager | undefined>(),
  })
  .on(Noted, (_, { tx }) => expectTypeOf(tx).toEqualTypeOf<EntityManager>(), {
    currentVersion: (_, { tx }) => tx.count("notes"),
  })
  .onBatch("*", (_, { tx }) => expectTypeOf(tx).toEqualTypeOf<EntityManager>());
dataSource.transaction((manager) => bus.publish(Noted, { n: 1 }, { tx: fromTypeOrm(manager) }));

bus.group("g", { inbox: fromKnex(knex) }).on(Noted, (_, { tx }) => expectTypeOf(tx).toEqualTypeOf<Knex.Transaction>());
knex.transaction((trx) => bus.publish(Noted, { n: 1 }, { tx: fromKnex(trx) }));

bus
  .group("g", { inbox: fromKysely(kysely) })
  .on(Noted, (_, { tx }) => expectTypeOf(tx).toEqualTypeOf<Transaction<Tables>>());
kysely.transaction().execute((trx) => bus.publish(Noted, { n: 1 }, { tx: fromKysely(trx) }));

type DrizzleTransaction = Parameters<Parameters<NodePgDatabase["transaction"]>[0]>[0];
bus
  .group("g", { inbox: fromDrizzle(drizzle) })
  .on(Noted, (_, { tx }) => expectTypeOf(tx).toEqualTypeOf<DrizzleTransaction>());
drizzle.transaction((tx) => bus.publish(Noted, { n: 1 }, { tx: fromDrizzle(tx) }));

// @ts-expect-error: another ORM's client
fromKysely(knex);
// @ts-expect-error: an ORM needs its adapter
bus.group("g", { inbox: dataSource });

const plain: Group = bus.group("g", { inbox: true }).on(Noted, () => {}, {
  currentVersion: (_, { tx }) => void expectTypeOf(tx).toEqualTypeOf<HandlerTransaction>(),
});
plain.on(Noted, () => {}, {
  currentVersion: (_, { tx }) => void expectTypeOf(tx).toEqualTypeOf<HandlerTransaction | undefined>(),
});
