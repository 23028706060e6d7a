import { OwnPool } from "../client/own-pool.ts";
import type { PostgresPool } from "../client/pool.ts";
import type { ResolvedOptions } from "../options.ts";
import { borrow, type PoolHandle } from "./database.ts";

/** The pool of the transport's own store. With a URL it is a second one, so that handlers never hold up events. */
export function poolFor({ pool, dial, storeConnections }: ResolvedOptions): PoolHandle {
  if (!dial) return borrow(pool as PostgresPool);
  const own = new OwnPool({ ...dial, max: storeConnections, fallback_application_name: "lanebus store" });
  return { pool: own.pool, end: () => own.close() };
}
