import { AckPolicy, type ConsumerConfig, type ConsumerInfo, DeliverPolicy } from "@nats-io/jetstream";
import { nanos } from "@nats-io/transport-node";
import type { LanebusError } from "../../../errors.ts";
import { unavailable } from "../../../port/errors.ts";
import type { FetchLimit } from "../../../port/transport.ts";
import { ignore } from "../../../support/async.ts";
import { endsWithin } from "../../../support/time.ts";
import { newToken } from "../../../support/token.ts";
import type { Session } from "../client/session.ts";
import type { Bounds } from "../storage/streams.ts";
import { addConsumer } from "./add-consumer.ts";
import { type NatsEntry, type Received, type Stamp, stampOf } from "./entry.ts";
import { Fetcher } from "./fetcher.ts";

/** The messages of one stream that match one filter. */
export interface StreamView {
  readonly session: Session;
  readonly stream: string;
  readonly filter: string;
  /** A work queue holds only what is left to do, and its consumers must start at its beginning. */
  readonly isWorkQueue?: boolean;
  bounds(): Promise<Bounds>;
  entry(message: Received, stamp: Stamp, base: number): NatsEntry;
}

/** The server deletes a reader that has not pulled for this long, which clears up after a crash. */
const READER_IDLE_LIMIT = 15_000;
const PLACEMENT_TIME = 700;
const MAX_PLACEMENTS = 5;

export function startingAfter(position: number, { base, last }: Bounds): Partial<ConsumerConfig> {
  const sequence = Math.min(Math.max(0, position - base), last);
  return { deliver_policy: DeliverPolicy.StartSequence, opt_start_seq: sequence + 1 };
}

/**
 * A consumer with no acks and no state worth keeping. A cluster may place it on a server that has just died, and then
 * never answers. So there a slow request is joined by another, and the first reader to appear is kept.
 */
async function addReader(session: Session, stream: string, config: Partial<ConsumerConfig>): Promise<ConsumerInfo> {
  const defaults = { ack_policy: AckPolicy.None, mem_storage: true, num_replicas: 1 };
  const add = (name: string): Promise<ConsumerInfo> =>
    addConsumer(session, stream, { name, ...defaults, inactive_threshold: nanos(READER_IDLE_LIMIT), ...config });
  const requests = new Map<string, Promise<ConsumerInfo>>();
  let kept: ConsumerInfo | undefined;
  try {
    do {
      const name = `LANEBUS_READER_${newToken()}`;
      requests.set(name, add(name));
    } while (
      session.nc.info?.cluster &&
      requests.size < MAX_PLACEMENTS &&
      !(await endsWithin(PLACEMENT_TIME, Promise.race(requests.values())))
    );
    kept = await Promise.race(requests.values());
    return kept;
  } finally {
    for (const [name, request] of requests) {
      const remove = (): void => removeReader(session, stream, name);
      if (name !== kept?.name && requests.size > 1) request.then(remove, remove);
    }
  }
}

function removeReader(session: Session, stream: string, name: string): void {
  const remove = (): Promise<unknown> => session.call(() => session.jsm.consumers.delete(stream, name));
  if (session.outage) session.afterReconnect.add(remove);
  else remove().catch(ignore);
}

/** JetStream counts from a position only for a consumer, so this makes one and looks at it. */
export async function probe(session: Session, stream: string, config: Partial<ConsumerConfig>): Promise<ConsumerInfo> {
  const info = await addReader(session, stream, config);
  removeReader(session, stream, info.name);
  return info;
}

/** The sequence just before the first message that was stored at this time or later. */
export async function sequenceAt(session: Session, stream: string, time: number): Promise<number> {
  const config = { deliver_policy: DeliverPolicy.StartTime, opt_start_time: new Date(time).toISOString() };
  return (await probe(session, stream, config)).delivered.stream_seq;
}

export interface OrderedReader<Item> {
  /** How many messages lay ahead when it was opened. */
  readonly pending: number;
  read(limit: FetchLimit): Promise<Item[]>;
  /** As `read`, but gives nothing if a pull expires first. */
  readOnce(limit: FetchLimit): Promise<Item[]>;
  close(): Promise<void>;
}

export function messageMissing(): LanebusError {
  return unavailable("A message from NATS went missing");
}

/** A durable consumer would not do: it gives a new owner new messages ahead of those that the last one left unacked. */
export async function readInOrder<Item>(
  { session, stream }: Pick<StreamView, "session" | "stream">,
  config: Partial<ConsumerConfig>,
  stop: AbortSignal,
  itemOf: (message: Received, stamp: Stamp) => Item,
): Promise<OrderedReader<Item>> {
  const { name, num_pending: pending } = await addReader(session, stream, config);
  const fetcher = new Fetcher(session, stream, name, stop);
  let delivered = 0;
  const inTurn = (message: Received): Item => {
    const stamp = stampOf(message.reply as string);
    // Nothing is redelivered without acks, so a message lost on the way means starting over.
    if (stamp.consumerSequence !== ++delivered) throw messageMissing();
    return itemOf(message, stamp);
  };
  return {
    pending,
    read: async (limit) => (await fetcher.fetch(limit)).map(inTurn),
    readOnce: async (limit) => (await fetcher.fetch(limit, 1)).map(inTurn),
    close: () => fetcher.close().then(() => removeReader(session, stream, name)),
  };
}
