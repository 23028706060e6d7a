import { LanebusError } from "../../../errors.ts";
import { unavailable } from "../../../port/errors.ts";
import type { HandlerTransaction, InboxTransaction } from "../../../port/store.ts";
import { ignore } from "../../../support/async.ts";
import { after, afterUnref, type Cancel } from "../../../support/time.ts";
import { sqlStateOf, translate } from "../client/errors.ts";
import { type PostgresPoolClient, QUERY_TIMEOUT } from "../client/pool.ts";
import { isStricter, Nesting, type QueryFn } from "./nesting.ts";

/** The database ends the transaction of a process that is frozen or cut off, so that its successor gets the locks. */
const SILENCE_LIMIT = 10_000;
const HEARTBEAT_INTERVAL = 2000;
/** Long enough to outwait a silent predecessor. */
const BEGIN_TIMEOUT = 3 * SILENCE_LIMIT;

/**
 * A server that waits for a lock does not otherwise see that its client has gone. The setting is unknown before
 * PostgreSQL 14, and refused on Windows.
 */
const WATCH_CLIENT = `DO $$ BEGIN
  SET LOCAL client_connection_check_interval = 1000;
EXCEPTION WHEN undefined_object OR invalid_parameter_value THEN
END $$`;

/**
 * A commit runs every held cursor that is still open, and this one fails, having no such setting to read. So whatever
 * way a statement finds to the connection, only the commit that closes it first can succeed.
 */
const GUARD = "lanebus_guard";
const OPEN_GUARD = `DECLARE ${GUARD} CURSOR WITH HOLD FOR SELECT current_setting('only the inbox may commit ctx.tx')`;

const SET_UP = `SET LOCAL idle_in_transaction_session_timeout = ${SILENCE_LIMIT}; ${WATCH_CLIENT}; ${OPEN_GUARD}`;

const SAVED_NOTHING = "so the inbox did not commit it";

function transactionOver(): LanebusError {
  return new LanebusError(
    "INVALID_STATE",
    "The handler's transaction is over. Await each use of ctx.tx in the handler.",
  );
}

/** The strictest isolation level that a group's handlers have asked for. Its transactions share this. */
export interface Isolation {
  level?: string;
}

/** One handler's transaction, on a client that this gives back. */
export class PostgresTransaction implements InboxTransaction {
  readonly recorded: Set<number> = new Set();
  readonly tx: HandlerTransaction;
  readonly #signal: AbortSignal;
  readonly #client: PostgresPoolClient;
  readonly #nesting: Nesting;
  readonly #isolation: Isolation;
  #inUse = true;
  #released = false;
  #loss: unknown;
  #cancelHeartbeat: Cancel | undefined;

  constructor(client: PostgresPoolClient, isolation: Isolation, signal: AbortSignal) {
    this.#isolation = isolation;
    this.#client = client;
    this.#signal = signal;
    this.#nesting = new Nesting(client.query.bind(client) as QueryFn);
    this.tx = this.#lend(client);
    client.on("error", this.#lost);
    signal.addEventListener("abort", this.#aborted);
    if (signal.aborted) this.#aborted();
  }

  get mustRestart(): boolean {
    return this.#nesting.wantedLevel !== undefined;
  }

  /** Each of `records` returns the `key` of the events that it finds new, until all are, and the isolation `level`. */
  async begin(records: readonly [string, ...string[]], indexByKey: ReadonlyMap<string, number>): Promise<void> {
    const begin = this.#isolation.level ? `BEGIN ISOLATION LEVEL ${this.#isolation.level}` : "BEGIN";
    for (const text of records.with(0, `${begin}; ${SET_UP}; ${records[0]}`)) {
      const results = [await this.#run(text, BEGIN_TIMEOUT)].flat() as { rows: { key: string; level: string }[] }[];
      for (const { key, level } of results.at(-1)?.rows ?? []) {
        this.recorded.add(indexByKey.get(key) as number);
        this.#nesting.level = level;
      }
      if (this.recorded.size === indexByKey.size) break;
    }
    this.#scheduleHeartbeat();
  }

  async commit(): Promise<void> {
    this.#endUse();
    if (this.#nesting.misuse) throw this.#nesting.misuse;
    try {
      // COMMIT alone succeeds after a failed statement, or a ROLLBACK, having saved nothing.
      await this.#run(`CLOSE ${GUARD}; COMMIT`, BEGIN_TIMEOUT);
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
  #lend(client: PostgresPoolClient): HandlerTransaction {
    const query = (...args: Parameters<PostgresPoolClient["query"]>): unknown => {
      if (this.#inUse) return this.#nesting.query(...args);
      const callback: unknown = args.at(-1);
      const error = this.#loss === undefined ? transactionOver() : translate(this.#loss);
      return typeof callback === "function" ? process.nextTick(callback, error) : Promise.reject(error);
    };
    return new Proxy(client, {
      get: (target, name) => (name === "query" ? query : name === "release" ? ignore : Reflect.get(target, name)),
    });
  }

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
    this.#signal.removeEventListener("abort", this.#aborted);
    if (!destroy) this.#client.off("error", this.#lost);
    this.#client.release(destroy);
  }

  readonly #lost = (reason: unknown): void => {
    this.#loss ??= reason;
    this.#release(true);
  };

  readonly #aborted = (): void => this.#lost(this.#signal.reason);
}

function explainFailedCommit(cause: LanebusError): unknown {
  const misuse = (message: string): LanebusError => new LanebusError("INVALID_STATE", message, { cause });
  const state = sqlStateOf(cause);
  if (state === "25P02") {
    return misuse(
      `A statement on ctx.tx failed and the handler went on, ${SAVED_NOTHING}. Let the error through, or use a savepoint.`,
    );
  }
  if (state === "34000") {
    return misuse(`The handler ended ctx.tx itself, ${SAVED_NOTHING}. Use only its query(), and no CLOSE ALL.`);
  }
  // A deferred constraint is the handler's own failure, for `retry.when` to judge as pg gave it.
  return cause.code === "BROKER_REFUSED" ? cause.cause : cause;
}
