import { hasCode, LanebusError } from "../../../errors.ts";
import { unavailable } from "../../../port/errors.ts";
import type { EventIdentity, InboxTransaction, OrmAdapter, Transaction } from "../../../port/store.ts";
import { ignore } from "../../../support/async.ts";
import { type HeldOpen, holdOpen } from "../../../support/hold-open.ts";
import { afterUnref, type Cancel, endsWithin } from "../../../support/time.ts";
import { transactionOver } from "../../../support/transaction-over.ts";
import { translate } from "../client/errors.ts";
import { QUERY_TIMEOUT } from "../client/pool.ts";
import { Conflicts } from "./conflicts.ts";
import type { StoreDatabase } from "./database.ts";
import { explainFailedCommit, rolledBackAtCommit } from "./inbox-errors.ts";
import { BEGIN_TIMEOUT, CLOSE_GUARD, HEARTBEAT_INTERVAL, type InboxSql } from "./inbox-sql.ts";

/** By its transaction, not its process, so that a cancel which comes late finds nothing. */
const CANCEL = `SELECT pg_cancel_backend(pid) FROM pg_stat_activity
  WHERE backend_xid::text = ($1::bigint % 4294967296)::text`;
const REFUSE_THE_REST = "DO $$ BEGIN RAISE 'The handler was aborted, and its transaction rolled back'; END $$";

type Held = HeldOpen<[tx: unknown, client: Transaction]>;

/** An ORM takes one at a time. */
function asOneStatement(statements: readonly string[]): string {
  return `DO $$ BEGIN ${statements.map((text) => `EXECUTE $s$${text}$s$;`).join(" ")} END $$`;
}

async function answerOf<T>(work: PromiseLike<T>, timeout = BEGIN_TIMEOUT): Promise<T> {
  const answer = Promise.resolve(work);
  if (await endsWithin(timeout, answer)) return answer.catch((error) => Promise.reject(translate(error)));
  throw unavailable(`The ORM gave no connection, or PostgreSQL no answer, within ${timeout} ms`);
}

/** One handler's transaction, which an ORM begins and ends on a connection of its own. */
export class OrmTransaction implements InboxTransaction {
  readonly tx: unknown;
  readonly client: Transaction;
  readonly #conflicts = new Conflicts();
  readonly #held: Held;
  readonly #database: StoreDatabase;
  readonly #sql: InboxSql;
  #id: string | undefined;
  #inUse = true;
  #ended = false;
  #aborting: Promise<void> | undefined;
  #cancelHeartbeat: Cancel | undefined;

  private constructor(held: Held, database: StoreDatabase, sql: InboxSql) {
    this.#held = held;
    this.#database = database;
    this.#sql = sql;
    this.tx = held.args[0];
    this.client = {
      query: (text) =>
        this.#inUse ? this.#conflicts.watch(held.args[1].query(text)) : Promise.reject(transactionOver()),
    };
  }

  static async begin(orm: OrmAdapter, database: StoreDatabase, sql: InboxSql): Promise<OrmTransaction> {
    const holding = holdOpen(orm.transaction.bind(orm));
    try {
      return new OrmTransaction(await answerOf(holding), database, sql);
    } catch (error) {
      holding.then((held) => held.end(transactionOver())).catch(ignore);
      throw error;
    }
  }

  get mustRestart(): boolean {
    return this.#conflicts.hasOccurred;
  }

  async record(events: readonly EventIdentity[]): Promise<ReadonlySet<number>> {
    const { call, newOnes } = this.#sql.record(events);
    const isFirst = this.#id === undefined;
    if (isFirst) await answerOf(this.client.query(asOneStatement(this.#sql.setUp)));
    const text = `SELECT txid_current()::text AS id, ${call} AS answer`;
    const { rows } = await answerOf(this.client.query(text)).catch((cause) => {
      if (!hasCode(cause, "RESOURCE_LOST")) throw cause;
      const message = `The ORM's database has no inbox in schema ${this.#database.schema}. Give the store and the ORM one database.`;
      throw new LanebusError("INVALID_OPTION", message, { cause });
    });
    const [row] = rows as { id: string; answer: string }[];
    this.#id = row?.id;
    if (isFirst) this.#scheduleHeartbeat();
    return newOnes(row?.answer);
  }

  abort(): void {
    if (this.#inUse) this.#aborting = this.#abort();
  }

  async commit(): Promise<void> {
    const closed = this.client.query(CLOSE_GUARD);
    this.#endUse();
    try {
      await answerOf(closed);
      this.#ended = true;
      await answerOf(this.#conflicts.watch(this.#held.end()));
    } catch (error) {
      throw explainFailedCommit(error as LanebusError);
    }
    // A statement that nobody awaited can fail between those two, and COMMIT then succeeds, having saved nothing.
    const [status] = (await this.#database.query("SELECT txid_status($1)", [this.#id])).flat();
    if (status !== "committed") throw rolledBackAtCommit();
  }

  async discard(): Promise<void> {
    this.#endUse();
    if (this.#ended) return;
    this.#ended = true;
    const rolledBack = Promise.resolve(this.#aborting).then(() => this.#held.end(transactionOver()));
    await endsWithin(QUERY_TIMEOUT, rolledBack);
  }

  /**
   * Frees the locks, but keeps the connection until `discard`, in a transaction that refuses every statement. One that
   * the ORM has already accepted could otherwise follow the ROLLBACK, and commit by itself.
   */
  async #abort(): Promise<void> {
    this.#endUse();
    if (this.#id !== undefined) await this.#database.query(CANCEL, [this.#id]).catch(ignore);
    for (const text of ["ROLLBACK AND CHAIN", REFUSE_THE_REST])
      await this.#held.args[1].query(text).then(ignore, ignore);
  }

  #scheduleHeartbeat(): void {
    if (!this.#inUse) return;
    const again = (): void => this.#scheduleHeartbeat();
    this.#cancelHeartbeat = afterUnref(HEARTBEAT_INTERVAL, () => void this.client.query("SELECT 1").then(again, again));
  }

  #endUse(): void {
    this.#inUse = false;
    this.#cancelHeartbeat?.();
  }
}
