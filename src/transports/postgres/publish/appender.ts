import { createHash } from "node:crypto";
import { routeOf } from "../../../port/driver.ts";
import type { Outgoing } from "../../../port/transport.ts";
import type { Database } from "../client/database.ts";
import { sqlStateOf } from "../client/errors.ts";
import { QUERY_TIMEOUT } from "../client/pool.ts";
import { appendArguments } from "./arguments.ts";

/** How long a first try may take to reach the server. Appends wait for as long after one goes unanswered. */
const FIRST_ALLOWANCE = 2000;
/** The SQLSTATE of an append that is past its deadline. */
const QUERY_CANCELED = "57014";
/** Allows for the error in what is known of the server's time. */
const CLOCK_MARGIN = 1000;

/**
 * Stores batches. One that went unanswered may still be on its way, and must not land behind its key's later events.
 * The server refuses it after its deadline, so no other is sent until then. If it was stored after all, its events are
 * not stored again.
 */
export class Appender {
  readonly #database: Database;
  readonly #now: () => number;
  /** The latest deadline of an unanswered append, until the server is known to have passed it. */
  #doubtUntil = 0;
  /** The times between which each unanswered publish may have been stored. */
  readonly #unanswered = new WeakMap<Outgoing, readonly [from: number, until: number]>();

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

  async #send(events: readonly Outgoing[], allowance: number): Promise<void> {
    const database = this.#database;
    while (this.#doubtUntil > 0) await this.#outwaitDoubt();
    if (database.outage) throw database.outage;
    const batch = events.some((event) => this.#unanswered.has(event)) ? await this.#notStored(events) : events;
    if (batch.length === 0) return;
    const sentAt = this.#now();
    const text = `SELECT ${database.schema}.append($1, $2, $3, $4, $5, $6, $7, $8, $9)`;
    const deadline = Math.min(sentAt + allowance, ...batch.map((event) => event.deadline ?? Infinity));
    try {
      await database.query(text, [...appendArguments(batch), deadline]);
    } catch (error) {
      // A pooler gives a SQLSTATE of class 08 when it has lost the server's answer.
      if (!(sqlStateOf(error) ?? "08").startsWith("08")) throw error;
      this.#doubtUntil = Math.max(this.#doubtUntil, deadline);
      // A retry or a replay has a note, and its body is no proof, since an earlier one has the same.
      for (const event of batch) {
        if (event.note === undefined) this.#unanswered.set(event, [sentAt - CLOCK_MARGIN, deadline]);
      }
      throw error;
    }
  }

  /** A body holds its event's id and time, so a row with the same one, address and due time is that event. */
  async #notStored(events: readonly Outgoing[]): Promise<Outgoing[]> {
    const { schema } = this.#database;
    const sought = events.flatMap((event, index) => {
      const [from, until] = this.#unanswered.get(event) ?? [];
      if (from === undefined || until === undefined) return [];
      const { partition, to: recipient, delay = 0, body } = event;
      const hash = createHash("sha256").update(body).digest("hex");
      return {
        index,
        route: routeOf(partition),
        recipient,
        hash,
        sent: from,
        first: from + delay,
        last: until + delay,
      };
    });
    const routes = [...new Set(sought.map(({ route }) => route))];
    // An append that met its deadline may not have committed yet, and holds this lock until it has.
    await this.#database.query(`SELECT ${schema}.begin_append($1, $2)`, [routes]);
    const text = `SELECT index
      FROM json_to_recordset($2) AS s (index integer, route integer, recipient text, hash text, first float8, last float8)
      JOIN (
        SELECT route, recipient, due_at, body FROM ${schema}.events
        WHERE namespace = $1 AND route = ANY ($3) AND position > $4
        UNION ALL SELECT route, recipient, due_at, body FROM ${schema}.delayed WHERE namespace = $1
      ) e ON e.route = s.route AND e.recipient IS NOT DISTINCT FROM s.recipient AND encode(sha256(body), 'hex') = hash
        AND due_at BETWEEN to_timestamp(first / 1000) AND to_timestamp(last / 1000)
      WHERE due_at BETWEEN to_timestamp($5) AND to_timestamp($6)`;
    const least = (field: "sent" | "first"): number => Math.min(...sought.map((each) => each[field]));
    const due = [least("first") / 1000, Math.max(...sought.map(({ last }) => last)) / 1000];
    const values = [JSON.stringify(sought), routes, Math.floor(least("sent") * 1000), ...due];
    const stored = new Set((await this.#database.query(text, values)).map(([index]) => Number(index)));
    return events.filter((_, index) => !stored.has(index));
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
