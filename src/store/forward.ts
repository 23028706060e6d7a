import type { LanebusError } from "../errors.ts";
import { partitionOf } from "../event/partition.ts";
import { findOversize } from "../publish/size.ts";
import { asBrokerError } from "../transport/errors.ts";
import type { Connection, Outgoing } from "../transport/port.ts";
import type { OutboxRow } from "./port.ts";

const MAX_BATCH_BYTES = 1024 * 1024;
/** A shorter wait in the outbox is not worth a field on the broker. */
const NOTABLE_WAIT = 100;

export interface Forwarded {
  readonly sent: OutboxRow[];
  readonly failed: Map<OutboxRow, LanebusError>;
}

interface Round {
  /** When the lease ends at the earliest, by the broker's clock. */
  readonly deadline: number;
  readonly term: string;
  /** When the rows were read, by the broker's clock. */
  readonly readAt: number;
  mayGoOn(): boolean;
  /** Whether the row may be why an append was refused. */
  isSuspect(row: OutboxRow): boolean;
}

/**
 * Gives rows to the broker, once each, while `mayGoOn`. Unlike a publish, a row that fails will be sent again, so the
 * later rows of its key stay behind. That, and the lease, is why this does not go through the batcher.
 */
export async function forward(connection: Connection, rows: readonly OutboxRow[], round: Round): Promise<Forwarded> {
  const { mayGoOn, isSuspect } = round;
  const result: Forwarded = { sent: [], failed: new Map() };
  const stuckKeys = new Set<string | undefined>();
  const fail = (row: OutboxRow, error: LanebusError): void => {
    result.failed.set(row, error);
    if (row.key !== undefined) stuckKeys.add(row.key);
  };
  let left = rows.filter((row) => {
    const oversize = findOversize(row.type, row.body, connection.maxEventSize, "the broker's limit");
    if (oversize) result.failed.set(row, oversize);
    return !oversize;
  });
  while (left.length > 0 && mayGoOn()) {
    const { batch, rest } = splitBatch(left, connection, isSuspect);
    const errors = await connection
      .append(batch.map((row) => outgoingOf(row, connection, round)))
      .catch((error) => batch.map(() => asBrokerError(error)));
    for (const [index, row] of batch.entries()) {
      const error = errors[index];
      if (error) fail(row, error);
      else result.sent.push(row);
    }
    left = rest.filter((row) => !stuckKeys.has(row.key));
  }
  return result;
}

function splitBatch(
  rows: readonly OutboxRow[],
  { batching }: Connection,
  isSuspect: Round["isSuspect"],
): { batch: OutboxRow[]; rest: OutboxRow[] } {
  const batch: OutboxRow[] = [];
  const rest: OutboxRow[] = [];
  const keys = new Set<string | undefined>();
  let bytes = 0;
  let { size } = batching;
  for (const row of rows) {
    // An atomic broker refuses a whole batch for one event's sake, so a suspect goes alone.
    if (batching.atomic && isSuspect(row)) size = Math.min(size, Math.max(batch.length, 1));
    if (batch.length >= size || bytes >= MAX_BATCH_BYTES || keys.has(row.key)) rest.push(row);
    else {
      batch.push(row);
      bytes += row.body.length;
      // A broker that is not atomic can refuse one event and take the next.
      if (!batching.atomic && row.key !== undefined) keys.add(row.key);
    }
  }
  return { batch, rest };
}

function outgoingOf(row: OutboxRow, connection: Connection, { deadline, term, readAt }: Round): Outgoing {
  const { type, key, to, body, token, age } = row;
  const partition = key === undefined ? undefined : partitionOf(key, connection.partitions);
  const due = connection.now() - (readAt - age) < NOTABLE_WAIT ? undefined : Math.round(readAt - age);
  return { type, body, partition, to, token, deadline, term, due, delay: undefined, note: undefined };
}
