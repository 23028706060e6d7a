import type {
  InboxOwner,
  SagaQuery,
  SagaRecord,
  SagaStep,
  SagaTable,
  StepResult,
  TimerSending,
} from "../../../driver.ts";
import type { Sql } from "../client/database.ts";
import { MOST_BYTES } from "../client/session.ts";
import type { Access } from "./file.ts";
import { isHandled, OF_GROUP, remember } from "./inbox.ts";
import { addRows } from "./outbox-rows.ts";
import { SqliteTransaction } from "./transaction.ts";

const OF_KEY = `${OF_GROUP} AND key = ?`;
const MOST_TIMERS = 500;

function holderOf(sql: Sql, saga: string, partition: number | undefined): string | undefined {
  return sql.value<string>(`SELECT holder FROM lanebus_fences WHERE ${OF_GROUP} AND partition = ?`, saga, partition);
}

function load(sql: Sql, owner: InboxOwner, { key, partition, event }: SagaQuery): SagaRecord {
  const which = [owner.group, JSON.stringify(key)];
  const found = sql.get<[string, string | null]>(`SELECT version, state FROM lanebus_sagas WHERE ${OF_KEY}`, ...which);
  const text = `SELECT name, id, due, send_at IS NULL FROM lanebus_timers WHERE ${OF_KEY}`;
  const timers = found ? sql.all<[string, string, number, number]>(text, ...which) : [];
  return {
    version: found?.[0],
    state: found?.[1] ?? undefined,
    timers: timers.map(([name, id, dueAt, isStopped]) => ({ name, id, dueAt, isStopped: isStopped === 1 })),
    isHandled: event !== undefined && isHandled(sql, owner, event),
    holder: holderOf(sql, owner.group, partition),
  };
}

function apply(sql: Sql, owner: InboxOwner, step: SagaStep, retention: number): StepResult {
  const { fence, event, version, state } = step;
  const which = [owner.group, JSON.stringify(step.key)];
  if (fence && holderOf(sql, owner.group, fence.partition) !== fence.holder) return "stale";
  if (sql.value<string>(`SELECT version FROM lanebus_sagas WHERE ${OF_KEY}`, ...which) !== step.expected)
    return "stale";
  if (event && !remember(sql, owner, event, retention)) return "duplicate";
  const store = `INSERT INTO lanebus_sagas VALUES (@ns, ?, ?, ?, ?)
    ON CONFLICT DO UPDATE SET version = excluded.version, state = excluded.state`;
  if (version === undefined) sql.run(`DELETE FROM lanebus_sagas WHERE ${OF_KEY}`, ...which);
  else sql.run(store, ...which, version, state);
  for (const name of step.clear) sql.run(`DELETE FROM lanebus_timers WHERE ${OF_KEY} AND name = ?`, ...which, name);
  for (const { name, id, due, type, body } of step.set) {
    const at = Math.ceil("at" in due ? due.at : sql.now() + due.after);
    sql.run(
      "REPLACE INTO lanebus_timers VALUES (@ns, ?, ?, ?, ?, ?, ?, NULL, ?, ?)",
      ...which,
      name,
      id,
      at,
      at,
      type,
      body,
    );
  }
  for (const entry of step.publishes) addRows(sql, entry);
  return "committed";
}

function nextIn(sql: Sql, saga: string): number {
  return (sql.value(`SELECT min(send_at) FROM lanebus_timers WHERE ${OF_GROUP}`, saga) ?? Infinity) - sql.now();
}

function sendDue(sql: Sql, { saga, target, token, resendAfter }: TimerSending): number {
  const now = sql.now();
  const text = `SELECT rowid, key, type, body FROM lanebus_timers WHERE ${OF_GROUP} AND send_at <= ?
    ORDER BY send_at, due, name LIMIT ${MOST_TIMERS}`;
  const due = sql.upTo<[number, string, string, string]>(MOST_BYTES, text, saga, now);
  const putOff = `UPDATE lanebus_timers SET send_at = ? + max(?, ? - coalesce(first_sent_at, ?)),
    first_sent_at = coalesce(first_sent_at, ?) WHERE rowid = ?`;
  for (const [index, [rowid, key, type, body]] of due.entries()) {
    const row = { type, body, key: JSON.parse(key), to: saga, delay: undefined, token: token + index };
    addRows(sql, { targets: [target], row });
    sql.run(putOff, now, Math.ceil(resendAfter), now, now, now, rowid);
  }
  return due.length;
}

export function sagasOf(access: Access, retention: number): SagaTable {
  return {
    load: (owner, queries) => access.read((sql) => queries.map((query) => load(sql, owner, query))),
    takeFence: (saga, { partition, holder }) =>
      access.write((sql) => void sql.run("REPLACE INTO lanebus_fences VALUES (@ns, ?, ?, ?)", saga, partition, holder)),
    async commit(owner, steps, client) {
      const applyAll = (sql: Sql): StepResult[] => steps.map((step) => apply(sql, owner, step, retention));
      if (!client) return access.write(applyAll);
      return SqliteTransaction.of(client, access).run((database) => applyAll(database.in(access.namespace)));
    },
    async sendDue(sending) {
      const wait = await access.read((sql) => nextIn(sql, sending.saga));
      if (wait > 0) return { sent: 0, nextIn: wait };
      return access.write((sql) => ({ sent: sendDue(sql, sending), nextIn: nextIn(sql, sending.saga) }));
    },
    stopSending: (saga, key, id) =>
      access.write((sql) => {
        sql.run(`UPDATE lanebus_timers SET send_at = NULL WHERE ${OF_KEY} AND id = ?`, saga, JSON.stringify(key), id);
      }),
    async forget(saga) {
      for (const table of ["fences", "timers", "sagas"])
        await access.deleteAll(`lanebus_${table}`, "group_name = ?", saga);
    },
  };
}
