import type { Store, Transaction } from "../../src/index.ts";

/** A worker throws it to roll a transaction back on purpose. */
export const ROLLBACK = new Error("Planned rollback");

export interface WorkerStore {
  readonly store: Store;
  transaction(work: (tx: Transaction) => Promise<void>): Promise<void>;
}

export async function storeAt(url: string): Promise<WorkerStore> {
  if (url.startsWith("sqlite:")) {
    const { store } = (await import("../../src/transports/sqlite/index.ts")).sqlite(url);
    return { store, transaction: store.transaction };
  }
  const { Pool } = (await import("pg")).default;
  const pool = new Pool({ connectionString: url, connectionTimeoutMillis: 5000, query_timeout: 10_000 });
  return {
    store: (await import("../../src/transports/postgres/index.ts")).postgresStore(pool),
    async transaction(work) {
      const tx = await pool.connect();
      try {
        await tx.query("BEGIN");
        await work(tx).catch(async (error) => {
          if (error === ROLLBACK) await tx.query("ROLLBACK");
          throw error;
        });
        await tx.query("COMMIT");
        tx.release();
      } catch (error) {
        tx.release(error !== ROLLBACK);
        throw error;
      }
    },
  };
}
