import type { ChangeNotifier, StateStore } from "../../../port/driver.ts";
import { LEASE_TIME } from "../../../port/transport.ts";
import { coalesce } from "../client/coalesce.ts";
import type { Database } from "../client/database.ts";
import type { Watch } from "../client/watch.ts";

interface Put {
  readonly key: string;
  readonly value: string;
  readonly revision: number;
}

/** A row for each record. Heartbeats and checkpoints that fall together share a query and a commit. */
export function postgresStateStore(database: Database, watch: Watch): StateStore & ChangeNotifier {
  const { schema } = database;
  const put = coalesce(
    async (puts: Put[]) => {
      const sorted = puts.toSorted((a, b) => Number(a.key > b.key) - Number(a.key < b.key));
      const columns = (["key", "value", "revision"] as const).map((column) => sorted.map((put) => put[column]));
      const rows = await database.control<[string | null]>(`SELECT * FROM ${schema}.put($1, $2, $3, $4)`, columns);
      return puts.map((put) => Number(rows[sorted.indexOf(put)]?.[0]) || undefined);
    },
    () => 64,
  );
  return {
    leaseTime: LEASE_TIME,
    clock: watch.clock,
    now: () => watch.clock.now(),
    get: coalesce(async (keys: string[]) => {
      const text = `SELECT key, value, revision FROM ${schema}.ledger WHERE namespace = $1 AND key = ANY ($2)`;
      const rows = await database.control<[string, string, string]>(text, [keys]);
      const found = new Map(rows.map(([key, value, revision]) => [key, { value, revision: Number(revision) }]));
      return keys.map((key) => found.get(key));
    }),
    put: (key, value, expected) => put({ key, value, revision: expected?.revision ?? 0 }),
    async remove(key) {
      await database.control(`DELETE FROM ${schema}.ledger WHERE namespace = $1 AND key = $2`, [key]);
    },
    signal: (key) => watch.signal(key),
    listen: (key, listener) => watch.listen(key, listener),
  };
}
