import { createHash } from "node:crypto";
import type { Capacity, InboxTable, Receipt } from "../../../store/port.ts";
import { ignore } from "../../../support/async.ts";
import { endsWithin } from "../../../support/time.ts";
import { unavailable } from "../../../transport/errors.ts";
import { translate } from "../errors.ts";
import type { PostgresPool, PostgresPoolClient } from "../pool.ts";
import { type Database, QUERY_TIMEOUT } from "./database.ts";
import { millisecondsLiteral, textLiteral } from "./literals.ts";
import { PostgresReceipt } from "./receipt.ts";

/** pg's default. */
const DEFAULT_POOL_SIZE = 10;
const IDS_PER_DELETE = 5000;

async function checkOut(pool: PostgresPool): Promise<PostgresPoolClient> {
  const connecting = pool.connect();
  if (await endsWithin(QUERY_TIMEOUT, connecting)) return connecting.catch((error) => Promise.reject(translate(error)));
  connecting.then((client) => client.release(), ignore);
  throw unavailable(`PostgreSQL gave no connection within ${QUERY_TIMEOUT} ms`);
}

export class PostgresInbox implements InboxTable {
  readonly retention: number;
  readonly #database: Database;
  readonly #table: string;

  constructor(database: Database, retention: number) {
    this.retention = retention;
    this.#database = database;
    this.#table = `${database.schema}.inbox`;
  }

  async capacity(): Promise<Capacity> {
    const pool = await this.#database.ready();
    return { pool, connections: pool.options?.max ?? DEFAULT_POOL_SIZE };
  }

  async begin(group: string, ids: readonly string[], signal: AbortSignal): Promise<Receipt | undefined> {
    const idsByHash = new Map(ids.map((id) => [createHash("sha256").update(id).digest("hex"), id]));
    const owner = `${textLiteral(this.#database.namespace)}, ${textLiteral(group)}`;
    const expiry = this.retention === Infinity ? "'infinity'" : `now() + ${millisecondsLiteral(this.retention)}`;
    // Sorted, so that two batches with ids in common cannot deadlock.
    const rows = [...idsByHash.keys()].sort().map((hash) => `(${owner}, decode('${hash}', 'hex'), ${expiry})`);
    const record = `INSERT INTO ${this.#table} (namespace, group_name, id_hash, expires_at) VALUES ${rows.join(", ")}
      ON CONFLICT DO NOTHING RETURNING txid_current()::text AS transaction, encode(id_hash, 'hex') AS hash`;
    const receipt = new PostgresReceipt(await checkOut(await this.#database.ready()), signal);
    let isNew = false;
    try {
      isNew = await receipt.begin(record, idsByHash);
      return isNew ? receipt : undefined;
    } finally {
      if (!isNew) await receipt.discard();
    }
  }

  sweep(): Promise<boolean> {
    return this.#deleteSome("expires_at < now() ORDER BY expires_at", []);
  }

  async forget(group: string): Promise<void> {
    let more = true;
    while (more) more = await this.#deleteSome("namespace = $1 AND group_name = $2", [this.#database.namespace, group]);
  }

  async #deleteSome(chosen: string, values: unknown[]): Promise<boolean> {
    const text = `
      WITH gone AS (
        DELETE FROM ${this.#table} WHERE ctid = ANY(ARRAY(
          SELECT ctid FROM ${this.#table} WHERE ${chosen} LIMIT ${IDS_PER_DELETE} FOR UPDATE SKIP LOCKED
        )) RETURNING 1
      ) SELECT count(*) FROM gone`;
    return Number((await this.#database.query(text, values))[0]?.[0]) === IDS_PER_DELETE;
  }
}
