import { AckPolicy } from "@nats-io/jetstream";
import { type Msg, nanos } from "@nats-io/transport-node";
import { Bell, onAbort } from "../../support/async.ts";
import { idlyAfter } from "../../support/time.ts";
import { unavailable } from "../../transport/errors.ts";
import type { Ledger } from "../../transport/log/ledger.ts";
import type { Room } from "../../transport/port.ts";
import { newToken } from "../../transport/token.ts";
import { dueOf } from "./delays.ts";
import { stampOf } from "./entry.ts";
import { ApiCode, tolerate } from "./errors.ts";
import { type Forwarded, isForwarded, readForwarded, storeForwarded } from "./forwarded.ts";
import { Header, type Names } from "./names.ts";
import { Puller } from "./puller.ts";
import { REQUEST_TIMEOUT, type Session } from "./session.ts";
import { READER_IDLE_LIMIT } from "./slice.ts";
import type { Streams } from "./streams.ts";
import { Timetable, type Waiting } from "./timetable.ts";

/** So that nothing is ever delivered twice. */
const ACK_WAIT = 100 * 365 * 86_400_000;
/** Large, so that the server goes on sending while the headers are parsed. */
const PULL: Room = { events: 16_384, bytes: 4 * 1024 * 1024 };
const BATCH: Room = { events: 512, bytes: 8 * 1024 * 1024 };
/** A stored message that takes this long to be delivered was lost on the way. */
const DELIVERY_TIME = 5000;
/** The message that a scan waits for may be deleted, and never come. */
const BEHIND_PAUSE = 100;
const PASS_OVER_TIME = 30_000;

export interface ScanSetup {
  readonly session: Session;
  readonly names: Names;
  readonly streams: Streams;
  readonly ledger: Ledger;
}

/** A work queue takes one consumer, and that one must start at its beginning. */
async function replaceConsumer(session: Session, stream: string): Promise<string> {
  const { nc, jsm, apiPrefix } = session;
  const listing = await session.call(() =>
    nc.request(`${apiPrefix}.CONSUMER.NAMES.${stream}`, "", { timeout: REQUEST_TIMEOUT }),
  );
  for (const name of listing.json<{ consumers?: string[] }>().consumers ?? [])
    await session.call(() => jsm.consumers.delete(stream, name)).catch(tolerate(ApiCode.consumerNotFound));
  const config = {
    durable_name: `LANEBUS_FORWARDER_${newToken()}`,
    headers_only: true,
    mem_storage: true,
    ack_policy: AckPolicy.Explicit,
    ack_wait: nanos(ACK_WAIT),
    max_ack_pending: -1,
    inactive_threshold: nanos(READER_IDLE_LIMIT),
  };
  return (await session.call(() => jsm.consumers.add(stream, config))).name;
}

/**
 * One reading of the delayed stream's headers, from its start, which gives its messages in order of due time. The
 * server's own timers would not: they are late on a busy server, and not all alike. Any trouble ends the scan.
 */
export class DelayScan {
  readonly #setup: ScanSetup;
  readonly #consumer: string;
  readonly #byEarlierScans: Forwarded | undefined;
  readonly #puller: Puller;
  readonly #stopped = new AbortController();
  readonly #timetable = new Timetable();
  readonly #changed = new Bell();
  #ackPrefix = "";
  #last = { sequence: 0, consumerSequence: 0, time: 0 };
  /** No message that is yet to be read is due sooner. */
  #completeUntil = 0;
  #lookedAt: number;
  #awaited = { sequence: 0, since: 0 };
  #passedOver = { due: Infinity, until: Infinity };

  private constructor(setup: ScanSetup, consumer: string, forwarded: Forwarded | undefined) {
    this.#setup = setup;
    this.#consumer = consumer;
    this.#byEarlierScans = forwarded;
    this.#puller = new Puller(setup.session, setup.names.stream("delayed"), consumer, this.#stopped.signal);
    this.#lookedAt = setup.ledger.now();
  }

  static async open(setup: ScanSetup): Promise<DelayScan> {
    const { session, names, streams, ledger } = setup;
    const consumer = await replaceConsumer(session, names.stream("delayed")).catch(streams.rethrow);
    return new DelayScan(setup, consumer, await readForwarded(ledger));
  }

  /** Must run beside `takeDue`. */
  async read(stop: AbortSignal): Promise<void> {
    onAbort(stop, () => this.#stopped.abort());
    onAbort(stop, this.#changed.ring);
    while (!stop.aborted) {
      for (const message of await this.#puller.pull(PULL)) this.#note(message);
      this.#changed.ring();
    }
  }

  /** Waits for the next messages to fall due. Undefined at `stop`, and when it is time for a new scan. */
  async takeDue(stop: AbortSignal): Promise<Waiting[] | undefined> {
    const { ledger } = this.#setup;
    const timetable = this.#timetable;
    while (!stop.aborted && ledger.now() < this.#passedOver.until) {
      const now = ledger.now();
      const isUnsure = timetable.nextDue <= now && timetable.nextDue > this.#completeUntil;
      if (isUnsure || now >= this.#lookedAt + DELIVERY_TIME) await this.#lookAhead();
      const until = Math.min(now, this.#completeUntil);
      const batch = timetable.takeDue(until, BATCH);
      if (batch.length > 0) return batch;
      if (timetable.horizon <= until || stop.aborted) break;
      const wait = timetable.nextDue <= now ? BEHIND_PAUSE : timetable.nextDue - ledger.now();
      await this.#changed.waitAtMost(Math.min(wait, DELIVERY_TIME), idlyAfter);
    }
    return undefined;
  }

  /** It comes again, in its place. */
  putBack(waiting: Waiting): void {
    this.#timetable.add(waiting);
  }

  /** Leaves it to the next scan. */
  passOver({ due }: Waiting): void {
    const until = Math.min(this.#passedOver.until, this.#setup.ledger.now() + PASS_OVER_TIME);
    this.#passedOver = { due: Math.min(due, this.#passedOver.due), until };
  }

  /** Ends a batch. The rest of it must have been put back or passed over. */
  settle(forwarded: readonly Waiting[]): void {
    if (forwarded.length === 0) return;
    const { session, names, ledger } = this.#setup;
    const dueBefore = Math.min(this.#timetable.nextDue, this.#passedOver.due, ledger.now());
    storeForwarded(session, names, { sequence: this.#last.sequence, time: this.#last.time, dueBefore });
    for (const waiting of forwarded) this.#ack(waiting);
  }

  /** The next scan deletes the consumer, or else the server does. Deleting it here could drop the last acks. */
  close(): Promise<void> {
    return this.#puller.close(false);
  }

  #note({ reply = "", headers }: Msg): void {
    const stamp = stampOf(reply);
    const { sequence, consumerSequence, time } = stamp;
    if (consumerSequence !== this.#last.consumerSequence + 1) throw unavailable("A message from NATS went missing");
    this.#ackPrefix ||= reply.slice(0, reply.indexOf(this.#consumer) + this.#consumer.length);
    this.#last = stamp;
    this.#completeUntil = Math.max(this.#completeUntil, time);
    const waiting = {
      due: dueOf(time, headers),
      sequence,
      consumerSequence,
      size: Number(headers?.get(Header.size)) || 0,
    };
    if (isForwarded(this.#byEarlierScans, stamp, waiting.due)) this.#ack(waiting);
    else this.#timetable.add(waiting);
  }

  /** A message is due no sooner than it was stored, so the first unread one says how far the timetable is complete. */
  async #lookAhead(): Promise<void> {
    const { streams, ledger } = this.#setup;
    const askedAt = ledger.now();
    const unread = await streams.get("delayed", { seq: this.#last.sequence + 1, next_by_subj: ">" });
    this.#lookedAt = askedAt;
    this.#completeUntil = Math.max(this.#completeUntil, unread?.time.getTime() ?? askedAt);
    if (!unread) return;
    if (unread.seq !== this.#awaited.sequence) this.#awaited = { sequence: unread.seq, since: askedAt };
    if (askedAt - this.#awaited.since >= DELIVERY_TIME) throw unavailable("A message from NATS went missing");
  }

  /** Removes the message. Its reply subject is built again, since a million of those would take too much memory. */
  #ack({ sequence, consumerSequence }: Waiting): void {
    this.#setup.session.tell(`${this.#ackPrefix}.1.${sequence}.${consumerSequence}.0.0`);
  }
}
