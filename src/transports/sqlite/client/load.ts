import { LanebusError } from "../../../driver.ts";
import type { Client } from "./connect.ts";

export async function loadClient(): Promise<Client> {
  try {
    return (await import("better-sqlite3")).default;
  } catch (cause) {
    throw new LanebusError("UNSUPPORTED", "SQLite needs its client. Run: npm install better-sqlite3@^12.11.1", {
      cause,
    });
  }
}
