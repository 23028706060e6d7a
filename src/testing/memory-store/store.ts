import type { Clock, HandlerTransaction, Store, StoreSession } from "../../index.ts";
import { type Awaitable, ignore } from "../../support/async.ts";
import { aClock, steadyClock } from "../../support/clock.ts";
import { anInboxRetention, DEFAULT_INBOX_RETENTION } from "../../support/inbox-retention.ts";
import { aFunction, checkOptions, checkValue, type Rules } from "../../support/options.ts";
import { afterUnref } from "../../support/time.ts";
import { MemoryInbox } from "./inbox.ts";
import { MemoryOutbox } from "./outbox.ts";
import { MemorySagas } from "./sagas.ts";
import { MemorySchedules } from "./schedules.ts";
import { type Answer, type MemoryTransaction, type Query, Transactions } from "./transaction.ts";

export interface MemoryStoreOptions {
  /** What delays and `inboxRetention` go by. Give the bus and `memory()` the same one. Default: the system's. */
  clock?: Clock;
  /** Gives the rows for a statement on a transaction, or throws. Default: no rows. */
  query?: Answer;
  /** How long the inbox remembers an event id; may be `Infinity`. Default 14 days. */
  inboxRetention?: number;
}

/** What a test does with a store in memory. */
export interface TestTransactions {
  /** Commits if `work` resolves, and rolls back if it throws. Any `tx` that is published with inside it stands for it. */
  transaction<T>(work: (tx: HandlerTransaction) => Awaitable<T>): Promise<T>;
  /** The statements that were run on transactions which committed, the inbox's included. */
  queries(): Query[];
}

export interface MemoryStore extends Store, TestTransactions {}

interface Tables {
  readonly outbox: MemoryOutbox;
  readonly inbox: MemoryInbox;
  readonly sagas: MemorySagas;
  readonly schedules: MemorySchedules;
}

const RULES: Rules<MemoryStoreOptions> = {
  clock: aClock,
  query: aFunction,
  inboxRetention: anInboxRetention,
};

/** The outbox and the inbox inside this process, for tests. Buses that share the returned value share a database. */
export function memoryStore(options: MemoryStoreOptions = {}): MemoryStore {
  return new StoreInMemory("memoryStore()", options, ignore);
}

export class StoreInMemory implements MemoryStore {
  readonly #transactions: Transactions;
  readonly #namespaces = new Map<string, Tables>();
  readonly #clock: Clock;
  readonly #retention: number;
  readonly #onWrite: (transaction: MemoryTransaction) => void;

  /** `onWrite` is called in the async context of each publish with a `tx`. */
  constructor(owner: string, options: MemoryStoreOptions, onWrite: (transaction: MemoryTransaction) => void) {
    checkOptions(owner, options, RULES);
    this.#transactions = new Transactions(options.query);
    this.#clock = options.clock ?? { ...steadyClock(), after: afterUnref };
    this.#retention = options.inboxRetention ?? DEFAULT_INBOX_RETENTION;
    this.#onWrite = onWrite;
  }

  /** Attempts that can do nothing until another has ended. */
  get blocked(): number {
    return [...this.#namespaces.values()].reduce((sum, { inbox }) => sum + inbox.waiting, 0);
  }

  readonly transaction = async <T>(work: (tx: HandlerTransaction) => Awaitable<T>): Promise<T> => {
    checkValue("The argument of transaction()", work, aFunction);
    return this.#transactions.run(work);
  };

  readonly queries = (): Query[] => [...this.#transactions.queries];

  session(namespace: string): StoreSession {
    const tables = this.#namespaces.get(namespace) ?? this.#newTables();
    this.#namespaces.set(namespace, tables);
    const { outbox, inbox, sagas, schedules } = tables;
    return {
      ...tables,
      ready: async () => {},
      users: async () => ({ targets: outbox.targets, groups: [...new Set([...inbox.groups.keys(), ...sagas.names])] }),
      async clear() {
        outbox.clear();
        inbox.groups.clear();
        sagas.clear();
        schedules.clear();
      },
      close: async () => {},
    };
  }

  #newTables(): Tables {
    const outbox = new MemoryOutbox(this.#transactions, this.#clock, this.#onWrite);
    const inbox = new MemoryInbox(this.#transactions, this.#clock, this.#retention);
    const sagas = new MemorySagas(this.#transactions, this.#clock, outbox, inbox);
    return { outbox, inbox, sagas, schedules: new MemorySchedules(this.#clock, outbox) };
  }
}
