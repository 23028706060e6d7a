import type { Entry } from "../../../port/driver.ts";
import type { Body, FetchLimit } from "../../../port/transport.ts";

/** A handler's `ctx.raw`: the event's row. */
export interface PostgresMessage {
  readonly route: number;
  readonly position: number;
  readonly type: string;
  readonly body: Buffer;
}

/** The SQL type `delivery`. */
export type DeliveryRow = readonly [
  tag: string,
  lapses: string,
  route: string,
  position: string,
  type: string,
  recipient: string | null,
  note: string | null,
  dueAt: string,
  body: string,
];

/** About the most that one query returns, so that it is answered in time on a slow link too. */
export const MAX_READ_BYTES = 4 * 1024 * 1024;

/** A note that begins with this is not the engine's, but the time when the event was due, before it was stored. */
export const DUE_MARK = "\t";

export class PostgresEntry implements Entry {
  readonly route: number;
  readonly position: number;
  readonly type: string;
  readonly to: string | undefined;
  readonly note: string | undefined;
  readonly time: number;
  readonly body: Buffer;

  constructor(row: DeliveryRow) {
    this.route = Number(row[2]);
    this.position = Number(row[3]);
    this.type = row[4];
    this.to = row[5] ?? undefined;
    const isDated = row[6]?.startsWith(DUE_MARK);
    this.note = isDated ? undefined : (row[6] ?? undefined);
    this.time = isDated ? Number(row[6]) : Number(row[7]) * 1000;
    this.body = Buffer.from(row[8], "hex");
  }

  origin(): string {
    return JSON.stringify({ route: this.route, position: this.position, type: this.type });
  }

  get raw(): PostgresMessage {
    return { route: this.route, position: this.position, type: this.type, body: this.body };
  }
}

export function reviveRow(origin: string, body: Body): PostgresMessage {
  return { ...JSON.parse(origin), body: Buffer.from(body) };
}

/** If not, the read that gave these entries took all that there was. */
export function fills(entries: readonly PostgresEntry[], limit: FetchLimit): boolean {
  return entries.length >= limit.events || entries.reduce((sum, { body }) => sum + body.length, 0) >= limit.bytes;
}
