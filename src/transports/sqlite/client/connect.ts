import { existsSync, statSync } from "node:fs";
import { dirname } from "node:path";
import type BetterSqlite from "better-sqlite3";
import { invalidOption, LanebusError } from "../../../driver.ts";
import { refusedFile } from "./errors.ts";

/** It is passed in, so that `fromUrl` can give a store without loading it. */
export type Client = typeof BetterSqlite;
export type Handle = BetterSqlite.Database;

/** Up to 3.51.2, processes that write and checkpoint at once can corrupt a file. Two older lines have the fix. */
export function hasWalResetFix(version: string): boolean {
  const [major = 0, minor = 0, patch = 0] = version.split(".").map(Number);
  const firstFixed: Record<number, number> = { 44: 6, 50: 7, 51: 3 };
  return major > 3 || minor > 51 || patch >= (firstFixed[minor] ?? Infinity);
}

function checkClient(Client: Client): void {
  let probe: Handle;
  try {
    probe = new Client(":memory:");
  } catch (cause) {
    const message = "better-sqlite3 has no binary for this version of Node. Run: npm rebuild better-sqlite3";
    throw new LanebusError("UNSUPPORTED", message, { cause });
  }
  const version = probe.prepare("SELECT sqlite_version()").pluck().get() as string;
  probe.close();
  if (hasWalResetFix(version)) return;
  const message = `SQLite ${version} can lose commits when processes share a file. Run: npm install better-sqlite3@12`;
  throw new LanebusError("UNSUPPORTED", message);
}

/** With no busy timeout, since SQLite would wait it out on the event loop. */
export function connect(Client: Client, path: string): Handle {
  checkClient(Client);
  if (!existsSync(dirname(path))) throw invalidOption(`The folder of "${path}" does not exist. Create it first.`);
  const found = statSync(path, { throwIfNoEntry: false });
  // SQLite takes a file of one byte for an empty one, and would write over it.
  if (found && (!found.isFile() || found.size === 1)) throw refusedFile(path, "is not a database");
  return new Client(path, { timeout: 0 });
}
