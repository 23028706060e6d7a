import type { LanebusError } from "../../../errors.ts";
import { unavailable } from "../../../port/errors.ts";
import type { EventIdentity, HandlerTransaction, InboxTransaction } from "../../../port/store.ts";
import { ignore } from "../../../support/async.ts";
import { after, afterUnref, type Cancel } from "../../../support/time.ts";
import { transactionOver } from "../../../support/transaction-over.ts";
import { translate } from "../client/errors.ts";
import { type PostgresPoolClient, QUERY_TIMEOUT } from "../client/pool.ts";
import { Conflicts } from "./conflicts.ts";
import { explainFailedCommit } from "./inbox-errors.ts";
import { BEGIN_TIMEOUT, CLOSE_GUARD, HEARTBEAT_INTERVAL, type InboxSql } from "./inbox-sql.ts";
import { isStricter, Nesting, type QueryFn } from "./nesting.ts";

/** The strictest isolation level that a group's handlers have asked for. Its transactions share this. */
export interface Isolation {
  level?: string;
}

interface Answered {
  readonly rows: readonly { answer: string; level: string }[];
}

/** One handler's transaction, on a client that this gives back. */
export class PostgresTransaction implements InboxTransaction {
  readonly tx: HandlerTransaction;
  readonly client: HandlerTransaction;
  readonly #sql: InboxSql;
  readonly #client: PostgresPoolClient;
  readonly #nesting: Nesting;
  readonly #isolation: Isolation;
  readonly #conflicts = new Conflicts();
  #inUse = true;
  #released = false;
  #loss: unknown;
  #cancelHeartbeat: Cancel | undefined;

  constructor(client: PostgresPoolClient, sql: InboxSql, isolation: Isolation) {
    this.#sql = sql;
    this.#isolation = isolation;
    this.#client = client;
    this.#nesting = new Nesting(client.query.bind(client) as QueryFn);
    this.tx = this.#lend(this.#query);
    this.client = this.#lend((...args) => this.#conflicts.watch(this.#query(...args) as Promise<unknown>));
    client.on("error", this.#lost);
  }

  get mustRestart(): boolean {
    return this.#nesting.wantedLevel !== undefined || this.#conflicts.hasOccurred;
  }

  async record(events: readonly EventIdentity[]): Promise<ReadonlySet<number>> {
    const { call, newOnes } = this.#sql.record(events);
    const select = `SELECT ${call} AS answer, current_setting('transaction_isolation') AS level`;
    const isFirst = this.#nesting.level === undefined;
    const begin = this.#isolation.level ? `BEGIN ISOLATION LEVEL ${this.#isolation.level}` : "BEGIN";
    const results = await this.#run(isFirst ? [begin, ...this.#sql.setUp, select].join("; ") : select, BEGIN_TIMEOUT);
    const row = ((Array.isArray(results) ? results.at(-1) : results) as Answered).rows[0];
    this.#nesting.level = row?.level;
    if (isFirst) this.#scheduleHeartbeat();
    return newOnes(row?.answer);
  }

  abort(reason: unknown): void {
    this.#lost(reason);
  }

  async commit(): Promise<void> {
    this.#endUse();
    if (this.#nesting.misuse) throw this.#nesting.misuse;
    try {
      await this.#conflicts.watch(this.#run(`${CLOSE_GUARD}; COMMIT`, BEGIN_TIMEOUT));
    } catch (error) {
      throw explainFailedCommit(error as LanebusError);
    }
    this.#release(false);
  }

  async discard(): Promise<void> {
    this.#endUse();
    if (this.#released) return;
    await this.#run("ROLLBACK", QUERY_TIMEOUT).then(
      () => this.#release(false),
      () => this.#release(true),
    );
  }

  /** The client itself, as query builders expect, but it cannot end or outlive the transaction, or be given back. */
  #lend(query: QueryFn): HandlerTransaction {
    return new Proxy(this.#client, {
      get: (target, name) => (name === "query" ? query : name === "release" ? ignore : Reflect.get(target, name)),
    });
  }

  readonly #query: QueryFn = (...args) => {
    if (this.#inUse) return this.#nesting.query(...args);
    const callback = args.at(-1);
    const error = this.#loss === undefined ? transactionOver() : translate(this.#loss);
    return typeof callback === "function" ? process.nextTick(callback, error) : Promise.reject(error);
  };

  async #run(text: string, timeout: number): Promise<unknown> {
    const cancel = after(timeout, () => this.#lost(unavailable(`PostgreSQL did not answer within ${timeout} ms`)));
    try {
      if (this.#released) throw this.#loss;
      return await this.#client.query(text);
    } catch (error) {
      throw translate(this.#loss ?? error);
    } finally {
      cancel();
    }
  }

  #scheduleHeartbeat(): void {
    if (!this.#inUse) return;
    const again = (): void => this.#scheduleHeartbeat();
    this.#cancelHeartbeat = afterUnref(HEARTBEAT_INTERVAL, () => void this.#client.query("SELECT").then(again, again));
  }

  #endUse(): void {
    const { wantedLevel } = this.#nesting;
    if (wantedLevel && isStricter(wantedLevel, this.#isolation.level)) this.#isolation.level = wantedLevel;
    this.#inUse = false;
    this.#cancelHeartbeat?.();
  }

  /** Closing the connection ends the transaction, even in the middle of a statement. */
  #release(destroy: boolean): void {
    if (this.#released) return;
    this.#released = true;
    this.#endUse();
    if (!destroy) this.#client.off("error", this.#lost);
    this.#client.release(destroy);
  }

  readonly #lost = (reason: unknown): void => {
    this.#loss ??= reason;
    this.#release(true);
  };
}
