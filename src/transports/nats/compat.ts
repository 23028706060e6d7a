/** Workarounds for faults of old servers. Each can go when the oldest supported server has the fix. */
import type { PubAck } from "@nats-io/jetstream";
import { escapeName } from "../../kit/names.ts";
import { unsupported } from "../../port/errors.ts";
import { MAX_PARTITIONS } from "../../port/transport.ts";
import { ignore } from "../../support/async.ts";
import { ApiCode, hasApiCode } from "./client/errors.ts";
import type { Session } from "./client/session.ts";
import type { Names } from "./storage/names.ts";

/** How far behind a new reader must be, in messages of the stream, for a miscount to cost much. */
const FAR_BEHIND = 1000;
/** Marks are numbered by stretches of the stream, and the numbers come round again after a storage block's worth. */
const MARK_NUMBERS = 128;
/** The addressee of marks. No group's name holds an "@", so none gets them. */
const MARK = "@mark";

/** Stores a value, or gives undefined if the record is not at `revision`. A second write with one `id` is dropped. */
export type WriteRecord = (value: string, revision: number, id?: string) => Promise<PubAck | undefined>;

interface Site {
  readonly session: Session;
  readonly names: Names;
}

/** Whether the server is older than 2.`minor`.`patch`. */
function isBefore({ nc }: Session, minor: number, patch = 0): boolean {
  const [a = 2, b = Infinity, c = 0] = nc.info?.version.match(/\d+/g)?.map(Number) ?? [];
  return (a - 2 || b - minor || c - patch) < 0;
}

export function checkVersion(session: Session): void {
  const server = `server ${session.nc.info?.version}`;
  if (isBefore(session, 9)) throw unsupported("NATS", server, "Upgrade to 2.9 or later.");
  // Once a stream's first block is gone, a filtered consumer jumps to the end, with no gap in its own numbers.
  if (isBefore(session, 10, 18) && !isBefore(session, 10, 17))
    throw unsupported("NATS", server, "It can skip a backlog. Upgrade to 2.10.18 or later.");
}

/** From 2.15, a stream with no `max_consumers` gets the server's default, unless its account has a limit. */
export function hasDefaultConsumerLimit(session: Session): boolean {
  return !isBefore(session, 15);
}

/**
 * Before 2.10.25, a server's index can lose a subject's one remaining message in a storage block, if its neighbours
 * were deleted out of order. The subject's count stays right, and a read with the filter ">" still finds it.
 */
export function filtersCanMiss(session: Session): boolean {
  return isBefore(session, 10, 25);
}

/** Several filters on a consumer came with 2.10, but could skip a message before 2.10.29, and in 2.11 before 2.11.3. */
export function hasMultipleFilters(session: Session): boolean {
  return isBefore(session, 11) ? !isBefore(session, 10, 29) : !isBefore(session, 11, 3);
}

/**
 * Before 2.12, a mirror or a source of the stream can stop for good at a message that expects to follow another. Before
 * 2.12.4, one that is refused for its account's limit still counts as the stream's last, so the next is stored.
 */
export function keepsChains(session: Session): boolean {
  return !isBefore(session, 12, 4);
}

/** Atomic batches came with 2.12. Before 2.12.12 and 2.14.3, a replica that starts to catch up inside one panics. */
export function hasAtomicBatches(session: Session): boolean {
  return isBefore(session, 13) ? !isBefore(session, 12, 12) : !isBefore(session, 14, 3);
}

/**
 * Before 2.9.15, a reader that starts in the first half of the stream's last block makes the server count its backlog
 * again at every delivery, under the lock that publishes need. That stops once a subject lies wholly ahead of it.
 */
export function markBacklog({ session, names }: Site, route: number, start: number, last: number): void {
  if (last - start <= FAR_BEHIND || !isBefore(session, 9, 15)) return;
  session.send(names.event("events", route, MARK, String(markNumber(last))));
}

/** As `markBacklog`, for one of `sweepFilters`. The mark is on a partition that no namespace has. */
export function markSweep({ session }: Site, filter: string, last: number): void {
  if (!isBefore(session, 9, 15)) return;
  const partition = String(MAX_PARTITIONS + markNumber(last));
  session.send(filter.replace("*", partition).replace("*", escapeName(MARK)).replace(">", "mark"));
}

function markNumber(last: number): number {
  return Math.floor(last / FAR_BEHIND) % MARK_NUMBERS;
}

/**
 * Before 2.9.21 a cluster checks the revision only before it replicates, so two writes in flight can both pass. It drops
 * duplicates afterwards, so on those servers all writes over one revision share an id, and only the first is stored.
 */
export async function oncePerRevision(
  session: Session,
  key: string,
  revision: number,
  write: (id?: string) => Promise<PubAck | undefined>,
  exists: () => Promise<unknown>,
): Promise<PubAck | undefined> {
  if (!isBefore(session, 9, 21)) return write();
  for (let over = String(revision); ; ) {
    const ack = await write(`${key}@${over}`);
    if (!ack?.duplicate) return ack;
    if (revision > 0 || (await exists())) return undefined;
    // The record was created under this id and has been removed since. Whoever creates it anew sees the same sequence.
    over = `0.${ack.seq}`;
  }
}

/**
 * Server 2.9 judges an account's limit only once a write has replaced the record, and then removes that too. This gives
 * a write that puts the `former` value back when it fails so, and that can then be tried again.
 */
export function restoringRecord(write: WriteRecord, former: string | undefined): WriteRecord {
  let restoredAt: number | undefined;
  let mayBeGone = false;
  return async (value, revision, id) => {
    try {
      return (await write(value, restoredAt ?? revision, id)) ?? (mayBeGone ? await write(value, 0, id) : undefined);
    } catch (error) {
      mayBeGone = hasApiCode(error, ApiCode.accountResourcesExceeded);
      if (mayBeGone && former !== undefined) restoredAt = (await write(former, 0).catch(ignore))?.seq ?? restoredAt;
      throw error;
    }
  };
}
