import { realpathSync, statSync } from "node:fs";
import type BetterSqlite from "better-sqlite3";
import { busStopped, Condition, LanebusError, sleep } from "../../../driver.ts";
import { type Client, connect, type Handle } from "./connect.ts";
import { isBusy, refusedFile, translate } from "./errors.ts";

/** How long a call waits for a lock that does not change hands. */
const PATIENCE = 5000;
/** SQLite keeps no queue, so a process that writes without a break stops now and then for the others, which poll. */
const LONGEST_RUN = 100;
const BREAK = 3;

/** Statements about one namespace, which they know as `@ns`. Rows are arrays. */
export interface Sql {
  run(text: string, ...values: unknown[]): BetterSqlite.RunResult;
  get<Row>(text: string, ...values: unknown[]): Row | undefined;
  all<Row>(text: string, ...values: unknown[]): Row[];
  /** The first column of the first row. Null counts as undefined. */
  value<Value = number>(text: string, ...values: unknown[]): Value | undefined;
  /** Stops at the row that takes the sum of the last column's lengths to `bytes`. */
  upTo<Row extends readonly [...unknown[], { length: number }]>(
    bytes: number,
    text: string,
    ...values: unknown[]
  ): Row[];
  /** The machine's time in epoch milliseconds, whatever has been done to `Date`. */
  now(): number;
}

interface Write {
  readonly work: () => unknown;
  readonly isDurable: boolean;
  resolve(result: unknown): void;
  reject(error: unknown): void;
}

const needsSync = ({ isDurable }: Write): boolean => isDurable;

/** The log and its index stay for as long as any connection is open. */
const inodesOf = (path: string): string =>
  ["", "-wal", "-shm"].map((end) => statSync(path + end, { bigint: true, throwIfNoEntry: false })?.ino).join();

/** One connection. It waits for locks on timers, and commits the writes of one turn of the event loop together. */
export class Database {
  readonly path: string;
  readonly handle: Handle;
  /** Hears how each shared commit has ended. */
  onCommit: ((fault?: LanebusError) => void) | undefined;
  readonly #statements = new Map<string, BetterSqlite.Statement>();
  /** The first has the write lock, or is trying for it. */
  readonly #line: Condition[] = [];
  readonly #writes: Write[] = [];
  #isDurable: boolean | undefined;
  #runningSince = 0;
  #endedAt = -Infinity;
  #changedHandsAt = -Infinity;
  #dataVersion: unknown;
  #inodes = "";

  constructor(Client: Client, path: string) {
    try {
      this.handle = connect(Client, path);
      this.path = realpathSync(path);
    } catch (error) {
      throw translate(path, error);
    }
  }

  /** The first change to the file. */
  useWal(): Promise<void> {
    return this.read(() => {
      // Only with `fullfsync` does macOS flush the disk's own cache.
      this.handle.exec("PRAGMA fullfsync = ON; PRAGMA journal_size_limit = 67108864");
      const mode = this.handle.pragma("journal_mode = WAL", { simple: true });
      if (mode !== "wal") throw refusedFile(this.path, "is on a file system that cannot keep a write-ahead log");
      // The first read creates the log.
      this.#noteCommitsOfOthers();
      this.#inodes = inodesOf(this.path);
    });
  }

  in(namespace: string): Sql {
    const named = { ns: namespace };
    const sql: Sql = {
      run: (text, ...values) => this.#prepare(text).run(named, values),
      get: (text, ...values) => this.#prepare(text).get(named, values) as never,
      all: (text, ...values) => this.#prepare(text).all(named, values) as never,
      value: (text, ...values) => sql.get<[never]>(text, ...values)?.[0] ?? undefined,
      now: () => Math.round(sql.value("SELECT unixepoch('subsec') * 1000") as number),
      upTo: (bytes, text, ...values) => {
        const rows: never[] = [];
        let left = bytes;
        for (const row of this.#prepare(text).iterate(named, values) as Iterable<{ length: number }[]>) {
          rows.push(row as never);
          left -= row.at(-1)?.length ?? 0;
          if (left <= 0) break;
        }
        return rows;
      },
    };
    return sql;
  }

  /** A reader meets a lock only while another process creates the file, or recovers it after a crash. */
  async read<T>(work: () => T): Promise<T> {
    for (const since = performance.now(); ; await sleep(Math.random() * 5)) {
      try {
        this.#checkOpen();
        return work();
      } catch (error) {
        if (!isBusy(error) || performance.now() - since > PATIENCE) throw translate(this.path, error);
      }
    }
  }

  /** A commit that is not durable can be lost in a power cut, though only with all that came after it. */
  write<T>(work: () => T, isDurable = true): Promise<T> {
    return new Promise((resolve, reject) => {
      if (this.#writes.push({ work, isDurable, resolve, reject }) === 1) setImmediate(() => void this.#flush());
    });
  }

  /** Opens a transaction for the caller alone, who must `end` it. A `patient` caller waits until `stop` aborts. */
  begin(stop: AbortSignal, patient: boolean): Promise<void> {
    return this.#begin(this.#line.length, () => true, stop, patient ? Infinity : PATIENCE);
  }

  /** Undoes what is not committed. */
  end(): void {
    try {
      if (this.handle.inTransaction) this.#prepare("ROLLBACK").run();
    } finally {
      this.#endedAt = performance.now();
      this.#changedHandsAt = this.#endedAt;
      this.#line.shift();
      this.#line[0]?.notify();
    }
  }

  commit(): void {
    // The commit would succeed, into a file that nobody can open again.
    if (inodesOf(this.path) !== this.#inodes) {
      const message = `"${this.path}", or its -wal or -shm file, was deleted or replaced while it was open, so nothing more is stored. Restart the process.`;
      throw new LanebusError("RESOURCE_LOST", message);
    }
    this.#prepare("COMMIT").run();
  }

  close(): void {
    this.handle.close();
    for (const turn of this.#line) turn.notify();
  }

  async #begin(place: number, isDurable: () => boolean, stop?: AbortSignal, patience = PATIENCE): Promise<void> {
    const [turn, since] = [new Condition(), performance.now()];
    const isOverdue = (): boolean => performance.now() - Math.max(since, this.#changedHandsAt) > patience;
    this.#line.splice(place, 0, turn);
    try {
      for (; ; await turn.waitAtMost(this.#line[0] === turn ? 1 : 250)) {
        this.#checkOpen();
        stop?.throwIfAborted();
        if (this.#line[0] === turn) {
          if (this.#tryLock(isDurable(), isOverdue)) return;
        } else if (isOverdue()) {
          const message = `A transaction has kept "${this.path}" locked for ${patience} ms. It must not wait for another write to that file: pass its tx on instead.`;
          throw new LanebusError("UNAVAILABLE", message);
        }
      }
    } catch (error) {
      this.#line.splice(this.#line.indexOf(turn), 1);
      this.#line[0]?.notify();
      throw stop?.aborted ? error : translate(this.path, error);
    }
  }

  #tryLock(isDurable: boolean, isOverdue: () => boolean): boolean {
    const now = performance.now();
    if (now - this.#endedAt >= BREAK) this.#runningSince = now;
    if (now - this.#runningSince > LONGEST_RUN) return false;
    try {
      this.#noteCommitsOfOthers();
      if (isDurable !== this.#isDurable) this.handle.exec(`PRAGMA synchronous = ${isDurable ? "FULL" : "NORMAL"}`);
      this.#isDurable = isDurable;
      this.#prepare("BEGIN IMMEDIATE").run();
      return true;
    } catch (error) {
      if (isBusy(error) && !isOverdue()) return false;
      throw error;
    }
  }

  #noteCommitsOfOthers(): void {
    const [version] = this.#prepare("PRAGMA data_version").get() as [number];
    if (version !== this.#dataVersion) this.#changedHandsAt = performance.now();
    this.#dataVersion = version;
  }

  async #flush(): Promise<void> {
    let writes: Write[] = [];
    try {
      // Ahead of the transactions that wait, since a lease may depend on it.
      await this.#begin(1, () => this.#writes.some(needsSync)).finally(() => {
        // A durable write may have come since the lock was taken for a commit that is not.
        const late = this.#isDurable || !this.handle.inTransaction ? -1 : this.#writes.findIndex(needsSync);
        writes = this.#writes.splice(0, late < 0 ? Infinity : late);
        if (late >= 0) setImmediate(() => void this.#flush());
      });
      this.#commitAll(writes);
      this.onCommit?.();
    } catch (error) {
      const fault = translate(this.path, error);
      for (const { reject } of writes) reject(fault);
      this.onCommit?.(fault);
    }
  }

  /** A write that fails is undone alone. */
  #commitAll(writes: readonly Write[]): void {
    try {
      const results = writes.map(({ work, reject }) => {
        this.#prepare("SAVEPOINT one").run();
        let result: unknown;
        try {
          result = work();
        } catch (error) {
          // After some faults, such as a full disk, SQLite has undone them all.
          if (!this.handle.inTransaction) throw error;
          this.#prepare("ROLLBACK TO one").run();
          reject(translate(this.path, error));
        }
        this.#prepare("RELEASE one").run();
        return result;
      });
      this.commit();
      for (const [index, { resolve }] of writes.entries()) resolve(results[index]);
    } finally {
      this.end();
    }
  }

  #checkOpen(): void {
    if (!this.handle.open) throw busStopped();
  }

  #prepare(text: string): BetterSqlite.Statement {
    let statement = this.#statements.get(text);
    if (!statement) {
      statement = this.handle.prepare(text);
      this.#statements.set(text, statement.reader ? statement.raw() : statement);
    }
    return statement;
  }
}
