import { type Msg, nanos } from "@nats-io/transport-node";
import { hasCode, LanebusError } from "../../errors.ts";
import { Bell, ignore, onAbort } from "../../support/async.ts";
import { DueQueue } from "../../support/due-queue.ts";
import { idlyAfter, sleep } from "../../support/time.ts";
import { together } from "../../transport/duty.ts";
import type { Room, Tenure } from "../../transport/port.ts";
import { Reopening } from "../../transport/reopening.ts";
import { stampOf } from "./entry.ts";
import { Header, type Names } from "./names.ts";
import { Puller } from "./puller.ts";
import { ensureDurable, findConsumer } from "./queue.ts";
import type { Session } from "./session.ts";
import type { Streams } from "./streams.ts";
import { headersOf, type Message, type Writer } from "./writer.ts";

const CONSUMER = "LANEBUS_FORWARDER";
/** An event waits its last stretch in memory, where events due close together can be put in order. */
const LAST_STRETCH = 1000;
const RETRY_DELAY = 1000;
const SWEEP_INTERVAL = 5000;
const MAX_HELD: Room = { events: 4096, bytes: 16 * 1024 * 1024 };
const MAX_PULL = 512;
const MAX_WRITE = 512;
/** About 25 MB of them. */
const MAX_EXPECTED = 128 * 1024;
const OUTAGE_PAUSE = 100;

type Delayed = Pick<Msg, "subject" | "data" | "headers" | "reply">;

interface Held {
  readonly message: Delayed;
  readonly due: number;
}

interface ForwarderSetup {
  readonly session: Session;
  readonly names: Names;
  readonly streams: Streams;
  readonly writer: Writer;
  /** The broker's time. */
  now(): number;
  report(error: LanebusError): void;
}

/** One by one, since a purge would make the forwarder's consumer skip the others. */
export async function dropDelayed(names: Names, streams: Streams, group: string): Promise<void> {
  const { state } = await streams.info("delayed", ">");
  const subjects = Object.keys(state.subjects ?? {}).filter((subject) => names.addressOf(subject).to === group);
  const empty = async (subject: string): Promise<void> => {
    for (let seq = 1; ; ) {
      const message = await streams.get("delayed", { seq, next_by_subj: subject });
      if (!message) return;
      await streams.delete("delayed", message.seq);
      seq = message.seq + 1;
    }
  };
  await Promise.all(subjects.map(empty));
}

function dueOf({ reply, headers }: Delayed): number {
  return stampOf(reply as string).time + (Number(headers?.get(Header.delay)) || 0);
}

/** Moves delayed events to the event stream as they fall due. */
export class Forwarder {
  readonly #setup: ForwarderSetup;
  readonly #held = new DueQueue<Held>();
  /** The reply subjects of events that were left to the server's timers, by sequence. */
  readonly #expected = new Map<number, string>();
  readonly #expectedByDue = new DueQueue<number>();
  readonly #changed = new Bell();
  #largestExpected = 0;
  #heldEvents = 0;
  #heldBytes = 0;

  constructor(setup: ForwarderSetup) {
    this.#setup = setup;
  }

  async run(tenure: Tenure): Promise<void> {
    onAbort(tenure.draining, this.#changed.ring);
    await together(tenure, ({ draining }) => [
      this.#collect(draining),
      this.#release(draining),
      this.#sweepOften(draining),
    ]);
    for (const { message } of this.#held.items()) this.#putBack(message, 0);
  }

  async #collect(stop: AbortSignal): Promise<void> {
    const { session, names, report } = this.#setup;
    const stream = names.stream("delayed");
    let reported = false;
    const open = async (): Promise<Pick<Puller, "pull"> & { close(): Promise<void> }> => {
      await ensureDurable(session, stream, CONSUMER, {});
      reported = false;
      const puller = new Puller(session, stream, CONSUMER, stop, (message) => this.#receive(message));
      return { pull: (room) => puller.pull(room), close: () => puller.close(true) };
    };
    const set = (_: object, error: LanebusError): void => {
      if (!reported && error.code !== "UNAVAILABLE") report(error);
      reported = true;
    };
    const pullers = new Reopening(open, stop, { set, clear() {} });
    onAbort(stop, this.#changed.ring);
    while (!stop.aborted) {
      const room = {
        events: Math.min(MAX_PULL, MAX_HELD.events - this.#heldEvents),
        bytes: MAX_HELD.bytes - this.#heldBytes,
      };
      if (room.events > 0 && room.bytes > 0) await pullers.use((puller) => puller.pull(room));
      else await this.#changed.wait();
    }
    await pullers.close();
  }

  async #sweepOften(stop: AbortSignal): Promise<void> {
    for (await sleep(SWEEP_INTERVAL, stop, idlyAfter); !stop.aborted; await sleep(SWEEP_INTERVAL, stop, idlyAfter))
      await this.#sweep(stop).catch(ignore);
  }

  /** A server that was killed can bring back messages that it knows to be acked, and would keep them for ever. */
  async #sweep(stop: AbortSignal): Promise<void> {
    const { session, names, streams, now } = this.#setup;
    const askedAt = now();
    const floor = (await findConsumer(session, names.stream("delayed"), CONSUMER))?.ack_floor.stream_seq ?? 0;
    for (let seq = 1; seq <= floor && !stop.aborted; ) {
      // With any narrower wildcard, server 2.9 can miss a message whose neighbours were deleted out of order.
      const message = await streams.get("delayed", { seq, next_by_subj: ">" });
      // A message that is newer than the floor belongs to a stream that has replaced the floor's.
      if (!message || message.seq > floor || message.time.getTime() >= askedAt) return;
      // A purge would make the consumer forget what is not acked.
      await streams.delete("delayed", message.seq);
      seq = message.seq + 1;
    }
  }

  #receive(message: Msg): void {
    const due = dueOf(message);
    const wait = due - this.#setup.now();
    const { sequence } = stampOf(message.reply as string);
    if (wait <= LAST_STRETCH) {
      this.#expected.delete(sequence);
      this.#hold(message);
      return;
    }
    this.#putBack(message, wait - LAST_STRETCH / 2);
    if (this.#expected.size >= MAX_EXPECTED || this.#expected.has(sequence)) return;
    this.#expected.set(sequence, message.reply as string);
    this.#expectedByDue.add(due, sequence);
    this.#largestExpected = Math.max(this.#largestExpected, message.data.length);
    this.#changed.ring();
  }

  /** A busy server's timers are late, and not all alike, so a later event of a key could come back first. */
  async #fetchIfLate(sequence: number): Promise<void> {
    const reply = this.#expected.get(sequence);
    if (reply === undefined) return;
    const stored = await this.#setup.streams.get("delayed", { seq: sequence }).catch(ignore);
    // A stream that was made anew has other messages under the same numbers.
    const same = stored && Math.abs(stored.time.getTime() - stampOf(reply).time) < 2;
    if (this.#expected.delete(sequence) && same)
      this.#hold({ subject: stored.subject, data: stored.data, headers: stored.header, reply });
  }

  #hold(message: Delayed): void {
    const due = dueOf(message);
    this.#held.add(due, { message, due });
    this.#heldEvents++;
    this.#heldBytes += message.data.length;
    this.#changed.ring();
  }

  async #release(stop: AbortSignal): Promise<void> {
    const { now } = this.#setup;
    while (!stop.aborted) {
      const expected = this.#expectedByDue;
      const batch = this.#held.takeDue(Math.min(now(), expected.nextDue), MAX_WRITE);
      if (batch.length > 0) await this.#forward(batch, stop);
      else if (expected.nextDue > now()) {
        await this.#changed.waitAtMost(Math.min(this.#held.nextDue, expected.nextDue) - now());
      } else {
        const most = Math.min(MAX_PULL, MAX_HELD.bytes / this.#largestExpected);
        await Promise.all(expected.takeDue(now(), most).map((sequence) => this.#fetchIfLate(sequence)));
      }
    }
  }

  async #forward(batch: readonly Held[], stop: AbortSignal): Promise<void> {
    const { session, writer } = this.#setup;
    const receipts = await writer.write(batch.map((held) => this.#copyOf(held)));
    if (receipts.some((receipt) => hasCode(receipt, "UNAVAILABLE"))) {
      // Put back, they could be passed by later events. The server drops the copies of those that it has stored.
      for (const held of batch) this.#held.add(held.due, held);
      return sleep(OUTAGE_PAUSE, stop);
    }
    batch.forEach(({ message }, index) => {
      if (receipts[index] instanceof LanebusError) this.#putBack(message, RETRY_DELAY);
      else session.tell(message.reply as string);
      this.#heldEvents--;
      this.#heldBytes -= message.data.length;
    });
    this.#changed.ring();
  }

  #copyOf({ message, due }: Held): Message {
    const { names } = this.#setup;
    const { route, to, type } = names.addressOf(message.subject);
    const { sequence, time } = stampOf(message.reply as string);
    return {
      subject: names.event("events", route, to, type),
      body: message.data,
      headers: headersOf({
        // The same each time, so that a forward whose ack was lost is not stored twice.
        [Header.messageId]: `${sequence}@${time}`,
        [Header.due]: Math.ceil(due),
        [Header.note]: message.headers?.get(Header.note) || undefined,
      }),
    };
  }

  #putBack({ reply }: Delayed, delay: number): void {
    // The server reads a duration as 64-bit nanoseconds, so a very long wait is taken in steps.
    const wait = nanos(Math.ceil(Math.min(delay, 30 * 86_400_000)));
    this.#setup.session.tell(reply as string, delay > 0 ? `-NAK {"delay":${wait}}` : "-NAK");
  }
}
