import type { Attempt } from "../consume/execute/attempt.ts";
import type { AttemptTransaction, Transactions } from "../consume/execute/runner.ts";
import type { PublishFn } from "../consume/settings.ts";
import type { InboxOwner, InboxTable, OrmAdapter } from "../port/store.ts";
import { ConnectionShare } from "./connection-share.ts";
import { OwnTransaction } from "./own-transaction.ts";
import { UnitOfWork } from "./unit-of-work.ts";

/** Runs a group's handlers, each in a transaction that also records the ids of its events. */
export class Inbox implements Transactions {
  readonly #table: InboxTable;
  readonly #orm: OrmAdapter | undefined;
  readonly #publish: PublishFn;
  readonly #share: ConnectionShare;
  #owner: InboxOwner;

  private constructor(
    table: InboxTable,
    group: string,
    orm: OrmAdapter | undefined,
    publish: PublishFn,
    share: ConnectionShare,
  ) {
    this.#table = table;
    this.#owner = { group, incarnation: "" };
    this.#orm = orm;
    this.#publish = publish;
    this.#share = share;
  }

  static async open(table: InboxTable, group: string, orm: OrmAdapter | undefined, publish: PublishFn): Promise<Inbox> {
    return new Inbox(table, group, orm, publish, ConnectionShare.of(await table.capacity(orm)));
  }

  /** The most handlers that can run at once. */
  get size(): number {
    return this.#share.size;
  }

  /** Call at each join: a group that was paused may have been deleted and created again meanwhile. */
  readonly enter = async (incarnation: string | undefined): Promise<void> => {
    this.#owner = await this.#table.enter(this.#owner.group, incarnation);
  };

  /** Goes round the whole attempt, so that neither `timeout` nor the version gate's reading starts before its wait ends. */
  async withConnection(attempt: Attempt, work: (transaction: AttemptTransaction) => Promise<void>): Promise<void> {
    const own = new OwnTransaction(attempt, this.#share, () => this.#table.begin(this.#owner, this.#orm));
    await own.reserve();
    await work(new UnitOfWork(attempt, own, this.#publish));
  }
}
