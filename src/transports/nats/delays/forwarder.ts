import type { Msg } from "@nats-io/transport-node";
import { LanebusError } from "../../../errors.ts";
import { readOrUnreadable } from "../../../event/envelope.ts";
import { taskGroup } from "../../../kit/assignment.ts";
import type { BrokerClock } from "../../../kit/broker-clock.ts";
import { FaultSet } from "../../../kit/faults.ts";
import { Reopening } from "../../../kit/reopening.ts";
import type { Assignment, FetchLimit } from "../../../port/transport.ts";
import { Condition, onAbort } from "../../../support/async.ts";
import { DueQueue } from "../../../support/due-queue.ts";
import { afterUnref, every, sleep } from "../../../support/time.ts";
import { readHeaders } from "../client/internals.ts";
import { fromStored, type Received, type Stamp, stampOf } from "../consume/entry.ts";
import type { Fetcher } from "../consume/fetcher.ts";
import { headersOf, type Message } from "../publish/writer.ts";
import { Header } from "../storage/names.ts";
import type { Streams } from "../storage/streams.ts";
import { DelayConsumer, type Expected } from "./consumer.ts";
import { dueOf, steadyNow } from "./due-times.ts";

/** An event waits this long, at the end, in memory, where events due close together can be put in order. */
const LOOKAHEAD = 1000;
const MAX_HELD: FetchLimit = { events: 4096, bytes: 16 * 1024 * 1024 };
const MAX_LOOKUPS = 512;
const MAX_WRITE = 512;
/** About 30 MB of them. */
const MAX_EXPECTED = 128 * 1024;
/** Events that are due within `SOON` have this much more room, so that far-off ones cannot crowd them out. */
const ROOM_FOR_SOON = 32 * 1024;
const SOON = 60_000;
const CLEANUP_INTERVAL = 5000;
const OUTAGE_PAUSE = 100;
const REFUSAL_PAUSE = 1000;
const OVERSIZE_PAUSE = 30_000;

interface DueEvent {
  readonly message: Received;
  readonly reply: string;
  readonly stamp: Stamp;
  /** The same at each delivery, so that a forward whose ack was lost is not stored twice. */
  readonly id: string;
  readonly key: string | undefined;
  readonly due: number;
}

/** The server can refuse one message and take the next, so a round has one of each key. */
function inRounds(batch: readonly DueEvent[]): DueEvent[][] {
  const rounds: DueEvent[][] = [];
  const counts = new Map<string | undefined, number>();
  for (const held of batch) {
    const round = counts.get(held.key) ?? 0;
    if (held.key !== undefined) counts.set(held.key, round + 1);
    rounds[round] ??= [];
    rounds[round].push(held);
  }
  return rounds;
}

/** Moves delayed events to the event stream as they fall due. */
export class Forwarder {
  readonly #streams: Streams;
  readonly #clock: BrokerClock;
  readonly #consumer: DelayConsumer;
  readonly #faults: FaultSet;
  readonly #held = new DueQueue<DueEvent>();
  /** The events that were left to the server's timers, by sequence. */
  readonly #expected = new Map<number, Omit<Expected, "size">>();
  readonly #expectedByDue = new DueQueue<number>();
  /** Of all that are held, the refused included. The server delivers them again every few seconds. */
  readonly #heldIds = new Set<string>();
  readonly #refused: DueEvent[] = [];
  readonly #refusedKeys = new Set<string>();
  readonly #changed = new Condition();
  /** While it is not, the server may have given out earlier events that this has not seen. */
  #isPulling = false;
  #largestExpected = 0;
  #retryAt = Infinity;
  #heldBytes = 0;

  constructor(streams: Streams, clock: BrokerClock, report: (error: LanebusError) => void) {
    this.#streams = streams;
    this.#clock = clock;
    this.#consumer = new DelayConsumer(streams, clock);
    // Publishers and the heartbeat report these.
    this.#faults = new FaultSet((error) => {
      if (error.code !== "UNAVAILABLE" && error.code !== "BROKER_FULL") report(error);
    });
  }

  async run(assignment: Assignment): Promise<void> {
    await taskGroup(assignment, ({ draining }) => {
      onAbort(draining, this.#changed.notify);
      return [this.#collect(draining), this.#forward(draining), this.#cleanUp(draining)];
    });
    for (const { reply } of [...this.#refused, ...this.#held.items()]) this.#consumer.nak(reply, 0);
  }

  #now(): number {
    return steadyNow(this.#clock);
  }

  async #collect(stop: AbortSignal): Promise<void> {
    const open = async (): Promise<Fetcher> => {
      const fetcher = await this.#consumer.open(stop, this.#expect, this.#receive);
      this.#isPulling = true;
      this.#changed.notify();
      return fetcher;
    };
    const fetchers = new Reopening(open, stop, this.#faults, (fetcher) => {
      this.#isPulling = false;
      return fetcher.close(true);
    });
    while (!stop.aborted) {
      // A pull must take more than a bus publishes in one round trip, or a short delay waits behind a burst of long ones.
      const limit = { events: MAX_HELD.events - this.#heldIds.size, bytes: MAX_HELD.bytes - this.#heldBytes };
      if (limit.events > 0 && limit.bytes > 0) await fetchers.use((fetcher) => fetcher.fetch(limit));
      else await this.#changed.wait();
    }
    await fetchers.close();
  }

  #cleanUp(stop: AbortSignal): Promise<void> {
    return every(CLEANUP_INTERVAL, stop, () => this.#consumer.removeAcked(stop));
  }

  readonly #receive = (message: Msg): void => {
    const reply = message.reply as string;
    const stamp = stampOf(reply);
    const known = this.#expected.get(stamp.sequence);
    // Once the server's clock has gone back, a stamp no longer tells how long its event has waited.
    const isKnown = known !== undefined && stampOf(known.reply).time === stamp.time;
    const due = isKnown ? known.due : dueOf(this.#clock, stamp.time, readHeaders(message));
    const wait = due - this.#now();
    if (wait <= LOOKAHEAD) {
      this.#expected.delete(stamp.sequence);
      this.#hold(message, reply, due);
    } else {
      this.#consumer.nak(reply, wait - LOOKAHEAD / 2);
      this.#expect({ reply, due, size: message.data.length });
    }
  };

  readonly #expect = ({ reply, due, size }: Expected): void => {
    const { sequence } = stampOf(reply);
    const room = MAX_EXPECTED + (due - this.#now() <= SOON ? ROOM_FOR_SOON : 0);
    if (this.#expected.size >= room || this.#expected.has(sequence)) return;
    this.#expected.set(sequence, { reply, due });
    this.#expectedByDue.add(due, sequence);
    this.#largestExpected = Math.max(this.#largestExpected, size);
    this.#changed.notify();
  };

  #hold(message: Received, reply: string, due: number): void {
    const stamp = stampOf(reply);
    const id = `${stamp.sequence}@${stamp.time}`;
    if (this.#heldIds.has(id)) return;
    this.#held.add(due, { message, reply, stamp, id, due, key: readOrUnreadable("", "", message.data).key });
    this.#heldIds.add(id);
    this.#heldBytes += message.data.length;
    this.#changed.notify();
  }

  #forget({ id, message }: DueEvent): void {
    this.#heldIds.delete(id);
    this.#heldBytes -= message.data.length;
    this.#changed.notify();
  }

  async #forward(stop: AbortSignal): Promise<void> {
    const expected = this.#expectedByDue;
    while (!stop.aborted) {
      if (this.#now() >= this.#retryAt) this.#retryRefused();
      const nextDue = Math.min(this.#held.nextDue, expected.nextDue);
      const wait = this.#isPulling ? Math.min(nextDue, this.#retryAt) - this.#now() : Infinity;
      if (wait > 0) await this.#changed.waitAtMost(wait, afterUnref);
      else if (this.#held.nextDue < expected.nextDue) await this.#forwardDue();
      else await this.#fetchLate(stop);
    }
  }

  /** A busy server's timers are late, and not all alike, so a later event of a key could come back first. */
  async #fetchLate(stop: AbortSignal): Promise<void> {
    const expected = this.#expectedByDue;
    const { nextDue } = expected;
    const late = expected.takeDue(this.#now(), Math.min(MAX_LOOKUPS, MAX_HELD.bytes / this.#largestExpected));
    const fetch = async (sequence: number): Promise<void> => {
      const known = this.#expected.get(sequence);
      const message = known && (await this.#lookUp(stampOf(known.reply)));
      if (this.#expected.delete(sequence) && message) this.#hold(message, known.reply, known.due);
    };
    const results = await Promise.allSettled(late.map(fetch));
    const failed = late.filter((_, index) => results[index]?.status === "rejected");
    for (const sequence of failed) expected.add(nextDue, sequence);
    if (failed.length > 0) await sleep(OUTAGE_PAUSE, stop);
  }

  async #lookUp({ sequence, time }: Stamp): Promise<Received | undefined> {
    const stored = await this.#streams.get("delayed", { seq: sequence });
    // A stream that was made anew has other messages under the same numbers.
    if (!stored || Math.abs(stored.time.getTime() - time) >= 2) return undefined;
    return fromStored(stored)[0];
  }

  async #forwardDue(): Promise<void> {
    const batch = this.#held.takeDue(Math.min(this.#now(), this.#expectedByDue.nextDue), MAX_WRITE);
    for (const round of inRounds(await this.#withoutDeleted(batch))) {
      const isBlocked = ({ key }: DueEvent): boolean => key !== undefined && this.#refusedKeys.has(key);
      this.#refused.push(...round.filter(isBlocked));
      const sent = round.filter((held) => !isBlocked(held));
      const results = await this.#streams.writer.write(sent.map((held) => this.#copyOf(held)));
      for (const [index, held] of sent.entries()) {
        const result = results[index];
        if (result instanceof LanebusError) this.#refuse(held, result);
        else {
          this.#consumer.ack(held.reply);
          this.#forget(held);
        }
      }
    }
    if (this.#refused.length === 0) this.#faults.clear(this);
  }

  /** It stays here, and its key's later events behind it, since those could pass it on the server. */
  #refuse(held: DueEvent, error: LanebusError): void {
    this.#faults.set(this, error);
    if (error.code === "EVENT_TOO_LARGE") {
      this.#consumer.nak(held.reply, OVERSIZE_PAUSE);
      this.#forget(held);
      return;
    }
    const pause = error.code === "UNAVAILABLE" ? OUTAGE_PAUSE : REFUSAL_PAUSE;
    this.#retryAt = Math.min(this.#retryAt, this.#now() + pause);
    this.#refused.push(held);
    if (held.key !== undefined) this.#refusedKeys.add(held.key);
  }

  #retryRefused(): void {
    for (const held of this.#refused.splice(0)) this.#held.add(held.due, held);
    this.#refusedKeys.clear();
    this.#retryAt = Infinity;
  }

  /** Deleting a group deletes what was sent to it. One that is left out by mistake is not acked, and so comes again. */
  async #withoutDeleted(batch: readonly DueEvent[]): Promise<DueEvent[]> {
    const isKept = ({ message, stamp }: DueEvent): Promise<unknown> | boolean =>
      this.#streams.names.addressOf(message.subject).to === undefined || this.#lookUp(stamp).catch(() => true);
    const kept = await Promise.all(batch.map(isKept));
    for (const [index, held] of batch.entries()) if (!kept[index]) this.#forget(held);
    return batch.filter((_, index) => kept[index]);
  }

  #copyOf({ message, id, due }: DueEvent): Message {
    const { names } = this.#streams;
    const { route, to, type } = names.addressOf(message.subject);
    return {
      subject: names.event("events", route, to, type),
      body: message.data,
      headers: headersOf({
        [Header.messageId]: id,
        [Header.due]: Math.ceil(due + this.#clock.stepped),
        [Header.note]: readHeaders(message)?.get(Header.note) || undefined,
      }),
    };
  }
}
