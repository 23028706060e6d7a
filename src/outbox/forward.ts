import type { LanebusError } from "../errors.ts";
import { partitionOf } from "../event/partition.ts";
import { asBrokerError } from "../port/errors.ts";
import type { OutboxRow } from "../port/store.ts";
import type { Connection, Outgoing } from "../port/transport.ts";
import { findOversize } from "../publish/size.ts";

const MAX_BATCH_BYTES = 1024 * 1024;
const MAX_PARALLEL_APPENDS = 8;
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
  /** Asked whenever each key that is left has had a turn. False leaves the rest for the next round. */
  mayRepeatKeys(soFar: Forwarded, left: readonly OutboxRow[]): boolean;
  /** Whether the row may be why an append was refused. */
  isSuspect(row: OutboxRow): boolean;
  /** Deletes the rows that the round has sent so far. False if the lease is lost. */
  settle(sent: readonly OutboxRow[]): Promise<boolean>;
}

/**
 * Gives rows to the broker, once each, while `mayGoOn`. Unlike a publish, a row that fails will be sent again, so the
 * later rows of its key stay behind. That, and the lease, is why this does not go through the batcher.
 *
 * On a broker that is not atomic, a key has one row at a time that is sent and not deleted. Were there several to send
 * again, a broker that drops duplicates might have forgotten only the first, and the key would skip: 1 2 3 1 4.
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
  const busyKeys = new Set<string | undefined>();
  while (left.length > 0 && mayGoOn()) {
    const { batch, rest } = splitBatch(left, connection, isSuspect, busyKeys);
    if (batch.length === 0) {
      if (!round.mayRepeatKeys(result, left) || !(await round.settle(result.sent))) break;
      busyKeys.clear();
      continue;
    }
    const errors = await appendAll(connection, batch, round);
    for (const [index, row] of batch.entries()) {
      const error = errors[index];
      if (error) fail(row, error);
      else result.sent.push(row);
    }
    left = rest.filter((row) => !stuckKeys.has(row.key));
  }
  return result;
}

/** Leaves the rows of `busyKeys` for later, and adds to those. */
function splitBatch(
  rows: readonly OutboxRow[],
  { batching }: Connection,
  isSuspect: Round["isSuspect"],
  busyKeys: Set<string | undefined>,
): { batch: OutboxRow[]; rest: OutboxRow[] } {
  const batch: OutboxRow[] = [];
  const rest: OutboxRow[] = [];
  let bytes = 0;
  let size = batching.atomic ? batching.size : batching.size * Math.min(batching.parallel, MAX_PARALLEL_APPENDS);
  for (const row of rows) {
    // An atomic broker refuses a whole batch for one event's sake, so a suspect goes alone.
    if (batching.atomic && isSuspect(row)) size = Math.min(size, Math.max(batch.length, 1));
    if (batch.length >= size || bytes >= MAX_BATCH_BYTES || busyKeys.has(row.key)) rest.push(row);
    else {
      batch.push(row);
      bytes += row.body.length;
      // A broker that is not atomic can refuse one event and take the next.
      if (!batching.atomic && row.key !== undefined) busyKeys.add(row.key);
    }
  }
  return { batch, rest };
}

/** A batch that takes several appends has no key twice, so they can go at once. */
async function appendAll(
  connection: Connection,
  batch: readonly OutboxRow[],
  round: Round,
): Promise<(LanebusError | undefined)[]> {
  const { size } = connection.batching;
  const appends = Array.from({ length: Math.ceil(batch.length / size) }, (_, index) => {
    const events = batch.slice(index * size, (index + 1) * size).map((row) => outgoingOf(row, connection, round));
    return connection.append(events).catch((error) => events.map(() => asBrokerError(error)));
  });
  return (await Promise.all(appends)).flat();
}

function outgoingOf(row: OutboxRow, connection: Connection, { deadline, term, readAt }: Round): Outgoing {
  const { type, key, to, body, token, age } = row;
  const partition = key === undefined ? undefined : partitionOf(key, connection.partitions);
  const due = connection.now() - (readAt - age) < NOTABLE_WAIT ? undefined : Math.round(readAt - age);
  return { type, body, partition, to, token, deadline, term, due, delay: undefined, note: undefined };
}
