import { LanebusError, type OrmAdapter } from "../index.ts";
import { ignore } from "../support/async.ts";
import { adapt, type Orm, type OrmOptions, refusingAfter } from "./adapter.ts";

interface QueryRunner {
  readonly isTransactionActive: boolean;
  query(text: string, ...rest: never[]): Promise<unknown>;
}

/** What lanebus uses of a `DataSource` or an `EntityManager`. */
export interface TypeOrmClient {
  readonly queryRunner?: QueryRunner;
  readonly connection?: TypeOrmClient;
  readonly options?: { readonly type: string; readonly poolSize?: number; readonly extra?: { readonly max?: number } };
  query(text: string): Promise<unknown>;
  transaction(work: (manager: TypeOrmClient) => Promise<void>): Promise<unknown>;
}

const isTransaction = (client: TypeOrmClient): boolean => client.queryRunner?.isTransactionActive === true;

const isNested = (runner: QueryRunner): boolean => Reflect.get(runner, "transactionDepth") > 1;

/** TypeORM ends only the innermost transaction, and would give the connection back with the outer one open. */
async function confine(runner: QueryRunner, work: () => Promise<void>): Promise<void> {
  // Subscribers may use the runner after its COMMIT.
  const [query, check] = [runner.query.bind(runner), refusingAfter("ROLLBACK")];
  runner.query = async (text, ...rest) => {
    check(text);
    return query(text, ...rest);
  };
  try {
    await work();
    if (!isNested(runner)) return;
    throw new LanebusError(
      "INVALID_STATE",
      "The handler left a transaction open on ctx.tx, so nothing was saved. End each one that it begins, and await that.",
    );
  } finally {
    if (isNested(runner)) await runner.query("ROLLBACK").catch(ignore);
  }
}

const TYPEORM: Orm<TypeOrmClient> = {
  name: "fromTypeOrm()",
  async rows(client, text) {
    const answer = (await client.query(text)) as unknown[];
    // For these two, TypeORM answers with the rows and their count.
    return /^(UPDATE|DELETE) /.test(text) ? (answer[0] as unknown[]) : answer;
  },
  transaction: (client, work) =>
    client.transaction((manager) =>
      // A test's stand-in has no runner.
      manager.queryRunner ? confine(manager.queryRunner, () => work(manager)) : work(manager),
    ),
  isTransaction,
  isOutside: (client) => !isTransaction(client),
  pool: (client) => client.connection,
  poolSize(client) {
    // A manager that has a runner of its own has only that runner's connection.
    if (client.queryRunner) return 1;
    const { options } = client.connection ?? client;
    return options?.extra?.max ?? options?.poolSize;
  },
};

/** A transaction's `EntityManager` as a `tx`, or a `DataSource` as an `inbox`, whose handlers then get such a manager. */
export function fromTypeOrm<Client extends TypeOrmClient>(
  client: Client,
  options: OrmOptions = {},
): OrmAdapter<Client extends { readonly manager: infer Manager } ? Manager : Client> {
  return adapt(TYPEORM, client, options);
}
