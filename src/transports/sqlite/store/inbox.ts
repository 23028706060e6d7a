import {
  type EventIdentity,
  type InboxOwner,
  type InboxTable,
  type InboxTransaction,
  LanebusError,
  unsupported,
} from "../../../driver.ts";
import type { Sql } from "../client/database.ts";
import { MOST_ROWS } from "../client/session.ts";
import type { Access } from "./file.ts";
import { SqliteTransaction } from "./transaction.ts";

export const OF_GROUP = "namespace = @ns AND group_name = ?";

function nameOf({ incarnation }: InboxOwner, { source, type, id }: EventIdentity): string {
  return JSON.stringify([incarnation, source, type, id]);
}

export function isHandled(sql: Sql, owner: InboxOwner, event: EventIdentity): boolean {
  const text = `SELECT 1 FROM lanebus_inbox WHERE ${OF_GROUP} AND event = ? AND expires > ?`;
  return sql.value(text, owner.group, nameOf(owner, event), sql.now()) === 1;
}

/** False if the inbox has the event already. */
export function remember(sql: Sql, owner: InboxOwner, event: EventIdentity, retention: number): boolean {
  const now = sql.now();
  const text = `INSERT INTO lanebus_inbox VALUES (@ns, ?, ?, ?)
    ON CONFLICT DO UPDATE SET expires = excluded.expires WHERE expires <= ?`;
  return sql.run(text, owner.group, nameOf(owner, event), now + retention, now).changes > 0;
}

/** It takes the write lock only if there is something to delete. */
export async function sweep(access: Access, table: string): Promise<boolean> {
  const expired = `SELECT rowid FROM ${table} WHERE namespace = @ns AND expires <= ? LIMIT ${MOST_ROWS}`;
  if (!(await access.read((sql) => sql.get(expired, sql.now())))) return false;
  const text = `DELETE FROM ${table} WHERE rowid IN (${expired})`;
  return access.write((sql) => sql.run(text, sql.now()).changes === MOST_ROWS, false);
}

/** An event is recorded when the transaction gets the lock. If a copy has been committed by then, the attempt starts over. */
async function begin(access: Access, owner: InboxOwner, retention: number): Promise<InboxTransaction> {
  const transaction = new SqliteTransaction(access, (await access.connections()).writer, true);
  const inbox = {
    tx: transaction.client,
    client: transaction.client,
    mustRestart: false,
    async record(events: readonly EventIdentity[]): Promise<Set<number>> {
      const fresh = new Map<string, number>();
      await access.read((sql) => {
        for (const [index, event] of events.entries())
          if (!fresh.has(nameOf(owner, event)) && !isHandled(sql, owner, event)) fresh.set(nameOf(owner, event), index);
      });
      const indexes = new Set(fresh.values());
      if (indexes.size === 0) return indexes;
      await transaction.add((database) => {
        const sql = database.in(access.namespace);
        inbox.mustRestart = events.some(
          (event, index) => indexes.has(index) && !remember(sql, owner, event, retention),
        );
        if (inbox.mustRestart) throw new LanebusError("CONFLICT", "A copy of the event has been handled meanwhile.");
      });
      return indexes;
    },
    commit: () => transaction.commit(),
    abort: (reason: unknown) => transaction.end(reason),
    discard: async () => transaction.end(),
  };
  return inbox;
}

export function inboxOf(access: Access, retention: number): InboxTable {
  return {
    retention,
    async capacity(orm) {
      if (orm) throw unsupported("SQLite", "an ORM's transactions", "Use inbox: true, and ctx.tx.query().");
      return { pool: access.file, connections: Infinity };
    },
    async enter(group, incarnation) {
      const text = `SELECT incarnation FROM lanebus_groups WHERE ${OF_GROUP} ORDER BY rowid`;
      const known = (await access.read((sql) => sql.all<[string]>(text, group))).flat();
      const chosen = incarnation ?? known.at(-1) ?? "";
      // As a rule it is known, and a start then need not wait for a handler that has the lock.
      if (!known.includes(chosen))
        await access.write((sql) => sql.run("INSERT OR IGNORE INTO lanebus_groups VALUES (@ns, ?, ?)", group, chosen));
      return { group, incarnation: chosen };
    },
    begin: (owner) => begin(access, owner, retention),
    sweep: () => sweep(access, "lanebus_inbox"),
    async forget(group) {
      for (const table of ["lanebus_inbox", "lanebus_groups"]) await access.deleteAll(table, "group_name = ?", group);
    },
  };
}
