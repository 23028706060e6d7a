import { hash } from "node:crypto";
import type { EventIdentity, InboxOwner } from "../../../port/store.ts";
import type { StoreDatabase } from "./database.ts";
import { millisecondsLiteral, textLiteral } from "./literals.ts";

/** The database ends the transaction of a process that is frozen or cut off, so that its successor gets the locks. */
const SILENCE_LIMIT = 10_000;
export const HEARTBEAT_INTERVAL = 2000;
/** Long enough to outwait a silent predecessor. */
export const BEGIN_TIMEOUT: number = 3 * SILENCE_LIMIT;

/** No commit succeeds until this has. It fails after a failed statement or a ROLLBACK, where COMMIT would not. */
export const CLOSE_GUARD = "CLOSE lanebus_guard";

export interface Recording {
  readonly call: string;
  /** Reads the call's answer, as the indexes of the events that are new. */
  newOnes(answer: string | undefined): Set<number>;
}

/**
 * The calls of the inbox's two functions.
 *
 * An event has two rows. Its full key is the hash of its id, followed by that of all that identifies it. Its bare key is
 * the first half alone, which is all that 0.1.0 reads and writes. So a bare key with no full key after it is from
 * 0.1.0, and stands for every event with that id.
 */
export class InboxSql {
  readonly #database: StoreDatabase;
  readonly #owner: InboxOwner;
  readonly #retention: number;

  constructor(database: StoreDatabase, owner: InboxOwner, retention: number) {
    this.#database = database;
    this.#owner = owner;
    this.#retention = retention;
  }

  /** Opens the guard and sets the time limits. It answers with the isolation level. */
  get begin(): string {
    return `${this.#database.schema}.inbox_begin('${SILENCE_LIMIT}')`;
  }

  record(events: readonly EventIdentity[]): Recording {
    const { schema, namespace } = this.#database;
    const { group, incarnation } = this.#owner;
    const indexes = new Map<string, number>();
    for (const [index, { source, type, id }] of events.entries()) {
      const key = hash("sha256", id) + hash("sha256", JSON.stringify([incarnation, source, type, id]));
      if (!indexes.has(key)) indexes.set(key, index);
    }
    // Sorted, so that two batches with ids in common cannot deadlock.
    const keys = [...indexes.keys()].sort();
    const list = `ARRAY[${keys.map((key) => `decode('${key}', 'hex')`).join()}]::bytea[]`;
    const expiry = this.#retention === Infinity ? "'infinity'" : `now() + ${millisecondsLiteral(this.#retention)}`;
    return {
      call: `${schema}.inbox_record(${textLiteral(namespace)}, ${textLiteral(group)}, ${list}, ${expiry})`,
      newOnes(answer) {
        // To take no answer for "all are repeats" would lose them.
        if (answer?.length !== keys.length)
          throw new TypeError("PostgreSQL's client did not give the inbox its answer.");
        return new Set(keys.filter((_, at) => answer[at] === "1").map((key) => indexes.get(key) as number));
      },
    };
  }
}
