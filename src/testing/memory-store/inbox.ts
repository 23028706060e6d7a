import type {
  Capacity,
  Clock,
  EventIdentity,
  InboxOwner,
  InboxTable,
  InboxTransaction,
  OrmAdapter,
} from "../../index.ts";
import { ignore } from "../../support/async.ts";
import { holdOpen } from "../../support/hold-open.ts";
import { MemoryTransaction, type Transactions } from "./transaction.ts";

interface Entry {
  readonly writer: MemoryTransaction;
  readonly expiresAt: number;
}

interface GroupRecords {
  /** Oldest first. */
  readonly incarnations: string[];
  readonly entries: Map<string, Entry>;
}

function keyOf({ incarnation }: InboxOwner, { source, type, id }: EventIdentity): string {
  return JSON.stringify([incarnation, source, type, id]);
}

/** One namespace's. */
export class MemoryInbox implements InboxTable {
  readonly retention: number;
  readonly groups: Map<string, GroupRecords> = new Map();
  /** Transactions that wait for another, which is handling one of their events. */
  waiting = 0;
  readonly #transactions: Transactions;
  readonly #clock: Clock;

  constructor(transactions: Transactions, clock: Clock, retention: number) {
    this.#transactions = transactions;
    this.#clock = clock;
    this.retention = retention;
  }

  async capacity(): Promise<Capacity> {
    return { pool: this, connections: Infinity };
  }

  async enter(group: string, incarnation: string | undefined): Promise<InboxOwner> {
    const { incarnations } = this.#recordsOf(group);
    if (incarnation !== undefined && !incarnations.includes(incarnation)) incarnations.push(incarnation);
    return { group, incarnation: incarnation ?? incarnations.at(-1) ?? "" };
  }

  async begin(owner: InboxOwner, orm: OrmAdapter | undefined): Promise<InboxTransaction> {
    const held = orm && (await holdOpen(orm.transaction.bind(orm)));
    const transaction = new MemoryTransaction();
    const client = this.#transactions.clientOf(transaction);
    return {
      tx: held ? held.args[0] : client,
      client,
      mustRestart: false,
      record: (events) => this.record(owner, transaction, events),
      within: (handler) => this.#transactions.within(transaction, handler),
      abort: () => transaction.rollBack(),
      async commit() {
        transaction.checkCommit();
        await held?.end();
        transaction.commit();
      },
      async discard() {
        await held?.end(new Error("The inbox rolled the transaction back.")).catch(ignore);
        transaction.rollBack();
      },
    };
  }

  async sweep(): Promise<boolean> {
    for (const { entries } of this.groups.values()) {
      for (const [key, entry] of entries) if (!this.#counts(entry)) entries.delete(key);
    }
    return false;
  }

  async forget(group: string): Promise<void> {
    this.groups.delete(group);
  }

  has(owner: InboxOwner, event: EventIdentity): boolean {
    const entry = this.groups.get(owner.group)?.entries.get(keyOf(owner, event));
    return entry?.writer.state === "committed" && this.#counts(entry);
  }

  async record(owner: InboxOwner, writer: MemoryTransaction, events: readonly EventIdentity[]): Promise<Set<number>> {
    const { entries } = this.#recordsOf(owner.group);
    const keys = events.map((event) => keyOf(owner, event));
    // It takes none of its keys until all are free, so that two batches cannot deadlock.
    for (;;) {
      writer.checkOpen();
      const rival = keys
        .map((key) => entries.get(key)?.writer)
        .find((each) => each?.state === "open" && each !== writer);
      if (!rival) break;
      this.waiting++;
      await Promise.race([rival.ended, writer.ended]);
      this.waiting--;
    }
    const recorded = new Set<number>();
    for (const [index, key] of keys.entries()) {
      if (this.#counts(entries.get(key))) continue;
      entries.set(key, { writer, expiresAt: this.#clock.elapsed() + this.retention });
      recorded.add(index);
    }
    return recorded;
  }

  #counts(entry: Entry | undefined): boolean {
    if (entry?.writer.state === "committed") return entry.expiresAt > this.#clock.elapsed();
    return entry?.writer.state === "open";
  }

  #recordsOf(group: string): GroupRecords {
    const records = this.groups.get(group) ?? { incarnations: [], entries: new Map() };
    this.groups.set(group, records);
    return records;
  }
}
