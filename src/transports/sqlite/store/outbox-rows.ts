/**
 * A row's `place` is its turn among those of its target. A delayed row gets one when it falls due, and a refused row has
 * none. So the order never depends on a clock that may step back.
 */
import type { NewOutboxRow, OutboxBehind, OutboxEntry, OutboxFront, OutboxRow } from "../../../driver.ts";
import type { Sql } from "../client/database.ts";
import { MOST_ROWS } from "../client/session.ts";

export type Row = [
  id: number,
  place: number,
  due: number,
  type: string,
  key: string | null,
  to: string | null,
  token: string,
  refusal: string,
  body: string,
];

export const SELECT_ROWS = "SELECT id, place, due, type, key, recipient, token, refusal, body FROM lanebus_outbox";
export const MOST_BYTES_PER_READ = 8 * 1024 * 1024;
const PLACED = "namespace = @ns AND target = ? AND place IS NOT NULL";
const WAITING = "namespace = @ns AND target = ? AND place IS NULL AND refusal IS NULL";

/** A row with no key is a lane of its own. */
function laneOf({ key, token }: Pick<OutboxRow, "key" | "token">): string {
  return key === undefined ? token : JSON.stringify(key);
}

export function rowOf([id, , due, type, key, to, token, , body]: Row, now: number): OutboxRow {
  const parsed = key === null ? undefined : JSON.parse(key);
  return { id: String(id), type, key: parsed, to: to ?? undefined, token, body, age: Math.max(0, now - due) };
}

export function hasDueRows(sql: Sql, target: string): boolean {
  const text = `SELECT EXISTS (SELECT 1 FROM lanebus_outbox WHERE ${PLACED})
    OR EXISTS (SELECT 1 FROM lanebus_outbox WHERE ${WAITING} AND due <= ?)`;
  return sql.value(text, target, target, sql.now()) === 1;
}

/** Gives places to the rows that have fallen due, and returns the next free one. */
export function placeDueRows(sql: Sql, target: string, now: number): number {
  let place = (sql.value(`SELECT max(place) FROM lanebus_outbox WHERE ${PLACED}`, target) ?? 0) + 1;
  const text = `SELECT id FROM lanebus_outbox WHERE ${WAITING} AND due <= ? ORDER BY due, id LIMIT ${MOST_ROWS}`;
  for (const [id] of sql.all<[number]>(text, target, now))
    sql.run("UPDATE lanebus_outbox SET place = ? WHERE id = ?", place++, id);
  return place;
}

function valuesOf(row: NewOutboxRow | undefined): unknown[] {
  return [row && laneOf(row), row?.type, JSON.stringify(row?.key), row?.to, row?.token, row?.body];
}

/** `now` is cut to a millisecond, and a delay must never end early. */
const dueAfter = (now: number, delay: number): number => Math.ceil(now + delay + 1);

/** Gives the ids. Without `row`, it only takes the places. */
export function addRows(sql: Sql, { targets, row }: Pick<OutboxEntry, "targets"> & Partial<OutboxEntry>): number[] {
  const now = sql.now();
  const text = "INSERT INTO lanebus_outbox VALUES (NULL, @ns, ?, ?, ?, NULL, NULL, ?, ?, ?, ?, ?, ?)";
  return targets.map((target) => {
    const [place, due] = row?.delay ? [null, dueAfter(now, row.delay)] : [placeDueRows(sql, target, now), now];
    return Number(sql.run(text, target, place, due, ...valuesOf(row)).lastInsertRowid);
  });
}

export function fillRow(sql: Sql, id: number, row: NewOutboxRow): void {
  const text = `UPDATE lanebus_outbox SET (lane, type, key, recipient, token, body) = (?, ?, ?, ?, ?, ?)
    WHERE id = ? AND body IS NULL`;
  if (sql.run(text, ...valuesOf(row), id).changes > 0 && row.delay)
    sql.run("UPDATE lanebus_outbox SET place = NULL, due = ? WHERE id = ?", dueAfter(sql.now(), row.delay), id);
}

export function postponeRows(sql: Sql, ids: readonly string[], delay: number): void {
  const text = "UPDATE lanebus_outbox SET due = max(due, ?) WHERE id = ? AND due > ?";
  const now = sql.now();
  for (const id of ids) sql.run(text, dueAfter(now, delay), Number(id), now);
}

/** Leaves out the rows that stand behind a stuck one of their key. */
function unheld(sql: Sql, rows: Row[], stuck: readonly OutboxRow[]): OutboxRow[] {
  const [now, lanes, ids] = [sql.now(), new Set(stuck.map(laneOf)), new Set(stuck.map(({ id }) => id))];
  const ordered = rows.sort((a, b) => a[1] - b[1]).map((row) => rowOf(row, now));
  return ordered.filter((row) => ids.has(row.id) || !lanes.has(laneOf(row)));
}

const bytesOf = (rows: readonly Row[]): number => rows.reduce((sum, row) => sum + row[8].length, 0);

export function readFront(
  sql: Sql,
  targets: readonly string[],
  limit: number,
  stuck: readonly OutboxRow[],
): OutboxFront {
  const [share, bytes] = [Math.ceil(limit / targets.length), MOST_BYTES_PER_READ / targets.length];
  const text = `${SELECT_ROWS} WHERE ${PLACED} ORDER BY place LIMIT +?`;
  const fronts = targets.map((target) => sql.upTo<Row>(bytes, text, target, share));
  const isFull = fronts.some((rows) => rows.length === share || bytesOf(rows) >= bytes);
  return { rows: unheld(sql, fronts.flat(), stuck), isFull };
}

/** Steps from one lane to the next, at one descent of the index however long the lane is. */
export function readBehind(
  sql: Sql,
  targets: readonly string[],
  limit: number,
  stuck: readonly OutboxRow[],
  front: readonly OutboxRow[],
  cursor = "",
): OutboxBehind {
  const next = `SELECT min((SELECT min(lane) FROM lanebus_outbox
    WHERE namespace = @ns AND target = value AND place IS NOT NULL AND lane > ?)) FROM json_each(?)`;
  const [inFront, lanes] = [new Set(front.map(laneOf)), [] as string[]];
  let last: string | undefined = cursor;
  while (last !== undefined && lanes.length < limit) {
    last = sql.value<string>(next, last, JSON.stringify(targets));
    if (last !== undefined && !inFront.has(last)) lanes.push(last);
  }
  const text = `${SELECT_ROWS} INDEXED BY lanebus_outbox_by_lane WHERE ${PLACED} AND lane = ? ORDER BY place LIMIT +?`;
  const rows: Row[] = [];
  let bytes = MOST_BYTES_PER_READ;
  for (const lane of lanes) {
    const share = Math.floor(limit / lanes.length);
    const found = targets.flatMap((target) => sql.upTo<Row>(bytes, text, target, lane, share));
    rows.push(...found);
    bytes -= bytesOf(found);
    if (bytes <= 0) return { rows: unheld(sql, rows, stuck), cursor: lane };
  }
  return { rows: unheld(sql, rows, stuck), cursor: last ?? "" };
}
