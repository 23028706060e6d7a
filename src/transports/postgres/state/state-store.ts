import type { BrokerClock } from "../../../kit/broker-clock.ts";
import type { StateStore, StoredRecord } from "../../../port/driver.ts";
import { LEASE_TIME } from "../../../port/transport.ts";
import { coalesce } from "../client/coalesce.ts";
import type { Database } from "../client/database.ts";
import type { Watch } from "../client/watch.ts";

interface Put {
  readonly key: string;
  readonly value: string;
  readonly revision: number;
}

/** A row for each record. Heartbeats and checkpoints that fall together share a query and a commit. */
export class PostgresStateStore implements StateStore {
  readonly leaseTime: number = LEASE_TIME;
  readonly clock: BrokerClock;
  readonly #database: Database;
  readonly #watch: Watch;

  constructor(database: Database, watch: Watch) {
    this.#database = database;
    this.#watch = watch;
    this.clock = watch.clock;
  }

  now(): number {
    return this.clock.now();
  }

  readonly get: StateStore["get"] = coalesce(async (keys: string[]) => {
    const text = `SELECT key, value, revision FROM ${this.#database.schema}.ledger WHERE namespace = $1 AND key = ANY ($2)`;
    const rows = await this.#database.control<[string, string, string]>(text, [keys]);
    const found = new Map<string, StoredRecord>(rows.map(([key, value, at]) => [key, { value, revision: Number(at) }]));
    return keys.map((key) => found.get(key));
  });

  put(key: string, value: string, revision: number): Promise<number | undefined> {
    return this.#put({ key, value, revision });
  }

  async remove(key: string): Promise<void> {
    await this.#database.control(`DELETE FROM ${this.#database.schema}.ledger WHERE namespace = $1 AND key = $2`, [
      key,
    ]);
  }

  signal(key: string): void {
    this.#watch.signal(key);
  }

  listen(key: string, listener: () => void): () => void {
    return this.#watch.listen(key, listener);
  }

  readonly #put = coalesce(
    async (puts: Put[]) => {
      const sorted = puts.toSorted((a, b) => Number(a.key > b.key) - Number(a.key < b.key));
      const columns = (["key", "value", "revision"] as const).map((column) => sorted.map((put) => put[column]));
      const text = `SELECT * FROM ${this.#database.schema}.put($1, $2, $3, $4)`;
      const rows = await this.#database.control<[string | null]>(text, columns);
      return puts.map((put) => Number(rows[sorted.indexOf(put)]?.[0]) || undefined);
    },
    () => 64,
  );
}
