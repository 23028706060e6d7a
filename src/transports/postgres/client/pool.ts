import { unavailable } from "../../../port/errors.ts";
import { ignore } from "../../../support/async.ts";
import { after } from "../../../support/time.ts";
import { translate } from "./errors.ts";

export const QUERY_TIMEOUT = 10_000;

/** What lanebus uses of a `pg.Client`. */
export interface PostgresClient {
  // biome-ignore lint/suspicious/noExplicitAny: as in pg, so that a handler can read its own rows without a cast
  query<Row = any>(text: string, values?: unknown[]): Promise<{ rows: Row[]; rowCount: number | null }>;
}

export interface PostgresPoolClient extends PostgresClient {
  release(destroy?: boolean): void;
  on(event: "error", listener: (error: Error) => void): unknown;
  off(event: "error", listener: (error: Error) => void): unknown;
}

/** What lanebus uses of a `pg.Pool`. */
export interface PostgresPool {
  connect(): Promise<PostgresPoolClient>;
  on(event: "error", listener: (error: Error) => void): unknown;
  on(event: "acquire", listener: (client: PostgresPoolClient) => void): unknown;
}

const guarded = new WeakSet<object>();

/**
 * A connection that drops emits an error, on the pool if it is idle and on the client if it is lent. With no listener,
 * that ends the process. These stay for good, since connections that a bus opened outlive it.
 */
export function guard(pool: PostgresPool): void {
  if (guarded.has(pool)) return;
  guarded.add(pool);
  pool.on("error", ignore);
  pool.on("acquire", (client) => {
    client.off("error", ignore);
    client.on("error", ignore);
  });
}

/** A row's columns in order, each as PostgreSQL prints it. */
export type TextRow = readonly (string | null)[];

const AS_TEXT = { getTypeParser: () => (text: string) => text };

/** The rows of each statement. Applications change pg's type parsers, so this goes round them. */
export async function queryEach(client: PostgresClient, text: string, values?: unknown[]): Promise<TextRow[][]> {
  const config = { text, values, rowMode: "array", types: AS_TEXT };
  return [await client.query<TextRow>(config as never)].flat().map(({ rows }) => rows);
}

/** Of several statements, the last answers. */
export async function queryText<Row extends TextRow = string[]>(
  client: PostgresClient,
  text: string,
  values?: unknown[],
): Promise<Row[]> {
  return ((await queryEach(client, text, values)).at(-1) ?? []) as Row[];
}

/**
 * Lends a client of a guarded pool to `work`, and translates its errors. pg waits for ever on a silent server, so this
 * rejects after `timeout` ms, the wait for the client included. A client whose work failed is closed, which ends any
 * open transaction.
 */
export function withClient<T>(
  pool: PostgresPool,
  timeout: number,
  work: (client: PostgresClient) => Promise<T>,
): Promise<T> {
  return new Promise((resolve, reject) => {
    let lent: PostgresPoolClient | undefined;
    let failed = false;
    const fail = (error: unknown): void => {
      cancel();
      failed = true;
      lent?.release(true);
      lent = undefined;
      reject(translate(error));
    };
    const cancel = after(timeout, () => {
      fail(unavailable(`PostgreSQL ${lent ? "did not answer" : "gave no connection"} within ${timeout} ms`));
    });
    const use = async (client: PostgresPoolClient): Promise<void> => {
      if (failed) return client.release();
      lent = client;
      const result = await work(client);
      if (failed) return;
      cancel();
      lent = undefined;
      client.release();
      resolve(result);
    };
    pool.connect().then(use).catch(fail);
  });
}

/** Anything else is no row's id, and would be an error as a `bigint`. */
export function isRowId(text: string): boolean {
  return /^\d{1,18}$/.test(text);
}
