import { hasCode, LanebusError } from "../../../errors.ts";
import type { NewOutboxRow, Reservation, Transaction } from "../../../port/store.ts";
import { ignore } from "../../../support/async.ts";
import { invalidOption } from "../../../support/options.ts";
import { sqlStateOf, translate } from "../client/errors.ts";
import { isPgClient } from "../client/internals.ts";
import { printMigrations } from "../storage/migrate.ts";
import type { StoreDatabase } from "./database.ts";
import { claimsAsJson, readClaims } from "./dedupe.ts";
import { bytesLiteral, millisecondsLiteral, namesLiteral, textLiteral } from "./literals.ts";
import { STORE_MIGRATIONS } from "./migrations.ts";

const ROW_COLUMNS = "type, key, recipient, token, body, delayed, due_at";

/**
 * A statement that is its own transaction starts when that does. This holds for a query with no parameters, which is
 * one message; that also leaves a query builder nothing to translate.
 */
const IN_TRANSACTION = "statement_timestamp() <> transaction_timestamp()";

/** An adapter may send a statement as several messages, as Prisma does. Only a transaction keeps a local setting. */
const MARK = "SELECT set_config('lanebus.in_transaction', 'yes', true)";
const IS_MARKED = "current_setting('lanebus.in_transaction', true) = 'yes'";

const TABLE_POLL_SECONDS = 0.02;
const POLLS_WHILE_MIGRATING = 500;
const POLLS_WHILE_EXHAUSTED = 25;

function rowValues({ type, key, to, token, body, delay }: NewOutboxRow): string {
  const due = `clock_timestamp() + ${millisecondsLiteral(delay ?? 0)}`;
  const values = [textLiteral(type), bytesLiteral(key), textLiteral(to), textLiteral(token), bytesLiteral(body)];
  return [...values, delay !== undefined, due].join(", ");
}

/** The statements that run in a caller's transaction. */
export class OutboxWriter {
  readonly #database: StoreDatabase;
  readonly #table: string;

  constructor(database: StoreDatabase) {
    this.#database = database;
    this.#table = `${database.schema}.outbox`;
  }

  async write(tx: Transaction, targets: readonly string[], row: NewOutboxRow): Promise<void> {
    await this.#insert(tx, targets, ROW_COLUMNS, rowValues(row), this.#table);
  }

  async reserve(tx: Transaction, targets: readonly string[]): Promise<Reservation> {
    const ids = await this.#insert(tx, targets, "body", "NULL", `${this.#database.schema}.dedupes`);
    // No other transaction ever sees these rows, so a statement that comes too late finds nothing.
    const reserved = `WHERE id IN (${ids.join(", ")}) RETURNING id`;
    return {
      fill: async (row) => {
        const text = `UPDATE ${this.#table} SET (${ROW_COLUMNS}) = (${rowValues(row)}) ${reserved}`;
        if ((await run(tx, text)).length > 0) return;
        throw endedEarly();
      },
      // After the transaction, a claim would commit by itself, and its event would never go out.
      dedupe: async (claim) => {
        const { schema, namespace } = this.#database;
        const call = `${schema}.dedupe_claim(${textLiteral(namespace)}, ${textLiteral(claimsAsJson([claim]))}::jsonb)`;
        const [row] = await run(tx, `SELECT ${call} AS answer FROM ${this.#table} WHERE id = ${ids[0]}`);
        if (!row) throw endedEarly();
        const [result] = readClaims((row as { answer: string }).answer);
        return result && "firstId" in result ? result.firstId : undefined;
      },
      cancel: () => run(tx, `DELETE FROM ${this.#table} ${reserved}`).then(ignore, ignore),
    };
  }

  /** `needed` is the latest table that the publish may use. */
  async #insert(
    tx: Transaction,
    targets: readonly string[],
    columns: string,
    values: string,
    needed: string,
  ): Promise<bigint[]> {
    if ("totalCount" in tx && "connect" in tx) {
      throw invalidOption(`"tx" is a pool, which is no transaction. Pass the client on which you ran BEGIN.`);
    }
    const { namespace, isReady, fault } = this.#database;
    if (hasCode(fault, "NEWER_FORMAT")) throw fault;
    const isAdapter = !isPgClient(tx);
    const text = `INSERT INTO ${this.#table} (namespace, target, ${columns})
      SELECT ${textLiteral(namespace)}, target, ${values} FROM unnest(${namesLiteral(targets)}) target
      WHERE ${isAdapter ? IS_MARKED : IN_TRANSACTION} RETURNING id::text`;
    const sent = [isReady || this.#awaitTables(tx, needed), isAdapter && run(tx, MARK), run(tx, text)] as const;
    let [, , rows] = await Promise.all(sent).catch((error) => {
      if (!hasCode(error, "RESOURCE_LOST")) throw error;
      const message = `The database of "tx" has no table ${this.#table}. Use a client of the store's database.`;
      throw this.#database.fault ?? new LanebusError("INVALID_OPTION", message, { cause: error });
    });
    // An adapter need not keep the order of statements that it is given at once.
    if (isAdapter && rows.length === 0) rows = await run(tx, text);
    if (rows.length > 0) return rows.map((row) => BigInt((row as { id: string }).id));
    throw invalidOption(
      `"tx" is not in a transaction, so nothing was written. Run BEGIN on it first, and await publish() before COMMIT.`,
    );
  }

  /**
   * The first publish cannot wait here for the migrations, or a COMMIT could pass it, so it waits in the database. If
   * callers hold the whole pool, nothing else can create the tables, and then their transaction does.
   */
  async #awaitTables(tx: Transaction, table: string): Promise<void> {
    const database = this.#database;
    const [polls, lastResort] = database.isPoolExhausted
      ? [POLLS_WHILE_EXHAUSTED, `EXECUTE $script$ ${printMigrations(database.schemaName, STORE_MIGRATIONS)} $script$`]
      : [POLLS_WHILE_MIGRATING, `PERFORM FROM ${table} LIMIT 0`];
    database.ready().catch(ignore);
    const text = `DO $wait$ BEGIN
      FOR poll IN 1..${polls} LOOP
        BEGIN
          PERFORM FROM ${table} LIMIT 0;
          RETURN;
        EXCEPTION WHEN undefined_table THEN
          PERFORM pg_sleep(${TABLE_POLL_SECONDS});
        END;
      END LOOP;
      ${lastResort};
    END $wait$`;
    await run(tx, text);
  }
}

function endedEarly(): LanebusError {
  return new LanebusError(
    "INVALID_STATE",
    "The transaction ended before the event was written, and was rolled back. Await publish() before COMMIT.",
  );
}

async function run(tx: Transaction, text: string): Promise<readonly unknown[]> {
  let rows: unknown;
  try {
    rows = (await tx.query(text))?.rows;
  } catch (error) {
    if (sqlStateOf(error) !== "25P02") throw translate(error);
    const message = "An earlier statement of the transaction failed, so the event was not written. Roll it back.";
    throw new LanebusError("INVALID_STATE", message, { cause: error });
  }
  if (Array.isArray(rows)) return rows;
  throw invalidOption(
    `The query() of "tx" must resolve to { rows }, as pg's does. Roll the transaction back. An ORM's client needs its adapter from lanebus/orm.`,
  );
}
