import pg from "pg";
import { PostgresServer } from "../../test/support/postgres-server.ts";
import type { Payload } from "../contender.ts";
import type { Open } from "./counters.ts";

/** It has no state for a key, so a workflow's one step changes a row. A queue's partitions keep the order. */
export const dbos: Open = async (onApplied) => {
  const { DBOS } = await import("@dbos-inc/dbos-sdk");
  const database = await PostgresServer.launch(process.env.POSTGRESQL_CONF);
  const pool = new pg.Pool({ connectionString: database.url });
  await pool.query("CREATE TABLE counters (key text PRIMARY KEY, count integer)");
  const add = "INSERT INTO counters VALUES ($1, 1) ON CONFLICT (key) DO UPDATE SET count = counters.count + 1";
  const count = DBOS.registerWorkflow(
    async (payload: Payload) => {
      await DBOS.runStep(async () => void (await pool.query(add, [payload.key])), { name: "add" });
      onApplied(payload);
    },
    { name: "count" },
  );
  DBOS.setConfig({ name: "bench", systemDatabaseUrl: database.url, logLevel: "error", runAdminServer: false });
  await DBOS.launch();
  await DBOS.registerQueue("counters", { partitionConcurrency: 1, minPollingIntervalMs: 10 });
  return {
    publish: (payload) =>
      DBOS.startWorkflow(count, { queueName: "counters", enqueueOptions: { queuePartitionKey: payload.key } })(payload),
    read: async (key) => (await pool.query("SELECT count FROM counters WHERE key = $1", [key])).rows[0]?.count,
    async close() {
      await DBOS.shutdown();
      await pool.end();
      await database.dispose();
    },
  };
};
