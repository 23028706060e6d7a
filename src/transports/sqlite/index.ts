import { resolve } from "node:path";
import { checkOptions, checkValue, logTransport } from "../../driver.ts";
import { loadClient } from "./client/load.ts";
import { openDriver } from "./driver.ts";
import { aPath, resolveOptions, type SqliteOptions, type SqliteTransport } from "./options.ts";
import { storeAt } from "./store/index.ts";
import { type SqliteStore, type SqliteStoreOptions, STORE_RULES } from "./store/options.ts";

export type { SqliteMessage, SqliteOptions, SqliteTransport } from "./options.ts";
export type { SqliteStore, SqliteStoreOptions } from "./store/options.ts";

/** A file as the broker, for any number of processes on one machine. It takes a path, or a URL such as `sqlite:bus.db`. */
export function sqlite(pathOrUrl: string, options?: SqliteOptions): SqliteTransport {
  const resolved = resolveOptions(pathOrUrl, options);
  return {
    ...logTransport("SQLite", async (settings) => openDriver(await loadClient(), resolved.path, settings)),
    store: storeAt(loadClient, resolved),
  };
}

sqlite.schemes = ["sqlite"];

/** The outbox, the inbox, sagas and schedules in a database file, for a bus on any transport. */
export function sqliteStore(path: string, options: SqliteStoreOptions = {}): SqliteStore {
  checkValue("The file of sqliteStore()", path, aPath);
  checkOptions("sqliteStore()", options, STORE_RULES);
  return storeAt(loadClient, { ...options, store: resolve(path) });
}
