/** Every use of what pg does not document. A test fails when one of these members changes. */
import type pg from "pg";
import { isRecord } from "../../../support/options.ts";

const DEFAULT_POOL_SIZE = 10;

/** Other software's pools, which a store accepts, may lack any of these. */
type PoolInternals = Partial<Pick<pg.Pool, "options" | "ending" | "idleCount" | "totalCount">> & {
  readonly Client?: typeof pg.Client;
};

export function sizeOf(pool: object): number {
  return (pool as PoolInternals).options?.max ?? DEFAULT_POOL_SIZE;
}

export function isExhausted(pool: object): boolean {
  const { idleCount, totalCount = 0, options } = pool as PoolInternals;
  return idleCount === 0 && totalCount >= (options?.max ?? Infinity);
}

export function isEnding(pool: object): boolean {
  return (pool as PoolInternals).ending === true;
}

/** Whether `settingsOf` can read it. */
export function isPgPool(value: unknown): boolean {
  return isRecord(value) && isRecord(value.options) && typeof value.Client === "function";
}

/** What it takes to connect as the pool does. Its `Client` may be of the application's own copy of pg. */
export function settingsOf(pool: object): { config: pg.PoolConfig; Client: typeof pg.Client } {
  const { options, Client } = pool as Required<PoolInternals>;
  // pg hides the password from a spread.
  return { config: { ...options, password: options.password }, Client };
}

/** As against an adapter with the same `query`. */
export function isPgClient(client: object): boolean {
  return "getTypeParser" in client;
}

/** The process id that the server, or a pooler, gave at login. */
export function processIdOf(client: pg.Client): number | undefined {
  return (client as { processID?: number }).processID;
}

/** `end()` waits for the server, which may have gone silent. */
export function destroySocket(client: pg.Client): void {
  client.connection?.stream.destroy();
}
