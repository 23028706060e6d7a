import type { OrmAdapter, Transaction } from "../index.ts";
import { Mutex } from "../support/async.ts";
import {
  checkOptions,
  checkValue,
  integerFrom,
  invalidOption,
  oneOf,
  type Rules,
  rule,
  secret,
} from "../support/options.ts";
import { transactionOver } from "../support/transaction-over.ts";

/** These count where the adapter is a group's `inbox`. */
export interface OrmOptions {
  /** The size of the ORM's pool, which limits how many handlers run at once. Default: what the ORM says, or else 10. */
  poolSize?: number;
  /** The level of each handler's transaction. Default: the database's. */
  isolation?: "read committed" | "repeatable read" | "serializable";
}

/** What sets one ORM apart. A client is the ORM's root object, or a transaction of it. */
export interface Orm<Client> {
  /** The adapter's, for errors. */
  readonly name: string;
  rows(client: Client, text: string): PromiseLike<readonly unknown[]>;
  transaction(client: Client, work: (tx: Client) => Promise<void>): PromiseLike<unknown>;
  isTransaction(client: Client): boolean;
  /** For an ORM that can tell, without asking the database, that a client is in no open transaction. */
  isOutside?(client: Client): boolean;
  /** For an ORM that tells so by an error. */
  saysEnded?(error: unknown): boolean;
  /** The pool, where the store may have been given the same one. */
  pool?(client: Client): object | undefined;
  poolSize?(client: Client): number | undefined;
}

/** As in all five ORMs. */
const DEFAULT_POOL_SIZE = 10;

/** No more is asked, since a test's stand-in has only the methods that its service calls. */
const aClient = secret(rule("the ORM's client, or a transaction of it", (value) => Object(value) === value));

const RULES: Rules<OrmOptions> = {
  poolSize: integerFrom(1),
  isolation: oneOf("read committed", "repeatable read", "serializable"),
};

/** An ORM need not keep the order of statements that it is given at once, and pg warns of them. */
const queues = new WeakMap<object, Mutex>();

function notInTransaction(adapter: string): Error {
  return invalidOption(
    `The client given to ${adapter} is not in a transaction, so nothing was written. Pass the one that the ORM gives to its transaction's callback, and await publish() there.`,
  );
}

/**
 * A check of each statement, for an ORM that would run one after its transaction has ended. There it would commit by
 * itself, and again at the event's retry.
 */
export function refusingAfter(...ends: string[]): (text: string) => void {
  let isOver = false;
  return (text) => {
    if (ends.includes(text)) isOver = true;
    else if (isOver) throw transactionOver();
  };
}

function queryOn<Client extends object>(orm: Orm<Client>, client: Client): Transaction["query"] {
  return (text) => {
    const queue = queues.get(client) ?? new Mutex();
    queues.set(client, queue);
    return queue.run(async () => {
      if (orm.isOutside?.(client)) throw notInTransaction(orm.name);
      try {
        return { rows: await orm.rows(client, text) };
      } catch (error) {
        throw orm.saysEnded?.(error) ? notInTransaction(orm.name) : error;
      }
    });
  };
}

export function adapt<Client extends object, Tx>(
  orm: Orm<Client>,
  client: Client,
  options: OrmOptions,
): OrmAdapter<Tx> {
  checkValue(`The first argument of ${orm.name}`, client, aClient);
  checkOptions(orm.name, options, RULES);
  const { poolSize, isolation } = options;
  return {
    query: queryOn(orm, client),
    capacity() {
      if (orm.isTransaction(client)) {
        throw invalidOption(`An inbox begins its own transactions, so give ${orm.name} a client that is in none.`);
      }
      return {
        pool: orm.pool?.(client) ?? client,
        connections: poolSize ?? orm.poolSize?.(client) ?? DEFAULT_POOL_SIZE,
      };
    },
    async transaction(work) {
      await orm.transaction(client, async (tx) => {
        if (isolation) await orm.rows(tx, `SET TRANSACTION ISOLATION LEVEL ${isolation}`);
        await work(tx as unknown as Tx, { query: queryOn(orm, tx) });
      });
    },
  };
}
