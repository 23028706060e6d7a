import { DeliverPolicy, RetentionPolicy, type StreamInfo } from "@nats-io/jetstream";
import { LanebusError } from "../../../errors.ts";
import type { ExternalSource, Queue } from "../../../port/driver.ts";
import { unsupported } from "../../../port/errors.ts";
import { describe } from "../../../support/describe.ts";
import type { Session } from "../client/session.ts";
import { probe, type StreamView, startingAfter } from "../consume/ephemeral.ts";
import { NatsRouteLog } from "../consume/partition.ts";
import { durableQueue, ensureDurable, findConsumer } from "../consume/queue.ts";
import { type Bounds, baseOf, boundsOf, describeBase } from "../storage/streams.ts";
import { ExternalEntry } from "./entry.ts";

const SUBJECT = /^(?:(?:[^\s\p{Cc}.*>]+|\*)\.)*(?:[^\s\p{Cc}.*>]+|[*>])$/u;

/** Positions count from the second of the stream's creation, so that those of a replacement are all higher. */
function boundsOfSource(info: StreamInfo): Bounds {
  return { ...boundsOf(info), base: Math.floor(Date.parse(info.created) / 1000) * 1_000_000 };
}

/** A subject in a stream that other software owns. */
export class NatsSource extends NatsRouteLog implements ExternalSource {
  readonly queue: Queue;
  readonly isWorkQueue: boolean;
  readonly #view: StreamView;
  readonly #consumer: string;

  private constructor(view: StreamView, consumer: string) {
    super(view);
    this.queue = durableQueue(view, consumer, 1);
    this.isWorkQueue = view.isWorkQueue === true;
    this.#consumer = consumer;
    this.#view = view;
  }

  static async find(session: Session, subject: string, consumer: string, ordered: boolean): Promise<NatsSource> {
    if (!SUBJECT.test(subject)) {
      throw new LanebusError(
        "INVALID_NAME",
        `external: ${describe(subject)} is not a NATS subject. Give one, such as "orders.>".`,
      );
    }
    const { streams } = session.jsm;
    const names = await session.call(() => streams.names(subject).next());
    const [stream] = names;
    if (stream === undefined || names.length > 1) {
      const found = stream === undefined ? "No JetStream stream holds" : `Streams ${names.join(", ")} all hold part of`;
      throw new LanebusError(
        "INVALID_OPTION",
        `${found} the subject "${subject}". Give a subject of exactly one stream.`,
      );
    }
    const info = (): Promise<StreamInfo> => session.call(() => streams.info(stream));
    const { retention } = (await info()).config;
    if (ordered && retention !== RetentionPolicy.Limits) {
      throw unsupported(
        "NATS",
        `a key on ${stream}, whose retention is "${retention}"`,
        `It needs "limits" retention.`,
      );
    }
    // Server 2.9 gives a stream a new time of creation when it restarts after an update. So where checkpoints depend on
    // the base, it is kept in a consumer that reads nothing, and that goes when the stream does.
    const bounds = async (): Promise<Bounds> => {
      const found = boundsOfSource(await info());
      if (!ordered) return found;
      const marker = {
        description: describeBase(found.base),
        deliver_policy: DeliverPolicy.New,
        filter_subject: subject,
      };
      return { ...found, base: baseOf(await ensureDurable(session, stream, consumer, marker)) };
    };
    const view: StreamView = {
      session,
      stream,
      filter: subject,
      isWorkQueue: retention === RetentionPolicy.Workqueue,
      bounds,
      entry: (message, stamp, base) => new ExternalEntry(message, stamp, base, stream),
    };
    return new NatsSource(view, consumer);
  }

  async head(): Promise<number> {
    const { base, last } = await this.#view.bounds();
    return base + last;
  }

  async count(after: number): Promise<number> {
    const { session, stream, filter, bounds, isWorkQueue } = this.#view;
    // A work queue allows no second consumer on a subject.
    if (isWorkQueue) return (await findConsumer(session, stream, this.#consumer))?.num_pending ?? 0;
    const info = await probe(session, stream, { filter_subject: filter, ...startingAfter(after, await bounds()) });
    return info.num_pending;
  }
}
