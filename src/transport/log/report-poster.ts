import { ignore } from "../../support/async.ts";
import { idlyAfter, sleep } from "../../support/time.ts";
import { type GroupStats, REPORT_INTERVAL } from "../port.ts";
import { keys } from "./keys.ts";
import { type Ledger, type RecordKind, readRecord, updateRecord } from "./ledger.ts";
import type { Log } from "./log.ts";
import { liveMembers, readRoster } from "./roster.ts";
import { aString } from "./shapes.ts";

const REPORT: RecordKind<string> = { shape: aString, dispensable: true };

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
    await updateRecord(this.#log.ledger, this.#key, REPORT, () => text);
    this.#posted = text;
  }
}

async function readReport({ ledger, reports }: ReportStore, key: string): Promise<string | undefined> {
  return reports ? reports.get(key)?.() : readRecord(ledger, key, REPORT);
}

/** A group's live instances, and what they have posted. `rosters` is the ledger that has its roster. */
export async function readInstances(
  store: ReportStore,
  rosters: Ledger,
  group: string,
): Promise<Pick<GroupStats, "instances" | "reports">> {
  const key = keys.roster(group);
  const members = liveMembers(await readRoster(rosters, key), rosters).filter(({ leaving }) => !leaving);
  const posted = await Promise.all(members.map(({ id }) => readReport(store, keys.report(key, id))));
  return { instances: members.length, reports: posted.filter((report) => report !== undefined) };
}
