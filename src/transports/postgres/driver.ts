import {
  type CompetingQueues,
  type Counting,
  type Counts,
  type DeadLetterTable,
  type Delays,
  type LogDriver,
  type Positions,
  type Queue,
  type RouteLog,
  routeOf,
  type StateStore,
  type TrimPolicy,
} from "../../port/driver.ts";
import { unknownNamespace } from "../../port/errors.ts";
import type { Assignment, Batching, OpenSettings, Outgoing } from "../../port/transport.ts";
import { singleFlight } from "../../support/async.ts";
import { after, type Cancel } from "../../support/time.ts";
import { Database } from "./client/database.ts";
import { topics, Watch } from "./client/watch.ts";
import { postgresQueue } from "./consume/queue.ts";
import { RouteLogs } from "./consume/route-log.ts";
import { TopicWaiter } from "./consume/topic-waiter.ts";
import { PostgresDeadLetters } from "./dead-letters.ts";
import type { ResolvedOptions } from "./options.ts";
import { Appender } from "./publish/appender.ts";
import { countsBy, countsOf } from "./state/counts.ts";
import { postgresStateStore } from "./state/state-store.ts";

const TRIM_ROWS = 10_000;
/** The forwarder's timer runs by this machine's clock, so it checks the server's this often. */
const LONGEST_DELAY_WAIT = 60_000;

export class PostgresLog implements LogDriver, CompetingQueues, Delays, Counting {
  readonly stateStore: StateStore;
  readonly maxEventSize: number = 16 * 1024 * 1024;
  /** Appends take turns on the server, so a second one is there only to be ready when the first commits. */
  readonly batching: Batching = { size: 128, parallel: 2, atomic: true };
  readonly #database: Database;
  readonly #watch: Watch;
  readonly #logs: RouteLogs;
  readonly #appender: Appender;

  private constructor(options: ResolvedOptions, settings: OpenSettings) {
    this.#database = new Database(options, settings);
    this.#watch = new Watch(this.#database, options);
    this.#logs = new RouteLogs(this.#database, this.#watch);
    this.#appender = new Appender(this.#database, () => this.#watch.clock.now());
    this.stateStore = postgresStateStore(this.#database, this.#watch);
  }

  static async open(options: ResolvedOptions, settings: OpenSettings): Promise<PostgresLog> {
    const log = new PostgresLog(options, settings);
    try {
      if (settings.mustExist && !(await log.#database.isInstalled())) throw unknownNamespace(settings.namespace);
      await log.#database.migrate();
      await log.#watch.start();
      return log;
    } catch (error) {
      await log.close();
      throw error;
    }
  }

  problem(): string | undefined {
    return this.#database.outage?.message;
  }

  async append(batch: readonly Outgoing[]): Promise<undefined[]> {
    await this.#appender.append(batch);
    this.#watch.echo(() =>
      batch.map(({ partition, delay }) => (delay === undefined ? topics.route(routeOf(partition)) : topics.delayed)),
    );
    return new Array<undefined>(batch.length);
  }

  async heads(routes: number): Promise<Positions> {
    const text = `SELECT head FROM ${this.#database.schema}.heads($1, $2) ORDER BY route`;
    const rows = await this.#database.query(text, [Array.from({ length: routes }, (_, route) => route)]);
    return rows.map(([head]) => Number(head));
  }

  route(route: number): RouteLog {
    return this.#logs.route(route);
  }

  queue(group: string, routes: number): Queue {
    return postgresQueue(this.#database, this.#watch, group, routes);
  }

  deadLetters(group: string): DeadLetterTable {
    return new PostgresDeadLetters(this.#database, group);
  }

  async countDelayed(group: string): Promise<number> {
    return (await this.#delayedCounts()).get(group) ?? 0;
  }

  /** The groups of one `stats` call share a query. */
  readonly #delayedCounts = singleFlight(() => countsBy(this.#database, "delayed", "recipient"));

  async dropDelayed(group: string): Promise<void> {
    const text = `DELETE FROM ${this.#database.schema}.delayed WHERE namespace = $1 AND recipient = $2`;
    await this.#database.query(text, [group]);
  }

  async counts(): Promise<Counts> {
    return countsOf(this.#database);
  }

  async trim({ floors, olderThan }: TrimPolicy): Promise<void> {
    const text = `SELECT WHERE ${this.#database.schema}.trim($1, $2, to_timestamp($3), ${TRIM_ROWS})`;
    while ((await this.#database.query(text, [floors, olderThan / 1000])).length > 0);
  }

  async forwardDelayed({ draining }: Assignment): Promise<void> {
    const text = `SELECT ${this.#database.schema}.forward($1)`;
    const waiter = new TopicWaiter(this.#watch, [topics.delayed], draining);
    let cancel: Cancel | undefined;
    try {
      while (await waiter.next()) {
        cancel?.();
        const wait = (await this.#database.query<[string | null]>(text))[0]?.[0];
        if (wait) cancel = after(Math.min(Number(wait), LONGEST_DELAY_WAIT), waiter.wake);
      }
    } finally {
      cancel?.();
      waiter.close();
    }
  }

  close(): Promise<void> {
    this.#watch.close();
    return this.#database.close();
  }
}
