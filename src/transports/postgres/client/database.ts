import type pg from "pg";
import { LanebusError } from "../../../errors.ts";
import { asOutage, unavailable } from "../../../port/errors.ts";
import type { OpenSettings } from "../../../port/transport.ts";
import type { ResolvedOptions } from "../options.ts";
import { isInstalled, migrate, quoteSchema } from "../storage/migrate.ts";
import { TRANSPORT_MIGRATIONS } from "../storage/migrations.ts";
import { SERIALIZATION_FAILURE, sqlStateOf, translate } from "./errors.ts";
import { isEnding } from "./internals.ts";
import { CONNECT_TIMEOUT, OwnPool } from "./own-pool.ts";
import {
  guard,
  type PostgresClient,
  type PostgresPool,
  QUERY_TIMEOUT,
  queryEach,
  queryText,
  type TextRow,
  withClient,
} from "./pool.ts";

/** A little longer than a connection may take, so that the pool's own error, which says more, comes first. */
const CONTROL_TIMEOUT = CONNECT_TIMEOUT + 100;
const BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED";

/**
 * A bus's connections. Events travel through a pool. Leases and notifications have a control connection to
 * themselves, so that a busy pool cannot make a live instance look dead; its state is also the bus's health.
 */
export class Database {
  /** Quoted. */
  readonly schema: string;
  readonly namespace: string;
  /** Runs before each query on the control connection. */
  beforeControl: (client: pg.Client, isNew: boolean) => Promise<void> = async () => {};
  readonly #options: ResolvedOptions;
  readonly #report: OpenSettings["report"];
  readonly #pool: PostgresPool;
  readonly #own: OwnPool | undefined;
  readonly #control: OwnPool;
  #controlClient: PostgresClient | undefined;
  #outage: LanebusError | undefined;
  #closed = false;
  /** The database's default isolation level has turned out too strict, so each query asks for its own. */
  #setsIsolation = false;

  constructor(options: ResolvedOptions, { namespace, service, report }: OpenSettings) {
    this.schema = quoteSchema(options.schema);
    this.namespace = namespace;
    this.#options = options;
    this.#report = report;
    this.#own = options.dial && new OwnPool({ ...options.dial, fallback_application_name: `lanebus ${service}` });
    const pool = (this.#own?.pool ?? options.pool) as pg.Pool;
    this.#pool = pool;
    this.#control = OwnPool.singleLike(pool, this.#own !== undefined);
    this.#control.pool.on("error", (error) => {
      // pg hangs the whole client on the error, and it would end up in a log.
      Reflect.deleteProperty(error, "client");
      this.down(translate(error));
    });
    guard(pool);
  }

  get outage(): LanebusError | undefined {
    if (this.#closed) return unavailable("The connection to PostgreSQL is closed");
    if (!isEnding(this.#pool)) return this.#outage;
    return new LanebusError("UNAVAILABLE", "The pool given to postgres() was ended. Stop the bus before the pool.");
  }

  isInstalled(): Promise<boolean> {
    return isInstalled(this.#pool, this.#options.schema, TRANSPORT_MIGRATIONS);
  }

  migrate(): Promise<void> {
    return migrate(this.#pool, this.#options.schema, TRANSPORT_MIGRATIONS);
  }

  /** `$1` is the namespace, and `values` follow it. */
  query<Row extends TextRow = string[]>(text: string, values: unknown[] = [], timeout = QUERY_TIMEOUT): Promise<Row[]> {
    return this.#pooled(timeout, (client) => this.#run<Row>(client, text, values));
  }

  /**
   * Commits `change` and then runs `select`, in one round trip. A client that stops reading a large answer then holds
   * no lock. Neither can have parameters. Gives the value of the first, and the rows of the second.
   */
  async changeThenSelect<Row extends TextRow>(change: string, select: string): Promise<[unknown, Row[]]> {
    const text = `${BEGIN}; ${change}; COMMIT; ${select}`;
    const [, changed, , selected] = await this.#pooled(QUERY_TIMEOUT, (client) => queryEach(client, text));
    return [changed?.[0]?.[0], selected as Row[]];
  }

  /** As `query`, for short ones that must not wait behind events. */
  async control<Row extends TextRow = string[]>(text: string, values: unknown[] = []): Promise<Row[]> {
    if (this.#closed) throw this.outage;
    return withClient(this.#control.pool, CONTROL_TIMEOUT, async (client) => {
      await this.beforeControl(client as pg.Client, client !== this.#controlClient);
      this.#controlClient = client;
      return this.#run<Row>(client, text, values);
    }).catch((error: LanebusError) => {
      if (error.code === "UNAVAILABLE" && !sqlStateOf(error)) this.down(error);
      throw error;
    });
  }

  /** Queries fail at once from now until `up`. */
  down(error: LanebusError): void {
    if (this.#closed || !this.#controlClient) return;
    const isNews = !this.#outage;
    this.#outage = asOutage(error);
    if (!isNews) return;
    // The pool's sockets have probably gone the way of the control connection's.
    if (!sqlStateOf(error)) this.#own?.cut();
    this.#report(error);
  }

  up(): void {
    this.#outage = undefined;
  }

  async close(): Promise<void> {
    this.#closed = true;
    await Promise.all([this.#own?.close(), this.#control.close()]);
  }

  #pooled<T>(timeout: number, work: (client: PostgresClient) => Promise<T>): Promise<T> {
    const { outage } = this;
    return outage ? Promise.reject(outage) : withClient(this.#pool, timeout, work);
  }

  async #run<Row extends TextRow>(client: PostgresClient, text: string, values: unknown[]): Promise<Row[]> {
    const run = (): Promise<Row[]> => queryText<Row>(client, text, [this.namespace, ...values]);
    try {
      if (!this.#setsIsolation) return await run();
    } catch (error) {
      if (sqlStateOf(error) !== SERIALIZATION_FAILURE) throw translate(error);
      this.#setsIsolation = true;
    }
    await client.query(`${BEGIN}; SET LOCAL idle_in_transaction_session_timeout = ${CONTROL_TIMEOUT}`);
    const rows = await run();
    await client.query("COMMIT");
    return rows;
  }
}
