import { hash } from "node:crypto";
import { hasCode } from "../../../errors.ts";
import type { EventIdentity, InboxOwner } from "../../../port/store.ts";
import type { StoreDatabase } from "./database.ts";
import { nameLiteral } from "./literals.ts";

/** The database ends the transaction of a process that is frozen or cut off, so that its successor gets the locks. */
const SILENCE_LIMIT = 10_000;
export const HEARTBEAT_INTERVAL = 2000;
/** Long enough to outwait a silent predecessor. */
export const BEGIN_TIMEOUT: number = 3 * SILENCE_LIMIT;

/** A server that waits for a lock does not otherwise see that its client has gone. */
const WATCH_CLIENT = "client_connection_check_interval";

/**
 * A commit runs every held cursor that is still open, and this one fails, having no such setting to read. So whatever
 * way a statement finds to the connection, only the commit that closes it first can succeed.
 */
const OPEN_GUARD =
  "DECLARE lanebus_guard CURSOR WITH HOLD FOR SELECT current_setting('only the inbox may commit ctx.tx')";
/** It fails after a failed statement or a ROLLBACK, where COMMIT alone would succeed, having saved nothing. */
export const CLOSE_GUARD = "CLOSE lanebus_guard";

/** The statements that each of the inbox's transactions starts with, on this server. */
export async function setUpOn(database: StoreDatabase): Promise<string[]> {
  const watching = await database.query("SELECT set_config($1, '1000', true)", [WATCH_CLIENT]).then(
    () => [`SET LOCAL ${WATCH_CLIENT} = 1000`],
    // The setting is unknown before PostgreSQL 14, and refused on Windows.
    (error) => (hasCode(error, "BROKER_REFUSED") ? [] : Promise.reject(error)),
  );
  return [`SET LOCAL idle_in_transaction_session_timeout = ${SILENCE_LIMIT}`, ...watching, OPEN_GUARD];
}

/** In hexadecimal. `inbox-table.ts` explains the two halves. */
export function fullKey(incarnation: string, { source, type, id }: EventIdentity): string {
  return hash("sha256", id) + hash("sha256", JSON.stringify([incarnation, source, type, id]));
}

export interface Recording {
  readonly call: string;
  /** Reads the call's answer, as the indexes of the events that are new. */
  newOnes(answer: string | undefined): Set<number>;
}

/** The statements of one group's transactions. */
export class InboxSql {
  readonly setUp: readonly string[];
  readonly #incarnation: string;
  readonly #call: (keys: string) => string;

  constructor({ schema, namespace }: StoreDatabase, owner: InboxOwner, retention: number, setUp: readonly string[]) {
    this.setUp = setUp;
    this.#incarnation = owner.incarnation;
    const names = `${nameLiteral(namespace)}, ${nameLiteral(owner.group)}`;
    this.#call = (keys) =>
      `${schema}.inbox_record(${names}, '${keys}', ${retention === Infinity ? "NULL" : `'${retention}'`})`;
  }

  record(events: readonly EventIdentity[]): Recording {
    const indexes = new Map<string, number>();
    for (const [index, event] of events.entries()) {
      const key = fullKey(this.#incarnation, event);
      if (!indexes.has(key)) indexes.set(key, index);
    }
    // Sorted, so that two batches with ids in common cannot deadlock.
    const keys = [...indexes.keys()].sort();
    return {
      call: this.#call(keys.join("")),
      newOnes(answer) {
        // To take no answer for "all are repeats" would lose them.
        if (answer?.length !== keys.length)
          throw new TypeError("PostgreSQL's client did not give the inbox its answer.");
        return new Set(keys.filter((_, at) => answer[at] === "1").map((key) => indexes.get(key) as number));
      },
    };
  }
}
