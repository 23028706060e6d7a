import { busStopped, LanebusError } from "../../../errors.ts";
import { type Awaitable, ignore, isThenable, singleFlight } from "../../../support/async.ts";
import { SERIALIZATION_FAILURE, sqlStateOf, translate } from "../client/errors.ts";
import { isExhausted } from "../client/internals.ts";
import { guard, type PostgresPool, QUERY_TIMEOUT, queryText, type TextRow, withClient } from "../client/pool.ts";
import { isInstalled, migrate, quoteSchema } from "../storage/migrate.ts";
import { STORE_MIGRATIONS } from "./migrations.ts";

const MAX_ATTEMPTS = 10;
const BY_INDEX = "SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL jit = off";

/** A pool, for as long as one bus uses it. */
export interface PoolHandle {
  readonly pool: PostgresPool;
  end(): Promise<void>;
}

export function borrow(pool: PostgresPool): PoolHandle {
  guard(pool);
  return { pool, end: async () => {} };
}

/** One bus's way to the store's tables. */
export class StoreDatabase {
  readonly schemaName: string;
  /** Quoted. */
  readonly schema: string;
  readonly namespace: string;
  isReady = false;
  /** Why the last try to get ready failed. */
  fault: LanebusError | undefined;
  readonly #borrow: () => Awaitable<PoolHandle>;
  readonly #mustExist: boolean;
  #handle: Awaitable<PoolHandle> | undefined;
  #closed = false;

  constructor(borrow: () => Awaitable<PoolHandle>, schema: string, namespace: string, mustExist: boolean) {
    this.#mustExist = mustExist;
    this.#borrow = borrow;
    this.schemaName = schema;
    this.schema = quoteSchema(schema);
    this.namespace = namespace;
  }

  /** Whether every connection of the pool is lent out. */
  get isPoolExhausted(): boolean {
    const handle = this.#currentHandle();
    return !isThenable(handle) && isExhausted(handle.pool);
  }

  /** Gives the pool, once the tables are there. */
  async ready(): Promise<PostgresPool> {
    const { pool } = await this.#currentHandle();
    if (!this.isReady) await this.#migrate();
    return pool;
  }

  async query<Row extends TextRow = string[]>(text: string, values: unknown[]): Promise<Row[]> {
    return withClient(await this.ready(), QUERY_TIMEOUT, async (client) => {
      for (let attempt = 1; ; attempt++) {
        try {
          return await queryText<Row>(client, text, values);
        } catch (error) {
          // Where the default isolation level is stricter than READ COMMITTED, relays that race get this.
          if (sqlStateOf(error) !== SERIALIZATION_FAILURE || attempt === MAX_ATTEMPTS) throw error;
        }
      }
    });
  }

  /**
   * For a statement that takes the first rows of a queue. By statistics from a moment when that was nearly empty, it looks
   * as cheap to fetch and sort all of them. It has no parameters, so that the settings can go in the same round trip.
   */
  queryByIndex<Row extends TextRow = string[]>(text: string): Promise<Row[]> {
    return this.query<Row>(`${BY_INDEX}; ${text}`, []);
  }

  async close(): Promise<void> {
    this.#closed = true;
    await Promise.resolve(this.#handle).then((handle) => handle?.end(), ignore);
  }

  #currentHandle(): Awaitable<PoolHandle> {
    if (this.#closed) throw busStopped();
    this.#handle ??= this.#borrow();
    return this.#handle;
  }

  readonly #migrate = singleFlight(async (): Promise<void> => {
    try {
      const { pool } = await this.#currentHandle();
      if (this.#mustExist && !(await isInstalled(pool, this.schemaName, STORE_MIGRATIONS))) {
        const message = `The store's database has no outbox in schema "${this.schemaName}". Check its URL and the schema.`;
        throw new LanebusError("UNKNOWN_NAMESPACE", message);
      }
      await migrate(pool, this.schemaName, STORE_MIGRATIONS);
      this.isReady = true;
      this.fault = undefined;
    } catch (error) {
      this.fault = translate(error);
      throw this.fault;
    }
  });
}
