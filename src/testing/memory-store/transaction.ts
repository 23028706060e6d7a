import { AsyncLocalStorage } from "node:async_hooks";
import { type HandlerTransaction, LanebusError, type Transaction } from "../../index.ts";
import type { Awaitable } from "../../support/async.ts";
import { invalidOption } from "../../support/options.ts";

export interface Query {
  text: string;
  values: unknown[];
}

/** Stands in for the database: gives a statement's rows, or throws. */
export type Answer = (text: string, values: unknown[]) => Awaitable<readonly unknown[] | undefined>;

/** A list of changes that a commit makes, all in one tick. */
export class MemoryTransaction {
  state: "open" | "committed" | "rolled back" = "open";
  /** Publishes that have a place in it, and no event yet. */
  reservations = 0;
  /** Why it cannot commit. PostgreSQL gives up on a transaction in which a statement fails. */
  failure: Error | undefined;
  readonly ended: Promise<void>;
  readonly #changes: (() => void)[] = [];
  #end!: () => void;

  constructor() {
    this.ended = new Promise((resolve) => {
      this.#end = resolve;
    });
  }

  onCommit(change: () => void): void {
    if (this.state === "committed") change();
    else this.#changes.push(change);
  }

  checkOpen(): void {
    if (this.state === "open") return;
    throw new LanebusError("INVALID_STATE", "The transaction is over. Await each use of it before it ends.");
  }

  checkCommit(): void {
    this.checkOpen();
    if (this.failure) throw this.failure;
    if (this.reservations === 0) return;
    throw new LanebusError("INVALID_STATE", "The commit came before publish() had written its event. Await it first.");
  }

  commit(): void {
    this.checkCommit();
    this.state = "committed";
    for (const change of this.#changes) change();
    this.#end();
  }

  rollBack(): void {
    if (this.state === "open") this.state = "rolled back";
    this.#end();
  }
}

/** A store's transactions, and the clients that stand for them. */
export class Transactions {
  /** The statements of those that committed. */
  readonly queries: Query[] = [];
  readonly #answer: Answer | undefined;
  readonly #byClient = new WeakMap<object, MemoryTransaction>();
  readonly #current = new AsyncLocalStorage<MemoryTransaction>();

  constructor(answer: Answer | undefined) {
    this.#answer = answer;
  }

  clientOf(transaction: MemoryTransaction): HandlerTransaction {
    const client = { query: (text: string, values: unknown[] = []) => this.#query(transaction, { text, values }) };
    this.#byClient.set(client, transaction);
    return client as HandlerTransaction;
  }

  /** Any client of other software that is given as a `tx` during `work` stands for this transaction. */
  within<T>(transaction: MemoryTransaction, work: () => T): T {
    return this.#current.run(transaction, work);
  }

  async run<T>(work: (tx: HandlerTransaction) => Awaitable<T>): Promise<T> {
    const transaction = new MemoryTransaction();
    try {
      const result = await this.within(transaction, () => work(this.clientOf(transaction)));
      transaction.commit();
      return result;
    } finally {
      transaction.rollBack();
    }
  }

  of(tx: Transaction): MemoryTransaction {
    const transaction = this.#byClient.get(tx) ?? this.#current.getStore();
    if (transaction?.state === "open") return transaction;
    throw invalidOption(
      `"tx" is not in a transaction, so nothing was written. Await publish() inside the transaction() of the test bus or its store, or in an inbox's handler.`,
    );
  }

  async #query(transaction: MemoryTransaction, query: Query): Promise<{ rows: unknown[]; rowCount: number }> {
    transaction.checkOpen();
    transaction.onCommit(() => this.queries.push(query));
    try {
      const rows = [...((await this.#answer?.(query.text, query.values)) ?? [])];
      return { rows, rowCount: rows.length };
    } catch (cause) {
      const message = "A statement failed and its caller went on, so nothing was committed. Let the error through.";
      transaction.failure ??= new LanebusError("INVALID_STATE", message, { cause });
      throw cause;
    }
  }
}
