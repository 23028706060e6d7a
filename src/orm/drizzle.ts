import type { OrmAdapter } from "../index.ts";
import { adapt, type Orm, type OrmOptions, refusingAfter } from "./adapter.ts";

/** What lanebus uses of a Drizzle database on `node-postgres`, or of its transaction. */
export interface DrizzleClient<Tx = unknown> {
  readonly $client?: object;
  execute(text: string): PromiseLike<{ rows: unknown[] }>;
  transaction(work: (tx: Tx) => Promise<void>): Promise<unknown>;
}

/** Each transaction has its own, on a connection that Drizzle goes on using after it has given it back. */
interface Session {
  prepareQuery(query: { sql: string }, ...rest: unknown[]): unknown;
}

function confine(session: Session): void {
  const [prepare, check] = [session.prepareQuery.bind(session), refusingAfter("commit", "rollback")];
  session.prepareQuery = (query, ...rest) => {
    check(query.sql);
    return prepare(query, ...rest);
  };
}

const DRIZZLE: Orm<DrizzleClient> = {
  name: "fromDrizzle()",
  rows: async (client, text) => (await client.execute(text)).rows,
  transaction: (client, work) =>
    client.transaction((tx) => {
      // A test's stand-in has none.
      const session = (tx as { _?: { session: Session } })._?.session;
      if (session) confine(session);
      return work(tx as DrizzleClient);
    }),
  isTransaction: (client) => "rollback" in client,
  pool: ({ $client }) => $client,
  // On a single client, the handlers' transactions would run into each other.
  poolSize: ({ $client }) => $client && (($client as { options?: { max?: number } }).options?.max ?? 1),
};

/** A transaction as a `tx`, or the database as an `inbox`, whose handlers then get a transaction. */
export function fromDrizzle<Tx>(client: DrizzleClient<Tx>, options: OrmOptions = {}): OrmAdapter<Tx> {
  return adapt(DRIZZLE, client, options);
}
