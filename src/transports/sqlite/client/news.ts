import { closeSync, openSync, watch, writeSync } from "node:fs";
import { join } from "node:path";
import { setImmediate as nextTurn } from "node:timers/promises";
import { Topics, TopicWaiter } from "../../../driver.ts";
import type { Sql } from "./database.ts";

/** For a writer that died between its commit and the bell, or a file system that reports no changes. */
const POLL_INTERVAL = 250;
const POLL_INTERVAL_WITH_NO_BELL = 10;

export const topics = {
  route: (route: number): string => `route ${route}`,
  claims: (group: string): string => `claims ${group}`,
  delayed: "delayed",
};

/**
 * Wakes those that wait, in any process. A commit says what it has changed in the table `news`, and its writer then
 * touches a file that the others watch. To poll as promptly would keep an idle process busy.
 */
export class News {
  readonly #sql: Sql;
  readonly #topics = new Topics();
  readonly #cleanUps: (() => void)[] = [];
  #bell: number | undefined;
  #isRingDue = false;
  #seen: number;

  constructor(sql: Sql, folder: string) {
    this.#sql = sql;
    this.#seen = sql.value("SELECT max(id) FROM news") ?? 0;
    let interval = POLL_INTERVAL;
    try {
      this.#bell = openSync(join(folder, "bell"), "w");
      const watcher = watch(join(folder, "bell"), this.#look).on("error", this.#look);
      this.#cleanUps.push(() => watcher.close());
    } catch {
      interval = POLL_INTERVAL_WITH_NO_BELL;
    }
    const poll = setInterval(this.#look, interval);
    this.#cleanUps.push(() => clearInterval(poll));
  }

  /** Call it in a write. */
  tell(topic: string): void {
    this.#sql.run("REPLACE INTO news (namespace, topic) VALUES (@ns, ?)", topic);
    if (!this.#isRingDue) void Promise.resolve().then(this.#ring);
    this.#isRingDue = true;
  }

  listen(topic: string, listener: () => void): () => void {
    return this.#topics.listen(topic, listener);
  }

  /** Calls `look` now, and at each piece of news, until it finds something. A number asks for another look in that time. */
  async until<T>(about: readonly string[], stop: AbortSignal, look: () => Promise<T[] | number>): Promise<T[]> {
    const waiter = new TopicWaiter(this, about, stop);
    let timer: NodeJS.Timeout | undefined;
    try {
      while (await waiter.next()) {
        clearTimeout(timer);
        // A read takes no I/O, so a long backlog would otherwise never let a timer run.
        await nextTurn();
        if (stop.aborted) break;
        const found = await look();
        if (typeof found !== "number") return found;
        if (found !== Infinity) timer = setTimeout(waiter.wake, found).unref();
      }
      return [];
    } finally {
      clearTimeout(timer);
      waiter.close();
    }
  }

  close(): void {
    for (const cleanUp of this.#cleanUps.splice(0)) cleanUp();
    if (this.#bell !== undefined) closeSync(this.#bell);
    this.#bell = undefined;
  }

  readonly #ring = (): void => {
    this.#isRingDue = false;
    this.#look();
    try {
      if (this.#bell !== undefined) writeSync(this.#bell, "\n", 0);
    } catch {
      // The others poll.
    }
  };

  readonly #look = (): void => {
    try {
      const text = "SELECT id, topic, namespace = @ns FROM news WHERE id > ? ORDER BY id";
      for (const [id, topic, isOurs] of this.#sql.all<[number, string, number]>(text, this.#seen)) {
        this.#seen = id;
        if (isOurs) this.#topics.notify([topic]);
      }
    } catch {
      // The next look finds the same news.
    }
  };
}
