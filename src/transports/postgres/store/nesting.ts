import { LanebusError } from "../../../errors.ts";
import { type Statement, splitStatements } from "./statements.ts";

/** The server stacks savepoints of one name, so it knows which is innermost even when a text failed halfway. */
const SAVEPOINT = "SAVEPOINT lanebus_nested";

const MAY_CONTROL = /\b(begin|commit|end|rollback|abort|transaction)\b/i;
const MODE =
  "(?: isolation level (?:serializable|repeatable read|read (?:un)?committed)| read only| read write|(?: not)? deferrable)";
const BEGIN = new RegExp(`^(?:begin(?: work| transaction)?|start transaction)${MODE}*$`);
const SET_MODES = new RegExp(`^set(?: local| session)? transaction${MODE}+$`);
const END = /^(?:(?<commit>commit|end)|rollback|abort)(?: work| transaction)?(?:(?<chain> and chain)| and no chain)?$/;
const PREPARE = /^prepare transaction (u & )?'/;

/** Weakest first. PostgreSQL runs READ UNCOMMITTED as READ COMMITTED. */
const STRICT_LEVELS = ["repeatable read", "serializable"];

export function isStricter(level: string, than: string | undefined): boolean {
  return STRICT_LEVELS.indexOf(level) > STRICT_LEVELS.indexOf(than ?? "");
}

/** What is sent in place of a statement that controls a transaction, and the tag that its sender expects back. */
interface Substitute {
  readonly command: string;
  readonly sql: readonly string[];
}

type Callback = (error: unknown, result?: unknown) => void;

interface QueryConfig {
  text?: unknown;
  callback?: Callback;
  submit?: unknown;
}

export type QueryFn = (...args: unknown[]) => unknown;

/** One result for each statement that the handler wrote, as pg would give them. */
function asWritten(answer: unknown, substitutes: readonly (Substitute | undefined)[]): unknown {
  const answers = [answer].flat();
  const results = substitutes.map((substitute) => {
    const [result] = answers.splice(0, substitute?.sql.length ?? 1);
    return substitute ? { command: substitute.command, rowCount: null, oid: null, rows: [], fields: [] } : result;
  });
  return results.length === 1 ? results[0] : results;
}

/** Turns a handler's own transactions into savepoints of the inbox's. */
export class Nesting {
  /** Why the inbox must not commit. */
  misuse: LanebusError | undefined;
  /** The isolation level of the inbox's transaction. */
  level: string | undefined;
  /** A stricter one that the handler has asked for. */
  wantedLevel: string | undefined;
  readonly #send: QueryFn;
  /** How many are open, at most: an end counts only once the server has confirmed it. */
  #open = 0;

  constructor(send: QueryFn) {
    this.#send = send;
  }

  /** Takes all that pg's `query` does. */
  query(...args: unknown[]): unknown {
    const config = (typeof args[0] === "string" ? { text: args[0] } : args[0]) as QueryConfig | undefined;
    if (typeof config?.text !== "string" || !MAY_CONTROL.test(config.text)) return this.#send(...args);
    const statements = splitStatements(config.text);
    let depth = this.#open;
    const substitutes = statements.map((statement) => {
      const [substitute, after] = this.#substitute(statement, depth);
      depth = after;
      this.#open = Math.max(this.#open, depth);
      return substitute;
    });
    if (!substitutes.some(Boolean)) return this.#send(...args);
    const ended = this.#open - depth;
    const text = statements.flatMap(({ text }, index) => substitutes[index]?.sql ?? text).join("\n;");
    if (config.submit) return this.#send(Object.assign(config, { text }), ...args.slice(1));
    // A name would prepare the text, which may now be several statements, and differ from one call to the next.
    const plain = { ...config, text, name: undefined, queryMode: undefined, rows: undefined, callback: undefined };
    const result = (this.#send(plain, args.slice(1).find(Array.isArray)) as Promise<unknown>).then((answer) => {
      this.#open = Math.max(0, this.#open - ended);
      return asWritten(answer, substitutes);
    });
    const callback = (args.findLast((arg) => typeof arg === "function") as Callback | undefined) ?? config.callback;
    if (!callback) return result;
    return void result.then((answer) => callback(null, answer), callback);
  }

  #substitute({ outline }: Statement, depth: number): [Substitute | undefined, depth: number] {
    if (BEGIN.test(outline)) return [{ command: "BEGIN", sql: [SAVEPOINT, ...this.#setModes(outline)] }, depth + 1];
    if (SET_MODES.test(outline)) return [{ command: "SET", sql: this.#setModes(outline) }, depth];
    if (PREPARE.test(outline)) {
      const message = "PREPARE TRANSACTION cannot nest in ctx.tx, so the inbox commits nothing. Use another client.";
      return [{ command: "PREPARE", sql: this.#refuse(message) }, depth];
    }
    const end = END.exec(outline)?.groups;
    if (!end) return [undefined, depth];
    const { commit, chain } = end;
    const command = commit ? "COMMIT" : "ROLLBACK";
    const sql = depth === 0 ? [] : [...(commit ? [] : [`ROLLBACK TO ${SAVEPOINT}`]), `RELEASE ${SAVEPOINT}`];
    if (!commit && depth === 0) {
      // Not thrown here, where it would hide the error for which the handler is rolling back.
      this.misuse ??= new LanebusError(
        "INVALID_STATE",
        "The handler ended ctx.tx itself, by a ROLLBACK with no BEGIN, so the inbox did not commit it. Throw instead.",
      );
    }
    return [{ command, sql: chain ? [...sql, SAVEPOINT] : sql }, Math.max(0, depth - 1) + (chain ? 1 : 0)];
  }

  /** A savepoint can be read-only, but it has the isolation level of the transaction around it. */
  #setModes(outline: string): string[] {
    const level = STRICT_LEVELS.findLast((name) => outline.includes(name));
    if (level && isStricter(level, this.level)) {
      if (isStricter(level, this.wantedLevel)) this.wantedLevel = level;
      return this.#refuse(`ctx.tx is not ${level} yet, so the inbox runs the handler again in a transaction that is.`);
    }
    return outline.lastIndexOf("read only") > outline.lastIndexOf("read write") ? ["SET TRANSACTION READ ONLY"] : [];
  }

  /** The server raises the error, so that it reaches the handler in order, through any form of `query`. */
  #refuse(message: string): string[] {
    this.misuse ??= new LanebusError("INVALID_STATE", message);
    return [`DO $$ BEGIN RAISE '${message}'; END $$`];
  }
}
