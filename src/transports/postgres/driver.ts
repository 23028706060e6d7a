import { TopicWaiter } from "../../kit/topic-waiter.ts";
import { type CompetingQueues, type Counting, type Delays, type LogDriver, routeOf } from "../../port/driver.ts";
import { unknownNamespace } from "../../port/errors.ts";
import type { OpenSettings } from "../../port/transport.ts";
import { singleFlight } from "../../support/async.ts";
import { after, type Cancel } from "../../support/time.ts";
import { Database } from "./client/database.ts";
import { topics, Watch } from "./client/watch.ts";
import { reviveRow } from "./consume/entry.ts";
import { postgresQueue } from "./consume/queue.ts";
import { routeLogs } from "./consume/route-log.ts";
import { PostgresDeadLetters } from "./dead-letters.ts";
import type { ResolvedOptions } from "./options.ts";
import { Appender } from "./publish/appender.ts";
import { countsBy, countsOf } from "./state/counts.ts";
import { postgresPageStore } from "./state/page-store.ts";
import { postgresStateStore } from "./state/state-store.ts";
import { deleteRows } from "./storage/deletion.ts";

const TRIM_ROWS = 10_000;
/** The forwarder's timer runs by this machine's clock, so it checks the server's this often. */
const LONGEST_DELAY_WAIT = 60_000;

type PostgresDriver = LogDriver & CompetingQueues & Delays & Counting;

export async function openDriver(options: ResolvedOptions, settings: OpenSettings): Promise<PostgresDriver> {
  const database = new Database(options, settings);
  const { schema } = database;
  const watch = new Watch(database, options);
  const appender = new Appender(database, () => watch.clock.now());
  // The groups of one `stats` call share a query.
  const delayedCounts = singleFlight(() => countsBy(database, "delayed", "recipient"));
  const close = (): Promise<void> => {
    watch.close();
    return database.close();
  };
  try {
    if (settings.mustExist && !(await database.isInstalled())) throw unknownNamespace(settings.namespace);
    await database.migrate();
    await watch.start();
  } catch (error) {
    await close();
    throw error;
  }

  const driver: PostgresDriver = {
    maxEventSize: 16 * 1024 * 1024,
    // Appends take turns on the server, so a second one is there only to be ready when the first commits.
    batching: { size: 128, parallel: 2, atomic: true },
    stateStore: postgresStateStore(database, watch),
    pageStore: postgresPageStore(database),
    revive: reviveRow,
    route: routeLogs(database, watch),
    queue: (group, routes) => postgresQueue(database, watch, group, routes),
    deadLetters: (group) => new PostgresDeadLetters(database, group),
    counts: async () => countsOf(database),
    countDelayed: async (group) => (await delayedCounts()).get(group) ?? 0,
    problem: () => database.outage?.message,
    close,

    async append(batch) {
      await appender.append(batch);
      watch.echo(() =>
        batch.map(({ partition, delay }) => (delay === undefined ? topics.route(routeOf(partition)) : topics.delayed)),
      );
      return new Array<undefined>(batch.length);
    },

    async heads(count) {
      const routes = Array.from({ length: count }, (_, route) => route);
      const rows = await database.query(`SELECT head FROM ${schema}.heads($1, $2) ORDER BY route`, [routes]);
      return rows.map(([head]) => Number(head));
    },

    async trim({ floors, olderThan }) {
      const text = `SELECT WHERE ${schema}.trim($1, $2, to_timestamp($3), ${TRIM_ROWS})`;
      while ((await database.query(text, [floors, olderThan / 1000])).length > 0);
    },

    deleteNamespace: () => deleteRows(database, driver.trim),

    async dropDelayed(group) {
      await database.query(`DELETE FROM ${schema}.delayed WHERE namespace = $1 AND recipient = $2`, [group]);
    },

    async forwardDelayed({ draining }) {
      const waiter = new TopicWaiter(watch, [topics.delayed], draining);
      let cancel: Cancel | undefined;
      try {
        while (await waiter.next()) {
          cancel?.();
          const wait = (await database.query<[string | null]>(`SELECT ${schema}.forward($1)`))[0]?.[0];
          if (wait) cancel = after(Math.min(Number(wait), LONGEST_DELAY_WAIT), waiter.wake);
        }
      } finally {
        cancel?.();
        waiter.close();
      }
    },
  };
  return driver;
}
