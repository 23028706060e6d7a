import pg from "pg";
import { TopicWaiter } from "../../../kit/topic-waiter.ts";
import type { Entry, QueueAssignment, QueueInterest, QueueReader } from "../../../port/driver.ts";
import { type FetchLimit, LEASE_TIME } from "../../../port/transport.ts";
import { ignore, Mutex } from "../../../support/async.ts";
import { afterUnref, type Cancel } from "../../../support/time.ts";
import { newToken } from "../../../support/token.ts";
import type { Database } from "../client/database.ts";
import { topics, type Watch } from "../client/watch.ts";
import { type DeliveryRow, fills, MAX_READ_BYTES, PostgresEntry } from "./entry.ts";
import { filterOf, SPAN } from "./filter.ts";

const LEASE = `${LEASE_TIME} milliseconds`;
const RENEWAL_INTERVAL = LEASE_TIME / 4;
/** After a crash, about this much of the work is repeated. */
const ACK_DELAY = 50;

/** A row of `claims`. */
interface ClaimBatch {
  readonly id: number;
  readonly lapses: number;
  readonly unacked: Set<number>;
}

class ClaimedEntry extends PostgresEntry {
  readonly batch: ClaimBatch;

  constructor(row: DeliveryRow, batch: ClaimBatch) {
    super(row);
    this.batch = batch;
  }
}

function argumentsOf(interest: QueueInterest): string {
  const { types, prefixes } = filterOf(interest);
  return `${[types, prefixes, interest.record.key].map(pg.escapeLiteral).join()}, ${interest.record.revision}, ${SPAN}`;
}

/** Claims events a batch at a time, renews the claims that it holds, and writes acks a batch at a time. */
export class PostgresQueueReader implements QueueReader {
  readonly #database: Database;
  readonly #group: string;
  readonly #holder = newToken();
  readonly #routes: number[];
  readonly #lost: AbortSignal;
  readonly #waiter: TopicWaiter;
  readonly #unlisten: () => void;
  readonly #held = new Set<ClaimBatch>();
  /** Batches with acks that are not written yet. */
  readonly #changed = new Set<ClaimBatch>();
  readonly #writes = new Mutex();
  #nextId = 1;
  /** Whether another reader may have left claims. Looking costs a scan, so it waits for a sign. */
  #retake = true;
  #closed = false;
  #cancelAcks: Cancel | undefined;
  #cancelRenewal: Cancel | undefined;

  constructor(database: Database, watch: Watch, group: string, routes: number, { draining, lost }: QueueAssignment) {
    this.#lost = lost;
    this.#database = database;
    this.#group = group;
    this.#routes = Array.from({ length: routes }, (_, route) => route);
    this.#waiter = new TopicWaiter(watch, this.#routes.map(topics.route), draining);
    this.#unlisten = watch.listen(topics.claims(group), () => {
      this.#retake = true;
      this.#waiter.wake();
    });
  }

  async read({ events, bytes }: FetchLimit, interest?: QueueInterest): Promise<Entry[]> {
    const limit = { events, bytes: Math.ceil(Math.min(bytes, MAX_READ_BYTES)) };
    while (await this.#waiter.next()) {
      const retake = this.#retake;
      this.#retake = false;
      const { entries, more } = await this.#claim(limit, retake, interest);
      const isFull = fills(entries, limit);
      if (isFull) this.#retake ||= retake;
      if (isFull || more || retake) this.#waiter.wake();
      if (entries.length > 0) return entries;
    }
    return [];
  }

  ack(entry: Entry): void {
    const { batch, position } = entry as ClaimedEntry;
    // An entry from an earlier reader has gone back to the queue.
    if (!this.#held.has(batch)) return;
    batch.unacked.delete(position);
    this.#changed.add(batch);
    this.#cancelAcks ??= afterUnref(ACK_DELAY, this.#flush);
  }

  redeliveries(entry: Entry): number {
    return (entry as ClaimedEntry).batch.lapses;
  }

  close(): Promise<void> {
    this.#closed = true;
    this.#waiter.close();
    this.#unlisten();
    // A lease of no length leaves the claims to lapse, which is what counts as a redelivery.
    return this.#writes.run(() => this.#settle(this.#lost.aborted ? "0" : null));
  }

  /** Takes what others have left, or else what is new. `more` says that it stopped short of the end of that. */
  async #claim(
    { events, bytes }: FetchLimit,
    retake: boolean,
    interest: QueueInterest | undefined,
  ): Promise<{ entries: ClaimedEntry[]; more: boolean }> {
    const { schema, namespace } = this.#database;
    // The routes take turns at being first, so that a long one starves no other.
    this.#routes.push(this.#routes.shift() as number);
    const who = `${[namespace, this.#group, this.#holder].map(pg.escapeLiteral).join()}, ${this.#nextId}`;
    const what = `${who}, '${LEASE}', '{${retake ? [] : this.#routes}}', ${events}, ${bytes}`;
    const claim = interest && !retake ? `claim_heard(${what}, ${argumentsOf(interest)})` : `claim(${what}, ${retake})`;
    const [more, rows] = await this.#database.changeThenSelect<DeliveryRow>(
      `SELECT ${schema}.${claim}`,
      `SELECT * FROM ${schema}.claimed(${who})`,
    );
    let batch: ClaimBatch | undefined;
    const entries = rows.map((row) => {
      if (batch?.id !== Number(row[0])) {
        batch = { id: Number(row[0]), lapses: Number(row[1]), unacked: new Set() };
        this.#held.add(batch);
        this.#nextId = batch.id + 1;
      }
      const entry = new ClaimedEntry(row, batch);
      batch.unacked.add(entry.position);
      return entry;
    });
    this.#renewLater();
    return { entries, more: more === "t" };
  }

  #renewLater(): void {
    if (this.#held.size > 0 && !this.#closed) this.#cancelRenewal ??= afterUnref(RENEWAL_INTERVAL, this.#flush);
  }

  readonly #flush = (): void => {
    void this.#writes.run(() => (this.#closed ? undefined : this.#settle(LEASE))).catch(ignore);
  };

  async #settle(lease: string | null): Promise<void> {
    this.#cancelAcks?.();
    this.#cancelRenewal?.();
    this.#cancelAcks = this.#cancelRenewal = undefined;
    const batches = [...this.#changed];
    const unacked = batches.map((batch) => `{${[...batch.unacked]}}`);
    const done = batches.filter((batch) => batch.unacked.size === 0);
    this.#changed.clear();
    try {
      const text = `SELECT ${this.#database.schema}.settle($1, $2, $3, $4, $5, $6, $7)`;
      const [changed, held] = [batches, [...this.#held]].map((list) => list.map(({ id }) => id));
      await this.#database.control(text, [this.#group, this.#holder, changed, unacked, held, lease]);
      for (const batch of done) this.#held.delete(batch);
    } catch (error) {
      for (const batch of batches) this.#changed.add(batch);
      throw error;
    } finally {
      this.#renewLater();
    }
  }
}
