import { logTransport } from "../../kit/log/connection.ts";
import type { Transport } from "../../port/transport.ts";
import { guard } from "./client/pool.ts";
import { serverOf } from "./client/server.ts";
import { openDriver } from "./driver.ts";
import { type PostgresOptions, resolveOptions } from "./options.ts";
import { poolFor } from "./store/default-pool.ts";
import { storeOn } from "./store/index.ts";

export type { PostgresClient, PostgresPool } from "./client/pool.ts";
export type { PostgresMessage } from "./consume/entry.ts";
export type { PostgresOptions } from "./options.ts";
export { migrationSql } from "./storage/migrations.ts";
export { type PostgresStoreOptions, postgresStore } from "./store/index.ts";

/** A PostgreSQL database as the broker. With no URL and no pool, it reads `DATABASE_URL`. */
export function postgres(urlOrOptions?: string | PostgresOptions): Transport {
  const options = resolveOptions(urlOrOptions);
  if (options.pool) guard(options.pool);
  return {
    ...logTransport("PostgreSQL", (settings) => openDriver(options, settings)),
    server: serverOf(options),
    store: storeOn(() => poolFor(options), { schema: options.schema }),
  };
}

postgres.schemes = ["postgres", "postgresql"];
