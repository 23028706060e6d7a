import { ignore } from "../../support/async.ts";
import { idlyAfter, sleep } from "../../support/time.ts";
import { REPORT_INTERVAL } from "../port.ts";
import { updateRecord } from "./ledger.ts";
import type { Log } from "./log.ts";

export type ReportStore = Pick<Log, "ledger" | "reports">;

/** Keeps a member's report in a record of its own, so that heartbeats need not carry it. */
export class ReportPoster {
  readonly #log: ReportStore;
  readonly #key: string;
  readonly #stop = new AbortController();
  readonly #posting: Promise<void> | undefined;
  #posted: string | undefined;

  constructor(log: ReportStore, key: string, compose: () => string) {
    this.#log = log;
    this.#key = key;
    if (log.reports) log.reports.set(key, compose);
    else this.#posting = this.#postChanges(compose);
  }

  static async read(log: ReportStore, key: string): Promise<string | undefined> {
    if (log.reports) return log.reports.get(key)?.();
    const stored = await log.ledger.get(key);
    return stored && (JSON.parse(stored.value) as string);
  }

  /** For a member that was struck off the roster, and its report with it. */
  repost(): void {
    this.#posted = undefined;
  }

  /** Once it resolves, nothing more is written. */
  async stop(): Promise<void> {
    this.#stop.abort();
    this.#log.reports?.delete(this.#key);
    await this.#posting;
  }

  async #postChanges(compose: () => string): Promise<void> {
    const { signal } = this.#stop;
    while (!signal.aborted) {
      // The heartbeat reports an outage, and the next round tries again.
      await this.#post(compose).catch(ignore);
      await sleep(REPORT_INTERVAL, signal, idlyAfter);
    }
  }

  async #post(compose: () => string): Promise<void> {
    const text = compose();
    if (text === this.#posted) return;
    await updateRecord(this.#log.ledger, this.#key, () => text);
    this.#posted = text;
  }
}
