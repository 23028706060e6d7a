import { DeliverPolicy, RetentionPolicy, type StreamInfo } from "@nats-io/jetstream";
import { LanebusError } from "../../../errors.ts";
import type { ExternalSource } from "../../../port/driver.ts";
import { unsupported } from "../../../port/errors.ts";
import { describe } from "../../../support/describe.ts";
import { invalidOption } from "../../../support/options.ts";
import type { Session } from "../client/session.ts";
import { probe, type StreamView, sequenceAt, startingAfter } from "../consume/ephemeral.ts";
import { durableQueue, ensureDurable, findConsumer } from "../consume/queue.ts";
import { routeLog } from "../consume/route-log.ts";
import { type Bounds, baseOf, boundsOf, describeBase, firstAfter, getMessage } from "../storage/streams.ts";
import { ExternalEntry } from "./entry.ts";

const SUBJECT = /^(?:(?:[^\s\p{Cc}.*>]+|\*)\.)*(?:[^\s\p{Cc}.*>]+|[*>])$/u;

/** Positions count from the second of the stream's creation, so that those of a replacement are all higher. */
function boundsOfSource(info: StreamInfo): Bounds {
  return { ...boundsOf(info), base: Math.floor(Date.parse(info.created) / 1000) * 1_000_000 };
}

async function streamHolding(session: Session, subject: string): Promise<string> {
  if (!SUBJECT.test(subject)) {
    const message = `external: ${describe(subject)} is not a NATS subject. Give one, such as "orders.>".`;
    throw new LanebusError("INVALID_NAME", message);
  }
  const names = await session.call(() => session.jsm.streams.names(subject).next());
  if (names.length === 1) return names[0] as string;
  const found = names.length === 0 ? "No JetStream stream holds" : `Streams ${names.join(", ")} all hold part of`;
  throw invalidOption(`${found} the subject "${subject}". Give a subject of exactly one stream.`);
}

/** A subject in a stream that other software owns. */
export async function findSource(
  session: Session,
  filter: string,
  consumer: string,
  ordered: boolean,
): Promise<ExternalSource> {
  const stream = await streamHolding(session, filter);
  const info = (): Promise<StreamInfo> => session.call(() => session.jsm.streams.info(stream));
  const { retention } = (await info()).config;
  if (ordered && retention !== RetentionPolicy.Limits) {
    throw unsupported("NATS", `a key on ${stream}, whose retention is "${retention}"`, `It needs "limits" retention.`);
  }
  // Server 2.9 gives a stream a new time of creation when it restarts after an update. So where checkpoints depend on
  // the base, it is kept in a consumer that reads nothing, and that goes when the stream does.
  const bounds = async (): Promise<Bounds> => {
    const current = await info();
    const found = boundsOfSource(current);
    if (!ordered) return found;
    // To the millisecond, since a stream can be replaced within a second.
    const marker = {
      description: describeBase(Date.parse(current.created) * 1000),
      deliver_policy: DeliverPolicy.New,
      filter_subject: filter,
    };
    return { ...found, base: baseOf(await ensureDurable(session, stream, consumer, marker)) };
  };
  const isWorkQueue = retention === RetentionPolicy.Workqueue;
  const entry: StreamView["entry"] = (message, stamp, base) => new ExternalEntry(message, stamp, base, stream);
  const view = { session, stream, filter, isWorkQueue, bounds, entry };
  return {
    ...routeLog(view),
    queue: durableQueue(view, consumer, 1),
    isWorkQueue,
    head: () => bounds().then(({ base, last }) => base + last),
    positionAt: async (time) => (await bounds()).base + (await sequenceAt(session, stream, time)),
    async first(after) {
      const { base } = await bounds();
      const stored = await getMessage(session, stream, firstAfter(after, base, filter));
      return stored && { position: base + stored.seq, time: stored.time.getTime() };
    },
    async count(after) {
      // A work queue allows no second consumer on a subject.
      if (isWorkQueue) return (await findConsumer(session, stream, consumer))?.num_pending ?? 0;
      const config = { filter_subject: filter, ...startingAfter(after, await bounds()) };
      return (await probe(session, stream, config)).num_pending;
    },
  };
}
