import type { Attempt } from "../consume/execute/attempt.ts";
import { retryIfUnavailable } from "../inbox/unit-of-work.ts";
import type { InboxTransaction } from "../port/store.ts";
import { ignore } from "../support/async.ts";

export interface Connections {
  /** Resolves to the function that gives the connection back, which may be called twice. */
  take(): Promise<() => void>;
  begin(): Promise<InboxTransaction>;
}

/** The transaction of a step that uses `ctx.tx`. It holds no connection until it is opened. */
export class OwnTransaction {
  /** Undefined until `open` is called. */
  opened: Promise<InboxTransaction> | undefined;
  readonly #attempt: Attempt;
  readonly #connections: Connections;
  #transaction: InboxTransaction | undefined;
  #reserved: Promise<() => void> | undefined;

  constructor(attempt: Attempt, connections: Connections) {
    this.#attempt = attempt;
    this.#connections = connections;
  }

  get mustRestart(): boolean {
    return this.#transaction?.mustRestart ?? false;
  }

  /** Waits for this step's turn at the pool. */
  async reserve(): Promise<void> {
    this.#reserved ??= this.#connections.take();
    // An abort ends the transaction, however long the handler goes on.
    this.#attempt.watchAbort(await this.#reserved);
  }

  open(): Promise<InboxTransaction> {
    this.opened ??= this.#open().catch(retryIfUnavailable);
    return this.opened;
  }

  /** Undoes what is not committed. Never rejects. */
  async end(): Promise<void> {
    await this.opened?.catch(ignore);
    await this.#transaction?.discard();
    await this.#reserved?.then((giveBack) => giveBack(), ignore);
  }

  async #open(): Promise<InboxTransaction> {
    await this.reserve();
    const transaction = await this.#connections.begin();
    this.#transaction = transaction;
    this.#attempt.watchAbort((reason) => transaction.abort(reason));
    await transaction.record([]);
    return transaction;
  }
}
