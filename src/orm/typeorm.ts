import type { OrmAdapter } from "../index.ts";
import { adapt, type Orm, type OrmOptions } from "./adapter.ts";

/** What lanebus uses of a `DataSource` or an `EntityManager`. */
export interface TypeOrmClient {
  readonly queryRunner?: { readonly isTransactionActive: boolean };
  readonly options?: { readonly type: string; readonly poolSize?: number; readonly extra?: { readonly max?: number } };
  query(text: string): Promise<unknown>;
  transaction(work: (manager: TypeOrmClient) => Promise<void>): Promise<unknown>;
}

const isTransaction = (client: TypeOrmClient): boolean => client.queryRunner?.isTransactionActive === true;

const TYPEORM: Orm<TypeOrmClient> = {
  name: "fromTypeOrm()",
  async rows(client, text) {
    const answer = (await client.query(text)) as unknown[];
    // For these two, TypeORM answers with the rows and their count.
    return /^(UPDATE|DELETE) /.test(text) ? (answer[0] as unknown[]) : answer;
  },
  transaction: (client, work) => client.transaction(work),
  isTransaction,
  isOutside: (client) => !isTransaction(client),
  poolSize: ({ options }) => options?.extra?.max ?? options?.poolSize,
};

/** A transaction's `EntityManager` as a `tx`, or a `DataSource` as an `inbox`, whose handlers then get such a manager. */
export function fromTypeOrm<Client extends TypeOrmClient>(
  client: Client,
  options: OrmOptions = {},
): OrmAdapter<Client extends { readonly manager: infer Manager } ? Manager : Client> {
  return adapt(TYPEORM, client, options);
}
