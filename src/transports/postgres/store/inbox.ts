import { unavailable } from "../../../port/errors.ts";
import type { Capacity, InboxOwner, InboxTable, InboxTransaction, OrmAdapter } from "../../../port/store.ts";
import { ignore, singleFlight } from "../../../support/async.ts";
import { endsWithin } from "../../../support/time.ts";
import { translate } from "../client/errors.ts";
import { sizeOf } from "../client/internals.ts";
import { type PostgresPool, type PostgresPoolClient, QUERY_TIMEOUT } from "../client/pool.ts";
import { OF_GROUP } from "../storage/sql/conditions.ts";
import type { StoreDatabase } from "./database.ts";
import { InboxSql, setUpOn } from "./inbox-sql.ts";
import { OrmTransaction } from "./orm-transaction.ts";
import { deleteFirst, sweep } from "./sweep.ts";
import { type Isolation, PostgresTransaction } from "./transaction.ts";

/** A group's incarnations are rows too, under a name that no group can have. The latest expires last, and none soon. */
const incarnationsOf = (group: string): string => `${group} incarnations`;

async function checkOut(pool: PostgresPool): Promise<PostgresPoolClient> {
  const connecting = pool.connect();
  if (await endsWithin(QUERY_TIMEOUT, connecting)) return connecting.catch((error) => Promise.reject(translate(error)));
  connecting.then((client) => client.release(), ignore);
  throw unavailable(`PostgreSQL gave no connection within ${QUERY_TIMEOUT} ms`);
}

export class PostgresInbox implements InboxTable {
  readonly retention: number;
  readonly #database: StoreDatabase;
  readonly #table: string;
  readonly #insert: string;
  readonly #isolations = new Map<string, Isolation>();
  readonly #statements = new WeakMap<InboxOwner, InboxSql>();
  readonly #setUp = singleFlight(() => setUpOn(this.#database));

  constructor(database: StoreDatabase, retention: number) {
    this.retention = retention;
    this.#database = database;
    this.#table = `${database.schema}.inbox`;
    this.#insert = `INSERT INTO ${this.#table} (namespace, group_name, id_hash, expires_at)`;
  }

  async capacity(orm: OrmAdapter | undefined): Promise<Capacity> {
    const pool = await this.#database.ready();
    return orm?.capacity() ?? { pool, connections: sizeOf(pool) };
  }

  async enter(group: string, incarnation: string | undefined): Promise<InboxOwner> {
    const database = this.#database;
    const list = [database.namespace, incarnationsOf(group)];
    const read = `SELECT convert_from(id_hash, 'UTF8') FROM ${this.#table} WHERE ${OF_GROUP} ORDER BY expires_at`;
    const known = (await database.query(read, list)).flat();
    if (incarnation !== undefined && !known.includes(incarnation)) {
      // The rows of 0.1.0 name no incarnation, so they must go. Once another instance has seen to that, the rows are new ones.
      const entered = `SELECT FROM ${this.#table} WHERE namespace = $1 AND group_name = $3 AND id_hash = $4`;
      await this.#deleteAll(group, `AND NOT EXISTS (${entered})`, [incarnationsOf(group), Buffer.from(incarnation)]);
      const add = `${this.#insert} VALUES ($1, $2, $3, now() + interval '1000 years') ON CONFLICT DO NOTHING`;
      await database.query(add, [...list, Buffer.from(incarnation)]);
    }
    return { group, incarnation: incarnation ?? known.at(-1) ?? "" };
  }

  async begin(owner: InboxOwner, orm: OrmAdapter | undefined): Promise<InboxTransaction> {
    const database = this.#database;
    const pool = await database.ready();
    const sql = this.#statements.get(owner) ?? new InboxSql(database, owner, this.retention, await this.#setUp());
    this.#statements.set(owner, sql);
    if (orm) return OrmTransaction.begin(orm, database, sql);
    const isolation = this.#isolations.get(owner.group) ?? {};
    this.#isolations.set(owner.group, isolation);
    return new PostgresTransaction(await checkOut(pool), sql, isolation);
  }

  sweep(): Promise<boolean> {
    return sweep(this.#database, this.#table);
  }

  async forget(group: string): Promise<void> {
    for (const name of [group, incarnationsOf(group)]) await this.#deleteAll(name);
  }

  async #deleteAll(group: string, condition = "", values: unknown[] = []): Promise<void> {
    const chosen = `${OF_GROUP} ${condition} ORDER BY id_hash`;
    let more = true;
    while (more)
      more = await deleteFirst(this.#database, this.#table, chosen, [this.#database.namespace, group, ...values]);
  }
}
