import type { OrmAdapter } from "../index.ts";
import { adapt, type Orm, type OrmOptions } from "./adapter.ts";

/** What lanebus uses of a `PrismaClient`, or of the client of an interactive transaction. */
export interface PrismaClient {
  $queryRawUnsafe(text: string): PromiseLike<unknown>;
}

interface RootClient extends PrismaClient {
  $transaction(work: (tx: PrismaClient) => Promise<void>, limits: typeof LIMITS): Promise<unknown>;
}

/** What Prisma leaves out of a transaction's client. */
type TransactionOf<Client> = Omit<Client, "$connect" | "$disconnect" | "$on" | "$use" | "$extends">;

interface PrismaError {
  code?: string;
  meta?: { driverAdapterError?: { cause?: { originalCode?: string; originalMessage?: string } } };
}

/** Prisma's own are 2 and 5 s. A handler's time is for the group's `timeout` to limit. */
const LIMITS = { maxWait: 30_000, timeout: 2 ** 31 - 1 };
const TRANSACTION_CLOSED = "P2028";

/** The store goes by pg's `code` and `severity`, which Prisma tucks away. */
function asPgError(error: unknown): never {
  const { originalCode: code, originalMessage } = (error as PrismaError).meta?.driverAdapterError?.cause ?? {};
  throw code ? Object.assign(new Error(originalMessage, { cause: error }), { code, severity: "ERROR" }) : error;
}

const PRISMA: Orm<PrismaClient> = {
  name: "fromPrisma()",
  rows: (client, text) => client.$queryRawUnsafe(text).then((rows) => rows as unknown[], asPgError),
  saysEnded: (error) => (error as PrismaError).code === TRANSACTION_CLOSED,
  transaction: (client, work) => (client as RootClient).$transaction(work, LIMITS).catch(asPgError),
  isTransaction: (client) => !("$connect" in client),
};

/** An interactive transaction's client as a `tx`, or the `PrismaClient` as an `inbox`, whose handlers then get one. */
export function fromPrisma<Client extends PrismaClient>(
  client: Client,
  options: OrmOptions = {},
): OrmAdapter<TransactionOf<Client>> {
  return adapt(PRISMA, client, options);
}
