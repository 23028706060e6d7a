import { type Msg, nanos } from "@nats-io/transport-node";
import type { BrokerClock } from "../../../kit/broker-clock.ts";
import { ackSubjectOf, readStoredHeaders } from "../client/internals.ts";
import { stampOf } from "../consume/entry.ts";
import { Fetcher } from "../consume/fetcher.ts";
import { ensureDurable, findConsumer } from "../consume/queue.ts";
import { DUPLICATE_WINDOW, type Streams } from "../storage/streams.ts";
import { dueOf, steadyNow, walkDelayed } from "./due-times.ts";

/** It is never replaced: a cluster with a server down is slow to do that, and its replicas can then disagree. */
const CONSUMER = "LANEBUS_FORWARDER";
/** Forwarding waits while this goes on. */
const RESCAN_TIME = 2000;
/** The event stream still drops a second copy of what was forwarded this long ago. */
const RECENTLY = DUPLICATE_WINDOW / 2;
/** The server reads a duration as 64-bit nanoseconds, so a very long wait is taken in steps. */
const LONGEST_WAIT = 30 * 86_400_000;

/** A message that waits on the server. */
export interface Expected {
  readonly reply: string;
  readonly due: number;
  readonly size: number;
}

/** The durable consumer of the delayed stream. Its timers keep every event safe, whatever becomes of a forwarder. */
export class DelayConsumer {
  readonly #streams: Streams;
  readonly #clock: BrokerClock;
  readonly #stream: string;

  constructor(streams: Streams, clock: BrokerClock) {
    this.#streams = streams;
    this.#clock = clock;
    this.#stream = streams.names.stream("delayed");
  }

  /** First tells `expect` of what was given out before, and would come again only by the server's timers. */
  async open(
    stop: AbortSignal,
    expect: (message: Expected) => void,
    receive: (message: Msg) => void,
  ): Promise<Fetcher> {
    const { messages } = (await this.#streams.info("delayed")).state;
    const info = await ensureDurable(this.#streams.session, this.#stream, CONSUMER, {});
    const { ack_floor: floor, delivered, num_ack_pending } = info;
    // A server that was killed can bring back messages that were forwarded, and nothing says which they are.
    const dueAfter = messages > num_ack_pending + info.num_pending ? steadyNow(this.#clock) - RECENTLY : -Infinity;
    const deadline = performance.now() + RESCAN_TIME;
    const unacked = num_ack_pending > 0 ? walkDelayed(this.#streams, floor.stream_seq) : [];
    for await (const stored of unacked) {
      const { seq, timestamp, data } = stored;
      if (seq > delivered.stream_seq || performance.now() > deadline || stop.aborted) break;
      const reply = ackSubjectOf(this.#stream, CONSUMER, seq, timestamp);
      const due = dueOf(this.#clock, stampOf(reply).time, readStoredHeaders(stored));
      if (due > dueAfter) expect({ reply, due, size: data.length });
    }
    return new Fetcher(this.#streams.session, this.#stream, CONSUMER, stop, receive);
  }

  /** Removes the message. */
  ack(reply: string): void {
    this.#streams.session.send(reply);
  }

  nak(reply: string, delay: number): void {
    const wait = nanos(Math.ceil(Math.min(delay, LONGEST_WAIT)));
    this.#streams.session.send(reply, delay > 0 ? `-NAK {"delay":${wait}}` : "-NAK");
  }

  /** A server that was killed can bring back messages that it knows to be acked, and would keep them for ever. */
  async removeAcked(stop: AbortSignal): Promise<void> {
    const askedAt = this.#clock.now();
    const floor = (await findConsumer(this.#streams.session, this.#stream, CONSUMER))?.ack_floor.stream_seq;
    if (!floor) return;
    for await (const { seq, time } of walkDelayed(this.#streams, 0)) {
      // A message that is newer than the floor belongs to a stream that has replaced the floor's.
      if (seq > floor || time.getTime() >= askedAt || stop.aborted) return;
      // A purge would make the consumer forget what is not acked.
      await this.#streams.delete("delayed", seq);
    }
  }
}
