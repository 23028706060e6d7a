import type { Attempt } from "../consume/execute/attempt.ts";
import { hasCode, RetryableError } from "../errors.ts";
import type { InboxTransaction } from "../port/store.ts";
import { ignore } from "../support/async.ts";
import type { ConnectionShare } from "./connection-share.ts";

/** `retry.when` is written for the handler's errors, and must not give up on an event because the database was away. */
export function retryIfUnavailable(error: unknown): never {
  throw hasCode(error, "UNAVAILABLE") ? new RetryableError(error.message, { cause: error }) : error;
}

/** The transaction that an attempt has to itself. It holds no connection until it is begun. */
export class OwnTransaction {
  /** Undefined until `open` is called. */
  opened: Promise<InboxTransaction> | undefined;
  readonly #attempt: Attempt;
  readonly #share: ConnectionShare;
  readonly #connect: () => Promise<InboxTransaction>;
  #reserved: Promise<() => void> | undefined;
  #begun: Promise<InboxTransaction> | undefined;
  #transaction: InboxTransaction | undefined;

  constructor(attempt: Attempt, share: ConnectionShare, connect: () => Promise<InboxTransaction>) {
    this.#attempt = attempt;
    this.#share = share;
    this.#connect = connect;
  }

  get mustRestart(): boolean {
    return this.#transaction?.mustRestart ?? false;
  }

  /** Waits for this attempt's turn at the pool. */
  reserve(): Promise<unknown> {
    this.#reserved ??= this.#share.take().then((giveBack) => {
      // An abort ends the transaction, however long the handler goes on.
      this.#attempt.watchAbort(giveBack);
      return giveBack;
    });
    return this.#reserved;
  }

  /** For a caller that records events next. */
  begin(): Promise<InboxTransaction> {
    this.#begun ??= this.#begin().catch(retryIfUnavailable);
    return this.#begun;
  }

  /** Makes it ready for statements, with no event recorded. */
  open(): Promise<InboxTransaction> {
    this.opened ??= this.begin().then((transaction) =>
      transaction.record([]).then(() => transaction, retryIfUnavailable),
    );
    return this.opened;
  }

  /** Undoes what is not committed. Never rejects. */
  async end(): Promise<void> {
    if (!this.#reserved) return;
    await (this.opened ?? this.#begun)?.catch(ignore);
    await this.#transaction?.discard();
    (await this.#reserved)();
  }

  async #begin(): Promise<InboxTransaction> {
    await this.reserve();
    const transaction = await this.#connect();
    this.#transaction = transaction;
    this.#attempt.watchAbort((reason) => {
      transaction.abort(reason);
      this.#attempt.watchEnd(() => void transaction.discard());
    });
    return transaction;
  }
}
