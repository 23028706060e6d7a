import { anInboxRetention, type HandlerTransaction, type Rules, type Store } from "../../../driver.ts";

export interface SqliteStoreOptions {
  /** How long the inbox remembers an event id; may be `Infinity`. Default 14 days. */
  inboxRetention?: number;
}

export interface SqliteStore extends Store {
  /** Commits if `work` resolves, and rolls back if it throws. Pass its `tx` to `publish`. */
  transaction<T>(work: (tx: HandlerTransaction) => T | PromiseLike<T>): Promise<T>;
}

export const STORE_RULES: Rules<SqliteStoreOptions> = { inboxRetention: anInboxRetention };
