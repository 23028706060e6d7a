import { randomUUID } from "node:crypto";
import { mkdirSync, readdirSync, rmSync, statSync } from "node:fs";
import { join } from "node:path";
import { LanebusError, type Presence } from "../../../driver.ts";
import type { Client, Handle } from "./connect.ts";

const AN_ID = /^[\da-f-]{36}$/;
/** A younger file may be about to be locked. */
const SWEEP_AGE = 60_000;
/** A dead process's file is the proof of its death, so such files stay until there are this many. */
const MOST_FILES = 100;

/**
 * An empty file that this connection keeps locked. The system frees the lock when the process ends, and not while it is
 * frozen. A process id would not do: containers that share a folder each have their own. A missing file proves nothing,
 * since someone may have deleted it as a stale lock.
 */
export class LockFile implements Presence {
  readonly id: string = randomUUID();
  readonly folder: string;
  readonly #Client: Client;
  readonly #lock: Handle;
  /** Found alive a moment ago. A busy queue asks at every read. */
  readonly #alive = new Set<string>();
  readonly #swept = new Set<string>();

  constructor(Client: Client, databasePath: string) {
    this.#Client = Client;
    this.folder = `${databasePath}-live`;
    try {
      mkdirSync(this.folder, { recursive: true });
      const ids = readdirSync(this.folder);
      for (const id of ids.length > MOST_FILES ? ids : []) {
        const made = statSync(join(this.folder, id), { throwIfNoEntry: false })?.mtimeMs ?? Infinity;
        if (Date.now() - made > SWEEP_AGE && this.isGone(id)) this.#swept.add(id);
      }
      for (const id of this.#swept) rmSync(join(this.folder, id), { force: true });
      this.#lock = new Client(join(this.folder, this.id));
      this.#lock.exec("PRAGMA journal_mode = MEMORY; BEGIN EXCLUSIVE");
    } catch (cause) {
      const code = (cause as { code?: string }).code === "ENOSPC" ? "BROKER_FULL" : "ACCESS_DENIED";
      const message = `lanebus could not write in "${this.folder}": ${(cause as Error).message}. This user must be able to, and its disk must have room.`;
      throw new LanebusError(code, message, { cause });
    }
  }

  isGone(id: string): boolean {
    if (this.#swept.has(id)) return true;
    if (id === this.id || this.#alive.has(id) || !AN_ID.test(id)) return false;
    let probe: Handle | undefined;
    try {
      probe = new this.#Client(join(this.folder, id), { readonly: true, timeout: 0 });
      probe.pragma("schema_version");
      return true;
    } catch {
      if (this.#alive.add(id).size === 1) setTimeout(() => this.#alive.clear(), 100).unref();
      return false;
    } finally {
      probe?.close();
    }
  }

  close(): void {
    this.#lock.close();
    rmSync(join(this.folder, this.id), { force: true });
  }
}
