import { type HandlerTransaction, hasCode, invalidOption, LanebusError, type Transaction } from "../../../driver.ts";
import type { Database } from "../client/database.ts";
import { translate } from "../client/errors.ts";
import type { Access, StoreFile } from "./file.ts";

/** Text in which SQL's words do not count. */
const QUOTED = /'[^']*'|"[^"]*"|`[^`]*`|\[[^\]]*\]|--.*|\/\*[\s\S]*?(\*\/|$)/g;
const ENDS_OR_BEGINS = /^[\s;]*(begin|commit|end|rollback(?![\s\S]*\bto\b))\b/i;

type Change = (database: Database) => void;

const byClient = new WeakMap<object, SqliteTransaction>();

function over(): LanebusError {
  return new LanebusError("INVALID_STATE", "The transaction is over. Await each use of it before it ends.");
}

/**
 * A file has one writer, and a handler may be slow. So a transaction keeps lanebus's own changes in a list, and takes the
 * write lock only at its first statement. From then until it ends, the connection is its alone. One that runs no
 * statement never has the lock: its changes join a shared commit.
 */
export class SqliteTransaction {
  readonly client: HandlerTransaction = { query: (text, values) => this.#query(text, values) };
  /** Publishes that have a place in it, and no event yet. */
  reservations = 0;
  readonly #file: StoreFile;
  readonly #database: Database;
  readonly #isPatient: boolean;
  readonly #ended = new AbortController();
  readonly #changes: Change[] = [];
  #locked: Promise<void> | undefined;
  #hasLock = false;
  #isCommitting = false;

  /** A patient one waits for the lock until it is rolled back. */
  constructor({ file }: Access, writer: Database, isPatient: boolean) {
    this.#file = file;
    this.#database = writer;
    this.#isPatient = isPatient;
    byClient.set(this.client, this);
  }

  static of(tx: Transaction, { file }: Access): SqliteTransaction {
    const transaction = byClient.get(tx);
    if (transaction && transaction.#file === file && transaction.#isOpen) return transaction;
    throw invalidOption(
      `"tx" is not an open transaction of this bus's store, so nothing was written. Await publish() inside that store's transaction(), or in an inbox's handler.`,
    );
  }

  /** Makes the change in its turn among the transaction's statements. If it fails, the transaction does. */
  async add(change: Change): Promise<void> {
    this.#checkOpen();
    if (this.#locked) await this.run(change);
    else this.#changes.push(change);
  }

  /** As `add`, but now, with the lock. */
  run<T>(work: (database: Database) => T): Promise<T> {
    return this.#withLock(() => this.#orFail(() => work(this.#database)));
  }

  async commit(): Promise<void> {
    this.#checkOpen();
    this.#isCommitting = true;
    try {
      await this.#locked;
      this.#ended.signal.throwIfAborted();
      if (this.reservations > 0) {
        const message = "The commit came before publish() had written its event. Await it first.";
        throw new LanebusError("INVALID_STATE", message);
      }
      if (this.#hasLock) this.#orFail(() => this.#database.commit());
      else if (this.#changes.length > 0) await this.#commitShared();
    } finally {
      this.end();
    }
  }

  /** Undoes whatever is not committed. Later uses fail with `reason`. */
  end(reason: unknown = over()): void {
    this.#ended.abort(reason);
    if (!this.#hasLock) return;
    this.#hasLock = false;
    this.#database.end();
  }

  get #isOpen(): boolean {
    return !this.#isCommitting && !this.#ended.signal.aborted;
  }

  #checkOpen(): void {
    this.#ended.signal.throwIfAborted();
    if (this.#isCommitting) throw over();
  }

  #applyChanges(): void {
    this.#ended.signal.throwIfAborted();
    for (const change of this.#changes.splice(0)) change(this.#database);
  }

  async #commitShared(): Promise<void> {
    try {
      await this.#database.write(() => this.#applyChanges());
    } catch (error) {
      // A shared commit gives up on a slow holder of the lock, and that must not cost a handler its attempt.
      if (!this.#isPatient || !hasCode(error, "UNAVAILABLE") || this.#changes.length === 0) throw error;
      await this.#lock();
      this.#orFail(() => this.#database.commit());
    }
  }

  #lock(): Promise<void> {
    this.#locked ??= this.#database.begin(this.#ended.signal, this.#isPatient).then(() => {
      this.#hasLock = true;
      this.#orFail(() => this.#applyChanges());
    });
    return this.#locked;
  }

  /** Calls are served in order, since all wait on one promise. */
  async #withLock<T>(work: () => T): Promise<T> {
    this.#checkOpen();
    await this.#lock();
    this.#ended.signal.throwIfAborted();
    return work();
  }

  #orFail<T>(work: () => T): T {
    try {
      return work();
    } catch (error) {
      this.end(translate(this.#database.path, error));
      throw this.#ended.signal.reason;
    }
  }

  async #query<Row>(text: string, values: unknown[] = []): Promise<{ rows: Row[]; rowCount: number }> {
    const words = text.replace(QUOTED, " ");
    if (ENDS_OR_BEGINS.test(words))
      throw invalidOption("lanebus begins and ends this transaction. Throw to roll it back, or use a SAVEPOINT.");
    // To SQLite, "$1" is a name.
    const bound = /\$\d/.test(words) ? [Object.fromEntries(values.map((value, index) => [index + 1, value]))] : values;
    return this.#withLock(() => {
      const { handle } = this.#database;
      try {
        const statement = handle.prepare<unknown[], Row>(text);
        if (!statement.reader) return { rows: [], rowCount: statement.run(...bound).changes };
        const rows = statement.all(...bound);
        return { rows, rowCount: rows.length };
      } catch (error) {
        // Some faults make SQLite roll back, and later statements would then each commit alone.
        if (!handle.inTransaction) this.end(error);
        throw error;
      }
    });
  }
}
