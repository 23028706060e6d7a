import type { OrmAdapter } from "../index.ts";
import { messageOf } from "../support/describe.ts";
import { newToken } from "../support/token.ts";
import { adapt, type Orm, type OrmOptions } from "./adapter.ts";

/** Kysely's `CompiledQuery`, for plain SQL. */
export interface RawQuery {
  readonly sql: string;
  readonly parameters: readonly [];
  readonly query: {
    readonly kind: "RawNode";
    readonly sqlFragments: readonly string[];
    readonly parameters: readonly [];
  };
  readonly queryId: { readonly queryId: string };
}

/** What lanebus uses of a `Kysely` or a `Transaction`. */
export interface KyselyClient<Tx = unknown> {
  readonly isTransaction: boolean;
  executeQuery(query: RawQuery): Promise<{ rows: unknown[] }>;
  transaction(): { execute(work: (trx: Tx) => Promise<void>): Promise<unknown> };
}

const KYSELY: Orm<KyselyClient> = {
  name: "fromKysely()",
  async rows(client, sql) {
    const query = { kind: "RawNode", sqlFragments: [sql], parameters: [] } as const;
    return (await client.executeQuery({ sql, parameters: [], query, queryId: { queryId: newToken() } })).rows;
  },
  transaction: (client, work) => client.transaction().execute((trx) => work(trx as KyselyClient)),
  isTransaction: (client) => client.isTransaction,
  saysEnded: (error) => messageOf(error).startsWith("Transaction is already"),
};

/** A transaction as a `tx`, or the Kysely instance as an `inbox`, whose handlers then get a transaction. */
export function fromKysely<Tx>(client: KyselyClient<Tx>, options: OrmOptions = {}): OrmAdapter<Tx> {
  return adapt(KYSELY, client, options);
}
