import type { Store } from "../../../port/store.ts";
import { type Awaitable, ignore } from "../../../support/async.ts";
import { anInboxRetention, DEFAULT_INBOX_RETENTION } from "../../../support/inbox-retention.ts";
import { checkOptions, checkValue, isRecord, type Rule, type Rules, rule } from "../../../support/options.ts";
import type { PostgresPool } from "../client/pool.ts";
import { aSchemaName, DEFAULT_SCHEMA } from "../storage/migrate.ts";
import { borrow, type PoolHandle, StoreDatabase } from "./database.ts";
import { PostgresInbox } from "./inbox.ts";
import { namespaceRows } from "./namespace.ts";
import { PostgresOutbox } from "./outbox.ts";
import { PostgresSagas } from "./sagas.ts";
import { PostgresSchedules } from "./schedules.ts";

export interface PostgresStoreOptions {
  /** Where the tables are. Default "lanebus". */
  schema?: string;
  /** How long the inbox remembers an event id; may be `Infinity`. Default 14 days. */
  inboxRetention?: number;
}

const RULES: Rules<PostgresStoreOptions> = {
  schema: aSchemaName,
  inboxRetention: anInboxRetention,
};

/** A `pg.Client` has `connect` too, and the rest of what a pool has, but no count of clients. */
const aPool: Rule = rule(
  "a pg.Pool",
  (value) => isRecord(value) && typeof value.connect === "function" && "totalCount" in value,
);

/** The outbox and the inbox, in the pool's database. lanebus never ends the pool. */
export function postgresStore(pool: PostgresPool, options: PostgresStoreOptions = {}): Store {
  checkValue("The first argument of postgresStore()", pool, aPool);
  checkOptions("postgresStore()", options, RULES);
  // Now, since the caller takes a client for its transaction before the first publish.
  const handle = borrow(pool);
  return storeOn(() => handle, { ...options });
}

/** A store whose pool is made or borrowed for each bus, when that first needs it. */
export function storeOn(lend: () => Awaitable<PoolHandle>, options: PostgresStoreOptions): Store {
  const { schema = DEFAULT_SCHEMA, inboxRetention = DEFAULT_INBOX_RETENTION } = options;
  return {
    session(namespace, mustExist) {
      const database = new StoreDatabase(lend, schema, namespace, mustExist);
      return {
        outbox: new PostgresOutbox(database),
        inbox: new PostgresInbox(database, inboxRetention),
        sagas: new PostgresSagas(database, inboxRetention),
        schedules: new PostgresSchedules(database),
        ...namespaceRows(database),
        ready: () => database.ready().then(ignore),
        close: () => database.close(),
      };
    },
  };
}
