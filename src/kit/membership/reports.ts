import type { LogDriver, StateStore } from "../../port/driver.ts";
import { type GroupStats, REPORT_INTERVAL } from "../../port/transport.ts";
import { ignore } from "../../support/async.ts";
import { aString } from "../../support/shapes.ts";
import { afterUnref, sleep } from "../../support/time.ts";
import { keys } from "../state/keys.ts";
import { type RecordKind, readRecord, updateRecord } from "../state/state-store.ts";
import { liveMembers, readRoster } from "./roster.ts";

const REPORT: RecordKind<string> = { shape: aString, dispensable: true };

export type ReportStore = Pick<LogDriver, "stateStore" | "reports">;

/** Keeps a member's report in a record of its own, so that heartbeats need not carry it. */
export class ReportWriter {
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
      await sleep(REPORT_INTERVAL, signal, afterUnref);
    }
  }

  async #post(compose: () => string): Promise<void> {
    const text = compose();
    if (text === this.#posted) return;
    await updateRecord(this.#log.stateStore, this.#key, REPORT, () => text);
    this.#posted = text;
  }
}

async function readReport({ stateStore, reports }: ReportStore, key: string): Promise<string | undefined> {
  return reports ? reports.get(key)?.() : readRecord(stateStore, key, REPORT);
}

/** A group's live instances, and what they have posted. `rosters` is the state store that has its roster. */
export async function readInstances(
  store: ReportStore,
  rosters: StateStore,
  group: string,
): Promise<Pick<GroupStats, "instances" | "reports">> {
  const key = keys.roster(group);
  const members = liveMembers(await readRoster(rosters, key), rosters).filter(({ leaving }) => !leaving);
  const posted = await Promise.all(members.map(({ id }) => readReport(store, keys.report(key, id))));
  return { instances: members.length, reports: posted.filter((report) => report !== undefined) };
}
