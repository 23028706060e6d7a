import type { OrmAdapter } from "../index.ts";
import { adapt, type Orm, type OrmOptions } from "./adapter.ts";

/** What lanebus uses of a `Knex` or a `Knex.Transaction`. */
export interface KnexClient<Tx = unknown> {
  readonly isTransaction?: boolean;
  readonly client: { readonly config: { readonly pool?: { readonly max?: number } } };
  isCompleted?(): boolean;
  raw(text: string): PromiseLike<{ rows: unknown[] }>;
  transaction(work: (trx: KnexClient) => Promise<void>): Promise<unknown>;
  /** Only for its type. */
  transactionProvider(): () => Promise<Tx>;
}

const KNEX: Orm<KnexClient> = {
  name: "fromKnex()",
  rows: async (client, text) => (await client.raw(text)).rows,
  transaction: (client, work) => client.transaction(work),
  isTransaction: (client) => client.isTransaction === true,
  isOutside: (client) => client.isCompleted?.() ?? true,
  poolSize: ({ client }) => client.config.pool?.max,
};

/** A transaction as a `tx`, or the Knex instance as an `inbox`, whose handlers then get a transaction. */
export function fromKnex<Tx>(client: KnexClient<Tx>, options: OrmOptions = {}): OrmAdapter<Tx> {
  return adapt(KNEX, client, options);
}
