import type { Connection } from "../port/transport.ts";

/** How long ago a time by the broker's clock was, leaving out any step of that clock. */
export function ageOf(connection: Connection, time: number): number {
  return connection.ageOf?.(time) ?? connection.now() - time;
}
