import { createHash } from "node:crypto";
import {
  type DedupeClaim,
  ignore,
  lastNumber,
  type OutboxStats,
  type OutboxTable,
  type Presence,
  type RefusedChoice,
  type RelayLease,
} from "../../../driver.ts";
import type { Database, Sql } from "../client/database.ts";
import type { Access } from "./file.ts";
import { sweep } from "./inbox.ts";
import {
  addRows,
  fillRow,
  hasDueRows,
  MOST_BYTES_PER_READ,
  placeDueRows,
  postponeRows,
  type Row,
  readBehind,
  readFront,
  rowOf,
  SELECT_ROWS,
} from "./outbox-rows.ts";
import { SqliteTransaction } from "./transaction.ts";

/** `expires` is null once the lease has been given back. */
type Lease = [holder: string, presence: string | null, terms: string, expires: number | null];

const REFUSED = "namespace = @ns AND refusal IS NOT NULL";
const OF_TARGET = "namespace = @ns AND target = ?";

function leasesOf(sql: Sql, { targets }: RelayLease): Lease[] {
  const text = `SELECT holder, presence, terms, expires FROM lanebus_relays WHERE ${OF_TARGET}`;
  return targets.flatMap((target) => sql.all<Lease>(text, target));
}

function mayClaim(sql: Sql, lease: RelayLease, presence: Presence | undefined): boolean {
  const isHeld = ([, id, , expires]: Lease): boolean => (expires ?? 0) > sql.now() && !(id && presence?.isGone(id));
  return lease.targets.some((target) => hasDueRows(sql, target)) && !leasesOf(sql, lease).some(isHeld);
}

function claim(sql: Sql, lease: RelayLease, presence: Presence | undefined): string[] {
  if (!mayClaim(sql, lease, presence)) return [];
  const { targets, holder, duration } = lease;
  const [now, earlier] = [sql.now(), leasesOf(sql, lease)];
  const goesOn = targets.length === 1 && earlier[0]?.[3] === null;
  const terms = [...new Set([...(goesOn ? [] : [holder]), ...earlier.flatMap((each) => JSON.parse(each[2]))])];
  for (const target of targets) {
    placeDueRows(sql, target, now);
    const values = [target, holder, presence?.id, JSON.stringify(terms), Math.ceil(now + duration)];
    sql.run("REPLACE INTO lanebus_relays VALUES (@ns, ?, ?, ?, ?, ?)", ...values);
  }
  return terms;
}

function deleteRows(sql: Sql, ids: readonly (string | number)[]): void {
  for (const id of ids) sql.run("DELETE FROM lanebus_outbox WHERE id = ?", Number(id));
}

/** Gives the id of the event that has the name, or takes it. */
function takeName(sql: Sql, { name, id, window }: DedupeClaim): string | undefined {
  const [now, hash] = [sql.now(), createHash("sha256").update(name).digest("base64url")];
  const text = "SELECT id FROM lanebus_dedupes WHERE namespace = @ns AND name = ? AND expires > ?";
  const firstId = sql.value<string>(text, hash, now);
  if (firstId === undefined) sql.run("REPLACE INTO lanebus_dedupes VALUES (@ns, ?, ?, ?)", hash, id, now + window);
  return firstId;
}

function changeRefused(sql: Sql, statement: string, choice: RefusedChoice): number {
  if (choice === "all") return sql.run(`${statement} WHERE ${REFUSED}`).changes;
  if ("asOf" in choice)
    return sql.run(`${statement} WHERE ${REFUSED} AND refusal_number <= ?`, Number(lastNumber(choice.asOf))).changes;
  const text = `${statement} WHERE ${REFUSED} AND CAST(id AS TEXT) IN (SELECT value FROM json_each(?))`;
  return sql.run(text, JSON.stringify(choice)).changes;
}

function statsOf(sql: Sql): OutboxStats {
  const now = sql.now();
  const text = `SELECT sum(due), min(oldest), sum(later) FROM (
    SELECT count(*) AS due, min(due) AS oldest, 0 AS later FROM lanebus_outbox WHERE namespace = @ns AND place IS NOT NULL
    UNION ALL
    SELECT count(*) FILTER (WHERE due <= ?), min(due), count(*) FILTER (WHERE due > ?) FROM lanebus_outbox
    WHERE namespace = @ns AND place IS NULL AND refusal IS NULL)`;
  const [depth, oldest, delayed] = sql.get(text, now, now) as [number, number | null, number];
  const refused = sql.value(`SELECT count(*) FROM lanebus_outbox WHERE ${REFUSED}`) ?? 0;
  return { depth, age: Math.max(0, now - (oldest ?? now)), delayed, refused };
}

/**
 * `busPath` is the file that the relay sends to, if it is known to. No send of a dead process can still reach a file, so
 * only then may its lease be taken early.
 */
export function outboxOf(access: Access, busPath: string | undefined): OutboxTable {
  const sqlOf = (database: Database): Sql => database.in(access.namespace);
  return {
    write: async (tx, targets, row) =>
      SqliteTransaction.of(tx, access).add((database) => addRows(sqlOf(database), { targets, row })),

    async reserve(tx, targets) {
      const transaction = SqliteTransaction.of(tx, access);
      let ids: number[] = [];
      transaction.reservations++;
      await transaction.add((database) => {
        ids = addRows(sqlOf(database), { targets });
      });
      const conclude = async (change: (sql: Sql, id: number) => void): Promise<void> => {
        await transaction.add((database) => {
          for (const id of ids) change(sqlOf(database), id);
        });
        transaction.reservations--;
      };
      return {
        fill: (row) => conclude((sql, id) => fillRow(sql, id, row)),
        // In a transaction that is over, nothing is left to cancel.
        cancel: () =>
          conclude((sql, id) => sql.run("DELETE FROM lanebus_outbox WHERE id = ? AND body IS NULL", id)).catch(ignore),
        dedupe: (wish) => transaction.run((database) => takeName(sqlOf(database), wish)),
      };
    },

    async claim(lease) {
      const presence = busPath === undefined ? undefined : await access.presenceAt(busPath);
      if (!(await access.read((sql) => mayClaim(sql, lease, presence)))) return [];
      return access.write((sql) => claim(sql, lease, presence));
    },
    read: ({ targets }, ...rest) => access.read((sql) => readFront(sql, targets, ...rest)),
    readBehind: ({ targets }, ...rest) => access.read((sql) => readBehind(sql, targets, ...rest)),
    settle: ({ targets, holder }, sent, giveBack) =>
      access.write((sql) => {
        const text = `UPDATE lanebus_relays SET terms = json_array(terms ->> 0), expires = iif(?, ?, expires)
          WHERE ${OF_TARGET} AND holder = ?`;
        // The term of a lease on several targets does not go on, since the next lease may be on other ones.
        const ended = targets.length === 1 ? null : 0;
        const held = targets.filter((target) => sql.run(text, Number(giveBack), ended, target, holder).changes > 0);
        if (held.length === targets.length) deleteRows(sql, sent);
        return held.length === targets.length;
      }),

    refuse: (id, { code, message }) =>
      access.write((sql) => {
        const number = sql.value("UPDATE lanebus_format SET refusals = refusals + 1 RETURNING refusals");
        const refusal = JSON.stringify({ refusal: { code, message }, refusedAt: new Date(sql.now()).toISOString() });
        const text =
          "UPDATE lanebus_outbox SET place = NULL, refusal_number = ?, refusal = ? WHERE id = ? AND refusal IS NULL";
        return sql.run(text, number, refusal, Number(id)).changes > 0;
      }),
    listRefused: (limit, after = "0") =>
      access.read((sql) => {
        const text = `${SELECT_ROWS} WHERE ${REFUSED} AND id > ? ORDER BY id LIMIT +?`;
        const rows = sql.upTo<Row>(MOST_BYTES_PER_READ, text, Number(after), limit);
        return rows.map((row) => ({ ...rowOf(row, sql.now()), ...JSON.parse(row[7]) }));
      }),
    snapshotRefused: () =>
      access.read((sql) => ({
        count: sql.value(`SELECT count(*) FROM lanebus_outbox WHERE ${REFUSED}`) ?? 0,
        asOf: String(sql.value("SELECT refusals FROM lanebus_format")),
      })),
    replayRefused: (choice) =>
      access.write((sql) => changeRefused(sql, "UPDATE lanebus_outbox SET refusal = NULL", choice)),
    dropRefused: (choice) => access.write((sql) => changeRefused(sql, "DELETE FROM lanebus_outbox", choice)),
    stats: () => access.read(statsOf),

    dedupe: (claims) =>
      access.write((sql) =>
        claims.map((each) => {
          const firstId = takeName(sql, each);
          return firstId === undefined ? { rows: addRows(sql, each.standby).map(String) } : { firstId };
        }),
      ),
    postpone: (rows, delay) => access.write((sql) => postponeRows(sql, rows, delay), false),
    withdraw: (rows) => access.write((sql) => deleteRows(sql, rows), false),
    sweep: () => sweep(access, "lanebus_dedupes"),
  };
}
