import { execFile } from "node:child_process";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { expect } from "vitest";
import { type PostgresServer, sql } from "../support/postgres-server.ts";

const main = fileURLToPath(new URL("../../examples/ticketing/main.ts", import.meta.url));

/** Needs the package to be built. */
export async function expectTicketingPasses(server: PostgresServer, url: string) {
  const [tickets, orders] = await Promise.all([server.createDatabase(), server.createDatabase()]);
  const args = ["--import=tsx", main, "--url", url, "--tickets-db", tickets, "--orders-db", orders];
  const { stdout } = await promisify(execFile)(process.execPath, args, { timeout: 110_000 });
  expect(stdout).toContain("OK: the two databases agree on all 400 tickets");
  const statuses = await sql(orders, "SELECT status FROM orders ORDER BY status");
  expect(statuses).toEqual([{ status: "cancelled" }, { status: "paid" }]);
  const text = "SELECT id, title, price, version FROM tickets ORDER BY id";
  const replica = await sql(orders, text);
  expect(replica).toEqual(await sql(tickets, text));
  expect(replica.map(({ version }) => version)).toEqual(new Array(400).fill(2));
}
