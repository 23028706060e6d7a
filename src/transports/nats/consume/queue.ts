import { AckPolicy, type ConsumerConfig, type ConsumerInfo } from "@nats-io/jetstream";
import { nanos } from "@nats-io/transport-node";
import type { Entry, Positions, Queue, QueueReader } from "../../../port/driver.ts";
import { type FetchLimit, LEASE_TIME } from "../../../port/transport.ts";
import { ChurnSet } from "../../../support/churn.ts";
import { afterUnref, endsWithin } from "../../../support/time.ts";
import { ApiCode, tolerate } from "../client/errors.ts";
import type { Session } from "../client/session.ts";
import type { Bounds } from "../storage/streams.ts";
import { addConsumer } from "./add-consumer.ts";
import { type NatsEntry, type Received, stampOf } from "./entry.ts";
import { type StreamView, startingAfter } from "./ephemeral.ts";
import { Fetcher } from "./fetcher.ts";

const KEEP_ALIVE_INTERVAL = 1500;
const LAST_PULL_TIME = 1000;

const IN_PROGRESS = Buffer.from("+WPI");
const NAK = Buffer.from("-NAK");

/** One that another instance has just created may not answer yet. */
export function findConsumer(session: Session, stream: string, name: string): Promise<ConsumerInfo | undefined> {
  return session.whileElecting(() =>
    session.call(() => session.jsm.consumers.info(stream, name)).catch(tolerate(ApiCode.consumerNotFound)),
  );
}

/** Leaves an existing one as it is. */
export async function ensureDurable(
  session: Session,
  stream: string,
  name: string,
  config: Partial<ConsumerConfig>,
): Promise<ConsumerInfo> {
  const existing = await findConsumer(session, stream, name);
  if (existing) return existing;
  const defaults = {
    ack_policy: AckPolicy.Explicit,
    // A dead instance's messages go to another after this long.
    ack_wait: nanos(LEASE_TIME),
    max_ack_pending: -1,
    max_waiting: 10_000,
  };
  try {
    return await addConsumer(session, stream, { durable_name: name, ...defaults, ...config });
  } catch (error) {
    // Servers refuse the loser of a race in several ways.
    const winner = await findConsumer(session, stream, name);
    if (!winner) throw error;
    return winner;
  }
}

/** A durable consumer that a group's instances pull from. */
export function durableQueue(view: StreamView, name: string, routes: number): Queue {
  const { session, stream, filter, bounds, isWorkQueue } = view;
  const find = (): Promise<[Bounds, ConsumerInfo | undefined]> =>
    Promise.all([bounds(), findConsumer(session, stream, name)]);
  return {
    async create(after) {
      const start = isWorkQueue ? {} : startingAfter(Math.min(...after.slice(0, routes)), await bounds());
      await ensureDurable(session, stream, name, { filter_subject: filter, ...start });
    },
    async delete() {
      await session.call(() => session.jsm.consumers.delete(stream, name)).catch(tolerate(ApiCode.consumerNotFound));
    },
    async progress() {
      const [{ base }, info] = await find();
      if (!info) return undefined;
      const start = (info.config.opt_start_seq ?? 1) - 1;
      const delivered = Math.max(start, info.delivered.stream_seq);
      const floor = info.num_ack_pending === 0 ? delivered : Math.max(start, info.ack_floor.stream_seq);
      const onEveryRoute = (sequence: number): Positions => new Array<number>(routes).fill(base + sequence);
      return { floors: onEveryRoute(floor), positions: onEveryRoute(delivered), pending: info.num_ack_pending };
    },
    async open({ draining }) {
      const [{ base }, info] = await find();
      return info && new NatsQueueReader(view, name, base, draining);
    },
  };
}

class NatsQueueReader implements QueueReader {
  readonly #view: StreamView;
  readonly #base: number;
  readonly #fetcher: Fetcher;
  /** All that has arrived and is not acked. */
  readonly #held = new ChurnSet<Received>();
  #cancelKeepAlive: () => void;

  constructor(view: StreamView, name: string, base: number, stop: AbortSignal) {
    this.#view = view;
    this.#base = base;
    this.#fetcher = new Fetcher(view.session, view.stream, name, stop, (message) => this.#held.add(message));
    this.#cancelKeepAlive = afterUnref(KEEP_ALIVE_INTERVAL, this.#keepAlive);
  }

  async read(limit: FetchLimit): Promise<Entry[]> {
    return (await this.#fetcher.fetch(limit)).map((message) => this.#entryOf(message));
  }

  ack(entry: Entry): void {
    const { message, position, stamp } = entry as NatsEntry;
    this.#held.delete(message);
    // After the stream was replaced, an old ack would settle whichever message now has its sequence.
    if (position - stamp.sequence === this.#base) this.#view.session.send(message.reply as string);
  }

  redeliveries(entry: Entry): number {
    return (entry as NatsEntry).stamp.deliveries - 1;
  }

  async close(skips?: (entry: Entry) => boolean): Promise<void> {
    const { session } = this.#view;
    await endsWithin(LAST_PULL_TIME, this.#fetcher.letPullEnd());
    this.#cancelKeepAlive();
    await this.#fetcher.close(true);
    for (const message of this.#held) {
      const entry = this.#entryOf(message);
      if (skips?.(entry)) this.ack(entry);
      else session.send(message.reply as string, NAK);
    }
    await session.call(() => session.nc.flush());
  }

  #entryOf(message: Received): NatsEntry {
    return this.#view.entry(message, stampOf(message.reply as string), this.#base);
  }

  readonly #keepAlive = (): void => {
    for (const { reply } of this.#held) this.#view.session.send(reply as string, IN_PROGRESS);
    this.#cancelKeepAlive = afterUnref(KEEP_ALIVE_INTERVAL, this.#keepAlive);
  };
}
