import type { LanebusError } from "../errors.ts";
import { partitionOf } from "../event/partition.ts";
import { asBrokerError, asOutage } from "../port/errors.ts";
import type { OutboxRow } from "../port/store.ts";
import type { Connection, Outgoing } from "../port/transport.ts";
import { firstRun, SHORTEST_RUN } from "../publish/run.ts";
import { findOversize } from "../publish/size.ts";
import { newToken } from "../support/token.ts";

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
  /** Whether the last round may still have a send on its way, which only that row's own token can shut out. */
  readonly followsDoubt: boolean;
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
 * On a broker that drops duplicates and is not atomic, a key has one row at a time that is sent under its own token and
 * not deleted. Were there several to send again, the broker might have forgotten only the first, and the key would skip:
 * 1 2 3 1 4. So the rest of a run go under tokens that are never used again.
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
  const slowKeys = new Set<string | undefined>([undefined]);
  const sendRun = async (run: OutboxRow[]): Promise<void> => {
    const first = run[0] as OutboxRow;
    const events = run.map((row) => outgoingOf(row, connection, round, row === first ? row.token : newToken()));
    const stored = await connection.appendRun?.(events).catch((error) => fail(first, asOutage(asBrokerError(error))));
    if (stored) {
      result.sent.push(...run.slice(0, stored));
      busyKeys.add(first.key);
    }
    if ((stored ?? 0) < SHORTEST_RUN) slowKeys.add(first.key);
  };
  while (left.length > 0 && mayGoOn()) {
    const { batch, rest } = splitBatch(left, connection, isSuspect, busyKeys);
    if (batch.length === 0) {
      if (!round.mayRepeatKeys(result, left)) break;
      if (connection.batching.dropsDuplicates !== false && !(await round.settle(result.sent))) break;
      busyKeys.clear();
      const runs = connection.appendRun && !round.followsDoubt && mayGoOn() ? runsOf(left, slowKeys) : [];
      if (runs.length === 0) continue;
      await Promise.all(runs.map(sendRun));
      const sent = new Set(result.sent);
      left = left.filter((row) => !sent.has(row) && !stuckKeys.has(row.key));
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

/** The next run of each key that has one. */
function runsOf(rows: readonly OutboxRow[], except: ReadonlySet<string | undefined>): OutboxRow[][] {
  const byKey = new Map<string | undefined, OutboxRow[]>();
  for (const row of rows) if (!except.has(row.key) && !byKey.get(row.key)?.push(row)) byKey.set(row.key, [row]);
  return [...byKey.values()].map(firstRun).filter((run) => run !== undefined);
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

function outgoingOf(row: OutboxRow, connection: Connection, round: Round, token = row.token): Outgoing {
  const { deadline, term, readAt } = round;
  const { type, key, to, body, age } = row;
  const partition = key === undefined ? undefined : partitionOf(key, connection.partitions);
  const due = connection.now() - (readAt - age) < NOTABLE_WAIT ? undefined : Math.round(readAt - age);
  return { type, body, partition, to, token, deadline, term, due, delay: undefined, note: undefined };
}
