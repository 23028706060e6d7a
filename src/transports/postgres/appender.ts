import type { Outgoing } from "../../transport/port.ts";
import { appendArguments } from "./append.ts";
import { type Database, QUERY_TIMEOUT } from "./database.ts";
import { sqlStateOf } from "./errors.ts";

/** How long a first try may take to reach the server. Appends wait for as long after one goes unanswered. */
const FIRST_ALLOWANCE = 2000;
/** The SQLSTATE of an append that is past its deadline. */
const QUERY_CANCELED = "57014";

/**
 * Stores batches. One that went unanswered may still be on its way, and must not land behind its key's later events.
 * The server refuses it after its deadline, so no other is sent until then.
 */
export class Appender {
  readonly #database: Database;
  readonly #now: () => number;
  /** The latest deadline of an unanswered append, until the server is known to have passed it. */
  #doubtUntil = 0;

  /** `now` is the server's time. */
  constructor(database: Database, now: () => number) {
    this.#database = database;
    this.#now = now;
  }

  async append(batch: readonly Outgoing[]): Promise<void> {
    try {
      await this.#send(batch, FIRST_ALLOWANCE);
    } catch (error) {
      if (sqlStateOf(error) !== QUERY_CANCELED) throw error;
      await this.#send(batch, QUERY_TIMEOUT);
    }
  }

  async #send(batch: readonly Outgoing[], allowance: number): Promise<void> {
    const database = this.#database;
    while (this.#doubtUntil > 0) await this.#outwaitDoubt();
    if (database.outage) throw database.outage;
    const text = `SELECT ${database.schema}.append($1, $2, $3, $4, $5, $6, $7, $8, $9)`;
    const deadline = Math.min(this.#now() + allowance, ...batch.map((event) => event.deadline ?? Infinity));
    try {
      await database.query(text, [...appendArguments(batch), deadline]);
    } catch (error) {
      // A pooler gives a SQLSTATE of class 08 when it has lost the server's answer.
      if ((sqlStateOf(error) ?? "08").startsWith("08")) this.#doubtUntil = Math.max(this.#doubtUntil, deadline);
      throw error;
    }
  }

  /** By the server's own clock, which a slow link makes hard to know here. */
  async #outwaitDoubt(): Promise<void> {
    const until = this.#doubtUntil;
    const wait = Math.min(until - this.#now(), QUERY_TIMEOUT);
    const text = `SELECT $1::text, pg_sleep(least($2 - date_part('epoch', clock_timestamp()), ${QUERY_TIMEOUT / 1000}))`;
    await this.#database.query(text, [until / 1000], QUERY_TIMEOUT + Math.max(0, wait));
    if (this.#doubtUntil === until) this.#doubtUntil = 0;
  }
}
