import { hasCode, LanebusError } from "../errors.ts";
import { partitionOf } from "../event/partition.ts";
import { Bell } from "../support/async.ts";
import { ChurnMap, ChurnSet } from "../support/churn.ts";
import { Fifo } from "../support/fifo.ts";
import { after, type Cancel, idlyAfter } from "../support/time.ts";
import { asBrokerError } from "../transport/errors.ts";
import type { Body, Connection } from "../transport/port.ts";
import { findOversize } from "./size.ts";
import { type Address, type MiddlewareCall, Ticket } from "./ticket.ts";

const MAX_BATCH_BYTES = 1024 * 1024;
const MAX_EVENTS_IN_OUTAGE = 100_000;
const MAX_BYTES_IN_OUTAGE = 64 * 1024 * 1024;
const FIRST_PAUSE = 25;
const LONGEST_PAUSE = 500;

export interface Connector {
  /** The connection, if it has been made. */
  readonly connection: Connection | undefined;
  connect(): Promise<Connection>;
}

/**
 * Sends the publishes of one tick as batches, and resends them through an outage. A key's next event leaves only when
 * its last is settled, or with it in one atomic batch, because a broker can refuse one event and take the next.
 */
export class Batcher {
  readonly #connector: Connector;
  readonly #timeout: number;
  readonly #unanswered = new ChurnSet<Ticket>();
  readonly #lastOfKey = new ChurnMap<string, Ticket>();
  readonly #ready = new Fifo<Ticket>();
  readonly #emptied = new Bell();
  #unansweredBytes = 0;
  #appendsInFlight = 0;
  /** A flush is on its way: after this tick, a pause, or connecting. */
  #flushPending = false;
  #outage: LanebusError | undefined;
  #pause = FIRST_PAUSE;
  #progressAt = 0;
  #cancelPause: Cancel | undefined;
  #cancelExpiry: Cancel | undefined;

  constructor(connector: Connector, timeout: number) {
    this.#connector = connector;
    this.#timeout = timeout;
  }

  /** When the broker last took or refused an event for good, by `performance.now`. */
  get progressAt(): number {
    return this.#progressAt;
  }

  send(address: Address, body: Body): Promise<void> {
    return new Promise((resolve, reject) => {
      const ticket = this.reserve(address, (error) => (error ? reject(error) : resolve()));
      this.fill(ticket, body);
    });
  }

  /** Takes a place in the key's order, to `fill` or `withdraw`. */
  reserve(address: Address, answer: (error?: unknown) => void, call?: MiddlewareCall): Ticket {
    if (this.#outage) this.#refuseIfFull(this.#outage);
    const ticket = new Ticket(address, answer);
    ticket.call = call;
    this.#unanswered.add(ticket);
    if (ticket.key !== undefined) {
      const last = this.#lastOfKey.get(ticket.key);
      const next = last && call?.parent && this.#firstToPass(last, call);
      ticket.predecessor = next ? next.predecessor : last;
      ticket.successor = next;
      if (ticket.predecessor) ticket.predecessor.successor = ticket;
      if (next) next.predecessor = ticket;
      else this.#lastOfKey.set(ticket.key, ticket);
    }
    this.#cancelExpiry ??= idlyAfter(this.#timeout, this.#expire);
    return ticket;
  }

  fill(ticket: Ticket, body: Body): void {
    if (!ticket.answer) return;
    ticket.body = body;
    ticket.filled = true;
    this.#unansweredBytes += body.length;
    this.#offer(ticket);
  }

  /** Answers with `error`, and lets the key's later events pass. */
  withdraw(ticket: Ticket, error?: unknown): void {
    if (!ticket.answer) return;
    this.#answer(ticket, error);
    if (ticket.filled) return;
    ticket.filled = true;
    this.#offer(ticket);
  }

  async flushed(): Promise<void> {
    while (this.#unanswered.size > 0) await this.#emptied.wait();
  }

  close(error: LanebusError): void {
    for (const ticket of this.#unanswered) this.#answer(ticket, error);
    this.#ready.takeAll();
    this.#cancelPause?.();
    this.#cancelExpiry?.();
  }

  /**
   * A publish that middleware makes stands where the outer call stands, just ahead of it. Behind that call, or behind a
   * later one that is still in its middleware, it could wait for ever.
   */
  #firstToPass(last: Ticket, { order, parent }: MiddlewareCall): Ticket | undefined {
    for (let outer = parent; outer; outer = outer.parent) {
      const own = outer.tickets.find((ticket) => ticket.key === last.key && this.#unanswered.has(ticket));
      if (own) return own;
    }
    let first: Ticket | undefined;
    for (let ticket: Ticket | undefined = last; ticket; ticket = ticket.predecessor) {
      if (ticket.call && ticket.call.order <= order) break;
      if (!ticket.filled) first = ticket;
    }
    return first;
  }

  #refuseIfFull(cause: LanebusError): void {
    if (this.#unanswered.size < MAX_EVENTS_IN_OUTAGE && this.#unansweredBytes < MAX_BYTES_IN_OUTAGE) return;
    throw new LanebusError(
      "PUBLISH_OVERFLOW",
      `${this.#unanswered.size} publishes are already waiting for the broker, so this one was not sent. Publish it again later. ${cause.message}`,
      { cause },
    );
  }

  #offer(ticket: Ticket): void {
    if (!ticket.filled || ticket.predecessor || ticket.inFlight) return;
    this.#ready.push(ticket);
    this.#flushSoon();
  }

  #flushSoon(): void {
    if (this.#flushPending) return;
    this.#flushPending = true;
    // A promise job, unlike queueMicrotask, allocates no async resource and is never faked by a test runner.
    void Promise.resolve().then(this.#flush);
  }

  readonly #flush = (): void => {
    const { connection } = this.#connector;
    if (!connection && this.#unanswered.size > 0) {
      this.#connector.connect().then(this.#flush, (error) => this.#failToConnect(asBrokerError(error)));
      return;
    }
    while (connection && this.#ready.length > 0 && this.#appendsInFlight < connection.batching.parallel) {
      const batch = this.#takeBatch(connection);
      if (batch.length > 0) this.#append(connection, batch);
    }
    if (!connection) this.#dropAnswered();
    this.#flushPending = false;
  };

  #failToConnect(error: LanebusError): void {
    if (error.code === "UNAVAILABLE") this.#outage = error;
    else for (const ticket of this.#unanswered) this.withdraw(ticket, error);
    this.#dropAnswered();
    this.#flushAfterPause();
  }

  #dropAnswered(): void {
    const waiting: Ticket[] = [];
    for (let ticket = this.#ready.shift(); ticket; ticket = this.#ready.shift()) {
      if (ticket.answer) waiting.push(ticket);
      else this.#retire(ticket);
    }
    for (const ticket of waiting) this.#ready.push(ticket);
  }

  #flushAfterPause(): void {
    if (this.#unanswered.size === 0) {
      this.#flushPending = false;
      return;
    }
    this.#flushPending = true;
    this.#cancelPause?.();
    this.#cancelPause = after(this.#pause, this.#flush);
    this.#pause = Math.min(this.#pause * 2, LONGEST_PAUSE);
  }

  #takeBatch({ batching, partitions, maxEventSize }: Connection): Ticket[] {
    const batch: Ticket[] = [];
    let bytes = 0;
    while (batch.length < batching.size && bytes < MAX_BATCH_BYTES) {
      let ticket = this.#ready.shift();
      if (!ticket) break;
      // An event with a note came from the broker, perhaps from other software, and must be able to go back.
      const oversize =
        ticket.note === undefined && findOversize(ticket.type, ticket.body, maxEventSize, "the broker's limit");
      if (oversize) this.#answer(ticket, oversize);
      if (!ticket.answer) {
        this.#retire(ticket);
        continue;
      }
      const partition = ticket.key === undefined ? undefined : partitionOf(ticket.key, partitions);
      do {
        ticket.partition = partition;
        ticket.inFlight = true;
        bytes += ticket.body.length;
        batch.push(ticket);
        ticket = batching.atomic ? ticket.successor : undefined;
      } while (
        ticket?.filled &&
        ticket.answer &&
        ticket.body.length * 3 <= maxEventSize &&
        batch.length < batching.size &&
        bytes < MAX_BATCH_BYTES
      );
    }
    return batch;
  }

  #append(connection: Connection, batch: Ticket[]): void {
    this.#appendsInFlight++;
    connection.append(batch).then(
      (results) => this.#conclude(batch, results),
      (error) => this.#conclude(batch, new Array(batch.length).fill(asBrokerError(error))),
    );
  }

  #conclude(batch: Ticket[], results: readonly (LanebusError | undefined)[]): void {
    const now = performance.now();
    const outage = results.find((error) => hasCode(error, "UNAVAILABLE"));
    this.#appendsInFlight--;
    this.#outage = outage;
    if (outage) this.#flushAfterPause();
    else this.#pause = FIRST_PAUSE;
    for (let index = 0; index < batch.length; index++) {
      const ticket = batch[index] as Ticket;
      const error = results[index];
      ticket.inFlight = false;
      if (error?.code === "UNAVAILABLE") {
        ticket.refusedAt ??= now;
        // The progress of other events must not keep this one trying for ever.
        if (now - ticket.refusedAt >= this.#timeout) this.#answer(ticket, this.#timedOut());
        this.#offer(ticket);
        continue;
      }
      this.#progressAt = now;
      this.#answer(ticket, error);
      this.#retire(ticket);
    }
    if (this.#ready.length > 0) this.#flushSoon();
  }

  #answer(ticket: Ticket, error: unknown): void {
    const { answer } = ticket;
    if (!answer) return;
    ticket.answer = undefined;
    this.#unanswered.delete(ticket);
    this.#unansweredBytes -= ticket.body.length;
    answer(error);
    if (this.#unanswered.size === 0) this.#emptied.ring();
  }

  #retire(ticket: Ticket): void {
    const { key, successor } = ticket;
    if (successor) {
      // A dead ticket in the old heap would keep a busy key's whole chain alive.
      ticket.successor = undefined;
      successor.predecessor = undefined;
      this.#offer(successor);
    } else if (key !== undefined) this.#lastOfKey.delete(key);
  }

  readonly #expire = (): void => {
    const now = performance.now();
    let error: LanebusError | undefined;
    this.#cancelExpiry = undefined;
    for (const ticket of this.#unanswered) {
      const left = Math.max(ticket.issuedAt, this.#progressAt) + this.#timeout - now;
      if (left > 0) {
        this.#cancelExpiry ??= idlyAfter(left, this.#expire);
        return;
      }
      error ??= this.#timedOut();
      this.withdraw(ticket, error);
    }
  };

  #timedOut(): LanebusError {
    const cause = this.#outage;
    const why = cause?.message ?? this.#connector.connection?.problem() ?? "";
    return new LanebusError(
      "PUBLISH_TIMEOUT",
      `The broker confirmed nothing for ${this.#timeout} ms. The event may or may not be stored: publish it again with the same id. ${why}`.trim(),
      { cause },
    );
  }
}
