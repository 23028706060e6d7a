import { createHash } from "node:crypto";
import { unavailable } from "../../../port/errors.ts";
import type { Capacity, EventIdentity, InboxOwner, InboxTable, InboxTransaction } from "../../../port/store.ts";
import { ignore } from "../../../support/async.ts";
import { endsWithin } from "../../../support/time.ts";
import { translate } from "../client/errors.ts";
import { sizeOf } from "../client/internals.ts";
import { type PostgresPool, type PostgresPoolClient, QUERY_TIMEOUT } from "../client/pool.ts";
import { OF_GROUP } from "../storage/sql/conditions.ts";
import type { StoreDatabase } from "./database.ts";
import { millisecondsLiteral, textLiteral } from "./literals.ts";
import { type Isolation, PostgresTransaction } from "./transaction.ts";

const IDS_PER_DELETE = 5000;

/** A group's incarnations are rows too, under a name that no group can have. The latest expires last, and none soon. */
const incarnationsOf = (group: string): string => `${group} incarnations`;

function sha256(text: string): string {
  return createHash("sha256").update(text).digest("hex");
}

async function checkOut(pool: PostgresPool): Promise<PostgresPoolClient> {
  const connecting = pool.connect();
  if (await endsWithin(QUERY_TIMEOUT, connecting)) return connecting.catch((error) => Promise.reject(translate(error)));
  connecting.then((client) => client.release(), ignore);
  throw unavailable(`PostgreSQL gave no connection within ${QUERY_TIMEOUT} ms`);
}

/**
 * An event has two rows. Its full key is the hash of its id, followed by that of all that identifies it. Its bare key is
 * the first half alone, which is all that 0.1.0 reads and writes. So a bare key with no full key after it is from
 * 0.1.0, and stands for every event with that id.
 */
export class PostgresInbox implements InboxTable {
  readonly retention: number;
  readonly #database: StoreDatabase;
  readonly #table: string;
  readonly #insert: string;
  readonly #isolations = new Map<string, Isolation>();

  constructor(database: StoreDatabase, retention: number) {
    this.retention = retention;
    this.#database = database;
    this.#table = `${database.schema}.inbox`;
    this.#insert = `INSERT INTO ${this.#table} (namespace, group_name, id_hash, expires_at)`;
  }

  async capacity(): Promise<Capacity> {
    const pool = await this.#database.ready();
    return { pool, connections: sizeOf(pool) };
  }

  async enter(group: string, incarnation: string | undefined): Promise<InboxOwner> {
    const database = this.#database;
    const list = [database.namespace, incarnationsOf(group)];
    const read = `SELECT convert_from(id_hash, 'UTF8') FROM ${this.#table} WHERE ${OF_GROUP} ORDER BY expires_at`;
    const known = (await database.query(read, list)).flat();
    if (incarnation !== undefined && !known.includes(incarnation)) {
      // Bare keys name no incarnation, so they must go. Once another instance has seen to that, the rows are new ones.
      const entered = `SELECT FROM ${this.#table} WHERE namespace = $1 AND group_name = $3 AND id_hash = $4`;
      await this.#deleteAll(group, `AND NOT EXISTS (${entered})`, [incarnationsOf(group), Buffer.from(incarnation)]);
      const add = `${this.#insert} VALUES ($1, $2, $3, now() + interval '1000 years') ON CONFLICT DO NOTHING`;
      await database.query(add, [...list, Buffer.from(incarnation)]);
    }
    return { group, incarnation: incarnation ?? known.at(-1) ?? "" };
  }

  async begin(
    owner: InboxOwner,
    events: readonly EventIdentity[],
    signal: AbortSignal,
  ): Promise<InboxTransaction | undefined> {
    const indexes = new Map<string, number>();
    for (const [index, { source, type, id }] of events.entries()) {
      const key = sha256(id) + sha256(JSON.stringify([owner.incarnation, source, type, id]));
      if (!indexes.has(key)) indexes.set(key, index);
    }
    const isolation = this.#isolations.get(owner.group) ?? {};
    this.#isolations.set(owner.group, isolation);
    const transaction = new PostgresTransaction(await checkOut(await this.#database.ready()), isolation, signal);
    let isNew = false;
    try {
      await transaction.begin(this.#records(owner.group, [...indexes.keys()]), indexes);
      isNew = transaction.recorded.size > 0;
      return isNew ? transaction : undefined;
    } finally {
      if (!isNew) await transaction.discard();
    }
  }

  sweep(): Promise<boolean> {
    return this.#deleteSome("expires_at < now() ORDER BY expires_at", [], "SKIP LOCKED");
  }

  async forget(group: string): Promise<void> {
    for (const name of [group, incarnationsOf(group)]) await this.#deleteAll(name);
  }

  /**
   * The first records the events whose id is new. The second, seldom needed, records those that only share an id. It is
   * a statement of its own so that it sees the rows of a transaction that the first has waited for.
   */
  #records(group: string, keys: readonly string[]): [string, string] {
    const owner = `${textLiteral(this.#database.namespace)}, ${textLiteral(group)}`;
    const expiry = this.retention === Infinity ? "'infinity'" : `now() + ${millisecondsLiteral(this.retention)}`;
    const bytes = (hex: string): string => `decode('${hex}', 'hex')`;
    // Sorted, so that two batches with ids in common cannot deadlock.
    const pairs = keys.toSorted().map((key) => [bytes(key.slice(0, 64)), bytes(key)]);
    const addBareKeys = `${this.#insert} VALUES ${pairs.map(([bare]) => `(${owner}, ${bare}, ${expiry})`).join()}
      ON CONFLICT DO NOTHING RETURNING id_hash`;
    const addFullKeys = (chosen: string): string => `${this.#insert} SELECT ${owner}, key, ${expiry}
      FROM (VALUES ${pairs.map((pair) => `(${pair.join()})`).join()}) events (bare, key) WHERE ${chosen}
      ON CONFLICT DO NOTHING RETURNING encode(id_hash, 'hex') AS key, current_setting('transaction_isolation') AS level`;
    const stored = `SELECT FROM ${this.#table} WHERE (namespace, group_name) = (${owner}) AND id_hash`;
    const hasFullKey = `EXISTS (${stored} > bare AND id_hash < bare || decode(repeat('ff', 33), 'hex'))`;
    // An expired one may have lost its full key to the sweep.
    const hasBareKey = `EXISTS (${stored} = bare AND expires_at > clock_timestamp())`;
    return [
      `WITH unseen AS (${addBareKeys}) ${addFullKeys("bare IN (TABLE unseen)")}`,
      addFullKeys(`${hasFullKey} OR NOT ${hasBareKey} ORDER BY events.key`),
    ];
  }

  async #deleteAll(group: string, condition = "", values: unknown[] = []): Promise<void> {
    const chosen = `${OF_GROUP} ${condition} ORDER BY id_hash`;
    let more = true;
    while (more) more = await this.#deleteSome(chosen, [this.#database.namespace, group, ...values]);
  }

  async #deleteSome(chosen: string, values: unknown[], ifLocked = ""): Promise<boolean> {
    const text = `
      WITH gone AS (
        DELETE FROM ${this.#table} WHERE ctid = ANY(ARRAY(
          SELECT ctid FROM ${this.#table} WHERE ${chosen} LIMIT ${IDS_PER_DELETE} FOR UPDATE ${ifLocked}
        )) RETURNING 1
      ) SELECT count(*) FROM gone`;
    return Number((await this.#database.query(text, values))[0]?.[0]) === IDS_PER_DELETE;
  }
}
