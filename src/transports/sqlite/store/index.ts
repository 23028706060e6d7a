import { aFunction, checkValue, DEFAULT_INBOX_RETENTION } from "../../../driver.ts";
import type { Client } from "../client/connect.ts";
import type { Sql } from "../client/database.ts";
import type { ResolvedOptions } from "../options.ts";
import { Access, StoreFile } from "./file.ts";
import { inboxOf } from "./inbox.ts";
import type { SqliteStore } from "./options.ts";
import { outboxOf } from "./outbox.ts";
import { sagasOf } from "./sagas.ts";
import { schedulesOf } from "./schedules.ts";
import { TABLES } from "./tables.ts";
import { SqliteTransaction } from "./transaction.ts";

function namesIn(sql: Sql, column: string, tables: readonly string[]): string[] {
  const selects = tables.map((table) => `SELECT ${column} FROM lanebus_${table} WHERE namespace = @ns`);
  return sql.all<[string]>(selects.join(" UNION ")).flat();
}

/** `path` is that of the transport which brings the store, if one does. */
export function storeAt(
  load: () => Promise<Client>,
  { store, path, inboxRetention = DEFAULT_INBOX_RETENTION }: Omit<ResolvedOptions, "path"> & { path?: string },
): SqliteStore {
  const file = new StoreFile(load, store);
  return {
    session(namespace, mustExist) {
      const access = new Access(file, namespace, mustExist);
      return {
        outbox: outboxOf(access, path),
        inbox: inboxOf(access, inboxRetention),
        sagas: sagasOf(access, inboxRetention),
        schedules: schedulesOf(access),
        ready: async () => void (await access.connections()),
        users: () =>
          access.read((sql) => ({
            targets: namesIn(sql, "target", ["outbox", "relays"]),
            groups: namesIn(sql, "group_name", ["groups", "sagas", "fences"]),
          })),
        async clear() {
          for (const table of TABLES) await access.deleteAll(table);
        },
        close: () => access.close(),
      };
    },

    async transaction(work) {
      checkValue("The argument of transaction()", work, aFunction);
      const access = new Access(file, "", false);
      const transaction = new SqliteTransaction(access, (await access.connections()).writer, false);
      try {
        const result = await work(transaction.client);
        await transaction.commit();
        return result;
      } finally {
        transaction.end();
        await access.close();
      }
    },
  };
}
