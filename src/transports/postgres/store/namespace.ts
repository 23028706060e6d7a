import type { StoreSession } from "../../../port/store.ts";
import { deleteSome } from "../storage/deletion.ts";
import type { StoreDatabase } from "./database.ts";

/** A namespace's rows, in all of the store's tables. */
export function namespaceRows(database: StoreDatabase): Pick<StoreSession, "users" | "clear"> {
  const { schema, namespace } = database;
  const column = async (text: string): Promise<string[]> => (await database.query(text, [namespace])).flat();
  const targets = `SELECT target FROM ${schema}.outbox WHERE namespace = $1
    UNION SELECT target FROM ${schema}.outbox_leases WHERE namespace = $1`;
  // It steps from name to name in the index, since an inbox can be too large to scan. A space ends a group's name.
  const groups = `
    WITH RECURSIVE names (name) AS (
      SELECT min(group_name) FROM ${schema}.inbox WHERE namespace = $1
      UNION ALL
      SELECT (SELECT min(group_name) FROM ${schema}.inbox WHERE namespace = $1 AND group_name > name)
      FROM names WHERE name IS NOT NULL
    ) SELECT DISTINCT split_part(name, ' ', 1) FROM names WHERE name IS NOT NULL
    UNION SELECT saga FROM ${schema}.saga_fences WHERE namespace = $1`;
  return {
    users: async () => ({ targets: await column(targets), groups: await column(groups) }),
    async clear() {
      const statements = [
        deleteSome(`${schema}.schedules`),
        deleteSome(`${schema}.saga_timers`),
        deleteSome(`${schema}.saga_states`, "length(state)"),
        deleteSome(`${schema}.saga_fences`),
        deleteSome(`${schema}.dedupes`),
        deleteSome(`${schema}.outbox`, "length(body)"),
        deleteSome(`${schema}.outbox_leases`),
        deleteSome(`${schema}.inbox`),
      ];
      for (const text of statements) while ((await database.query(text, [namespace])).length > 0);
    },
  };
}
