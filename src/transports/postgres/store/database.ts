import { busStopped, LanebusError } from "../../../errors.ts";
import { type Awaitable, ignore, isThenable, singleFlight } from "../../../support/async.ts";
import { sqlStateOf, translate } from "../client/errors.ts";
import { guard, type PostgresPool, queryText, type TextRow, withClient } from "../client/pool.ts";
import { isInstalled, migrate, quoteSchema } from "../storage/migrate.ts";
import { STORE_MIGRATIONS } from "./migrations.ts";

export const QUERY_TIMEOUT = 10_000;
const SERIALIZATION_FAILURE = "40001";
const MAX_ATTEMPTS = 10;

/** A pool, for as long as one bus uses it. */
export interface Loan {
  readonly pool: PostgresPool;
  end(): Promise<void>;
}

export function borrow(pool: PostgresPool): Loan {
  guard(pool);
  return { pool, end: async () => {} };
}

/** pg's counters, which other pools may lack. */
interface Counters {
  readonly idleCount?: number;
  readonly totalCount?: number;
}

/** One bus's way to the store's tables. */
export class Database {
  readonly schemaName: string;
  /** Quoted. */
  readonly schema: string;
  readonly namespace: string;
  isReady = false;
  /** Why the last try to get ready failed. */
  fault: LanebusError | undefined;
  readonly #borrow: () => Awaitable<Loan>;
  readonly #mustExist: boolean;
  #loan: Awaitable<Loan> | undefined;
  #closed = false;

  constructor(borrow: () => Awaitable<Loan>, schema: string, namespace: string, mustExist: boolean) {
    this.#mustExist = mustExist;
    this.#borrow = borrow;
    this.schemaName = schema;
    this.schema = quoteSchema(schema);
    this.namespace = namespace;
  }

  /** Whether every connection of the pool is lent out. */
  get isCrowded(): boolean {
    const loan = this.#currentLoan();
    if (isThenable(loan)) return false;
    const { idleCount, totalCount = 0, options } = loan.pool as PostgresPool & Counters;
    return idleCount === 0 && totalCount >= (options?.max ?? Infinity);
  }

  /** Gives the pool, once the tables are there. */
  async ready(): Promise<PostgresPool> {
    const { pool } = await this.#currentLoan();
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

  async close(): Promise<void> {
    this.#closed = true;
    await Promise.resolve(this.#loan).then((loan) => loan?.end(), ignore);
  }

  #currentLoan(): Awaitable<Loan> {
    if (this.#closed) throw busStopped();
    this.#loan ??= this.#borrow();
    return this.#loan;
  }

  readonly #migrate = singleFlight(async (): Promise<void> => {
    try {
      const { pool } = await this.#currentLoan();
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
