import { hasCode, LanebusError } from "../errors.ts";
import { partitionOf } from "../event/partition.ts";
import { asBrokerError, asOutage } from "../port/errors.ts";
import type { Body, Connection } from "../port/transport.ts";
import { Condition } from "../support/async.ts";
import { Backoff } from "../support/backoff.ts";
import { ChurnMap, ChurnSet } from "../support/churn.ts";
import { Fifo } from "../support/fifo.ts";
import { after, afterUnref, type Cancel } from "../support/time.ts";
import { newToken } from "../support/token.ts";
import { type Address, type MiddlewareCall, PendingPublish } from "./pending-publish.ts";
import { firstRun, SHORTEST_RUN } from "./run.ts";
import { findOversize } from "./size.ts";

const MAX_BATCH_BYTES = 1024 * 1024;
const MAX_EVENTS_IN_OUTAGE = 100_000;
const MAX_BYTES_IN_OUTAGE = 64 * 1024 * 1024;
/** Well within the time for which a broker that drops duplicates remembers a token. */
const TOKEN_TRUST_TIME = 30_000;

export interface Connector {
  /** The connection, if it has been made. */
  readonly connection: Connection | undefined;
  connect(): Promise<Connection>;
}

/**
 * Sends the publishes of one tick as batches, and resends them through an outage. A key's next event leaves only when
 * its last is settled, or with it in one atomic batch or run, because a broker can refuse one and take the next.
 */
export class Batcher {
  readonly #connector: Connector;
  readonly #timeout: number;
  readonly #unanswered = new ChurnSet<PendingPublish>();
  readonly #lastOfKey = new ChurnMap<string, PendingPublish>();
  readonly #ready = new Fifo<PendingPublish>();
  readonly #emptied = new Condition();
  #unansweredBytes = 0;
  #appendsInFlight = 0;
  /** Where many keys are busy, their single events fill the batches anyway. */
  #isRunInFlight = false;
  /** A flush is on its way: after this tick, a pause, or connecting. */
  #flushPending = false;
  #outage: LanebusError | undefined;
  readonly #backoff = new Backoff(25, 500);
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
      const publish = this.reserve(address, (error) => (error ? reject(error) : resolve()));
      this.fill(publish, body);
    });
  }

  /** Takes a place in the key's order, to `fill` or `withdraw`. */
  reserve(address: Address, answer: (error?: unknown) => void, call?: MiddlewareCall): PendingPublish {
    if (this.#outage) this.#refuseIfFull(this.#outage);
    const publish = new PendingPublish(address, answer);
    publish.call = call;
    this.#unanswered.add(publish);
    if (publish.key !== undefined) {
      const last = this.#lastOfKey.get(publish.key);
      const next = last && call?.parent && this.#firstToPass(last, call);
      publish.predecessor = next ? next.predecessor : last;
      publish.successor = next;
      if (publish.predecessor) publish.predecessor.successor = publish;
      if (next) next.predecessor = publish;
      else this.#lastOfKey.set(publish.key, publish);
    }
    this.#cancelExpiry ??= afterUnref(this.#timeout, this.#expire);
    return publish;
  }

  fill(publish: PendingPublish, body: Body): void {
    if (!publish.answer) return;
    publish.body = body;
    publish.filled = true;
    this.#unansweredBytes += body.length;
    this.#offer(publish);
  }

  /** Answers with `error`, and lets the key's later events pass. */
  withdraw(publish: PendingPublish, error?: unknown): void {
    if (!publish.answer) return;
    this.#answer(publish, error);
    if (publish.filled) return;
    publish.filled = true;
    this.#offer(publish);
  }

  async flushed(): Promise<void> {
    while (this.#unanswered.size > 0) await this.#emptied.wait();
  }

  close(error: LanebusError): void {
    for (const publish of this.#unanswered) this.#answer(publish, error);
    this.#ready.takeAll();
    this.#cancelPause?.();
    this.#cancelExpiry?.();
  }

  /**
   * A publish that middleware makes stands where the outer call stands, just ahead of it. Behind that call, or behind a
   * later one that is still in its middleware, it could wait for ever.
   */
  #firstToPass(last: PendingPublish, { order, parent }: MiddlewareCall): PendingPublish | undefined {
    for (let outer = parent; outer; outer = outer.parent) {
      const own = outer.places.find((publish) => publish.key === last.key && this.#unanswered.has(publish));
      if (own) return own;
    }
    let first: PendingPublish | undefined;
    for (let publish: PendingPublish | undefined = last; publish; publish = publish.predecessor) {
      if (publish.call && publish.call.order <= order) break;
      if (!publish.filled) first = publish;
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

  #offer(publish: PendingPublish): void {
    if (!publish.filled || publish.predecessor || publish.inFlight) return;
    this.#ready.push(publish);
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
    else for (const publish of this.#unanswered) this.withdraw(publish, error);
    this.#dropAnswered();
    this.#flushAfterPause();
  }

  #dropAnswered(): void {
    const waiting: PendingPublish[] = [];
    for (let publish = this.#ready.shift(); publish; publish = this.#ready.shift()) {
      if (publish.answer) waiting.push(publish);
      else this.#retire(publish);
    }
    for (const publish of waiting) this.#ready.push(publish);
  }

  #flushAfterPause(): void {
    if (this.#unanswered.size === 0) {
      this.#flushPending = false;
      return;
    }
    this.#flushPending = true;
    this.#cancelPause?.();
    this.#cancelPause = after(this.#backoff.next(), this.#flush);
  }

  #takeBatch(connection: Connection): PendingPublish[] {
    const { batching, partitions, maxEventSize } = connection;
    const batch: PendingPublish[] = [];
    let bytes = 0;
    while (batch.length < batching.size && bytes < MAX_BATCH_BYTES) {
      let publish = this.#ready.shift();
      if (!publish) break;
      // An event with a note came from the broker, perhaps from other software, and must be able to go back.
      const oversize =
        publish.note === undefined && findOversize(publish.type, publish.body, maxEventSize, "the broker's limit");
      if (oversize) this.#answer(publish, oversize);
      if (!publish.answer) {
        this.#retire(publish);
        continue;
      }
      const partition = publish.key === undefined ? undefined : partitionOf(publish.key, partitions);
      if (publish.successor && this.#startRun(connection, publish, partition)) continue;
      do {
        publish.partition = partition;
        publish.inFlight = true;
        bytes += publish.body.length;
        batch.push(publish);
        publish = batching.atomic ? publish.successor : undefined;
      } while (
        publish?.filled &&
        publish.answer &&
        publish.body.length * 3 <= maxEventSize &&
        batch.length < batching.size &&
        bytes < MAX_BATCH_BYTES
      );
    }
    return batch;
  }

  #append(connection: Connection, batch: PendingPublish[]): void {
    this.#appendsInFlight++;
    connection.append(batch).then(
      (results) => this.#conclude(batch, results),
      (error) => this.#conclude(batch, new Array(batch.length).fill(asBrokerError(error))),
    );
  }

  #startRun(connection: Connection, first: PendingPublish, partition: number | undefined): boolean {
    if (!connection.appendRun || this.#isRunInFlight) return false;
    const run = firstRun(untriedFrom(first, connection.maxEventSize));
    if (!run) return false;
    const now = performance.now();
    for (const publish of run) {
      publish.partition = partition;
      publish.inFlight = true;
      publish.ranAt = now;
    }
    this.#appendsInFlight++;
    this.#isRunInFlight = true;
    connection
      .appendRun(run)
      .finally(() => (this.#isRunInFlight = false))
      .then(
        (stored) => this.#concludeRun(run, stored),
        (error) => this.#conclude(run, new Array(run.length).fill(asOutage(asBrokerError(error)))),
      );
    return true;
  }

  /** What is left of a run that got nowhere goes one event at a time, so that each gets its own answer. */
  #concludeRun(run: PendingPublish[], stored: number): void {
    for (const publish of run.splice(stored)) {
      publish.inFlight = false;
      if (stored >= SHORTEST_RUN) publish.ranAt = undefined;
      this.#offer(publish);
    }
    this.#conclude(run, []);
  }

  #conclude(batch: PendingPublish[], results: readonly (LanebusError | undefined)[]): void {
    const now = performance.now();
    const outage = results.find((error) => hasCode(error, "UNAVAILABLE"));
    this.#appendsInFlight--;
    this.#outage = outage;
    if (outage) this.#flushAfterPause();
    else this.#backoff.reset();
    for (let index = 0; index < batch.length; index++) {
      const publish = batch[index] as PendingPublish;
      const error = results[index];
      publish.inFlight = false;
      if (error?.code === "UNAVAILABLE") {
        publish.refusedAt ??= now;
        // The progress of other events must not keep this one trying for ever.
        if (now - publish.refusedAt >= this.#timeout) this.#answer(publish, this.#timedOut());
        this.#offer(publish);
        continue;
      }
      this.#progressAt = now;
      this.#answer(publish, error);
      this.#retire(publish);
    }
    if (this.#ready.length > 0) this.#flushSoon();
  }

  #answer(publish: PendingPublish, error: unknown): void {
    const { answer } = publish;
    if (!answer) return;
    publish.answer = undefined;
    this.#unanswered.delete(publish);
    this.#unansweredBytes -= publish.body.length;
    answer(error);
    if (this.#unanswered.size === 0) this.#emptied.notify();
  }

  #retire(publish: PendingPublish): void {
    const { key, successor } = publish;
    if (successor) {
      // A dead publish in the old heap would keep a busy key's whole chain alive.
      publish.successor = undefined;
      successor.predecessor = undefined;
      // A broker that has forgotten only the first tokens of an unanswered run would make the key skip: 1 2 3 1 4.
      if (successor.ranAt !== undefined && this.#progressAt - successor.ranAt > TOKEN_TRUST_TIME)
        successor.token = newToken();
      this.#offer(successor);
    } else if (key !== undefined) this.#lastOfKey.delete(key);
  }

  readonly #expire = (): void => {
    const now = performance.now();
    let error: LanebusError | undefined;
    this.#cancelExpiry = undefined;
    for (const publish of this.#unanswered) {
      const left = Math.max(publish.issuedAt, this.#progressAt) + this.#timeout - now;
      if (left > 0) {
        this.#cancelExpiry ??= afterUnref(left, this.#expire);
        return;
      }
      error ??= this.#timedOut();
      this.withdraw(publish, error);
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

function* untriedFrom(first: PendingPublish, maxEventSize: number): Generator<PendingPublish> {
  for (let publish: PendingPublish | undefined = first; publish?.filled; publish = publish.successor) {
    const isTried = (publish.ranAt ?? publish.refusedAt) !== undefined;
    if (isTried || !publish.answer || publish.body.length * 3 > maxEventSize) return;
    yield publish;
  }
}
