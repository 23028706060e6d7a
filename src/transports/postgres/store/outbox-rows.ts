import type { OutboxRow } from "../../../port/store.ts";

export const MAX_BYTES_PER_READ = 8 * 1024 * 1024;

export const ROW_COLUMNS = `id, type, encode(key, 'hex'), recipient, token, encode(body, 'base64'),
  date_part('epoch', now() - due_at) * 1000`;
export type Row = [
  id: string,
  type: string,
  key: string | null,
  to: string | null,
  token: string,
  body: string,
  age: string,
];

export function rowOf([id, type, key, to, token, body, age]: Row | [...Row, ...string[]]): OutboxRow {
  return {
    id,
    type,
    key: key === null ? undefined : Buffer.from(key, "hex").toString(),
    to: to ?? undefined,
    token,
    body: Buffer.from(body, "base64").toString(),
    age: Number(age),
  };
}

/** Selects the first `limit` of `rows` by `order`, or fewer if they are large. */
export function pageOf(
  columns: string,
  rows: string,
  limit: string,
  order: string,
  finalOrder: string = order,
): string {
  return `
    SELECT ${columns} FROM (
      SELECT *, sum(octet_length(body)) OVER (ORDER BY ${order}) - octet_length(body) AS bytes_before
      FROM (${rows} ORDER BY ${order} LIMIT ${limit}) chosen
    ) counted
    WHERE bytes_before < ${MAX_BYTES_PER_READ} ORDER BY ${finalOrder}`;
}
