import { routeOf } from "../../src/port/driver.ts";
import { sleep } from "../../src/support/time.ts";
import { sqlite } from "../../src/transports/sqlite/index.ts";
import type { Broker } from "./broker.ts";
import { SqliteFolder, sqliteClient, sqlOn } from "./sqlite-folder.ts";

/** Gives the way to release the file's write lock, or undefined if another process has kept it for `patience`. */
export async function lockFile(path: string, patience = Infinity) {
  const client = new (sqliteClient())(path, { timeout: 0 });
  for (const since = performance.now(); performance.now() - since < patience; await sleep(1)) {
    try {
      client.exec("BEGIN IMMEDIATE");
      return () => void client.close();
    } catch (error) {
      if (!Object(error).code?.startsWith("SQLITE_BUSY")) throw error;
    }
  }
  client.close();
  return undefined;
}

/** A file has no port to put a proxy on, and no process to stop. Its outage is a writer that keeps the lock. */
export async function launchSqlite(): Promise<Broker & { readonly path: string }> {
  const files = new SqliteFolder();
  const { path, url } = files;
  let unlock: (() => void) | undefined;
  return {
    url,
    path,
    port: 0,
    transport: () => sqlite(url),
    async betweenWrites(action) {
      const release = await lockFile(path);
      action();
      release?.();
    },
    async stop() {
      unlock = await lockFile(path);
    },
    start: async () => unlock?.(),
    async dispose() {
      unlock?.();
      await files[Symbol.asyncDispose]();
    },
    async inject(namespace, type, partition, body) {
      const route = routeOf(partition);
      sqlOn(
        path,
        "INSERT INTO events VALUES (NULL, ?, ?, ?, ?, NULL, NULL, ?)",
        namespace,
        route,
        Date.now(),
        type,
        body,
      );
      sqlOn(path, "REPLACE INTO news (namespace, topic) VALUES (?, ?)", namespace, `route ${route}`);
    },
    census: async () => ({ connections: 0, consumers: 0 }),
    async deleteQueue(namespace, group) {
      sqlOn(path, "DELETE FROM queues WHERE namespace = ? AND group_name = ?", namespace, group);
    },
  };
}
