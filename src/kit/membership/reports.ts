import type { StateStore } from "../../port/driver.ts";
import { type GroupStats, REPORT_INTERVAL } from "../../port/transport.ts";
import { ignore } from "../../support/async.ts";
import { aString } from "../../support/shapes.ts";
import { afterUnref, sleep } from "../../support/time.ts";
import { keys } from "../state/keys.ts";
import { type RecordKind, readRecord, updateRecord } from "../state/state-store.ts";
import { liveMembers, readRoster } from "./roster.ts";

const REPORT: RecordKind<string> = { shape: aString, dispensable: true };

/** Where every instance is in this process, a report is asked for when needed, and not stored by a timer. */
const localReports = new WeakMap<StateStore, Map<string, () => string>>();

/** Keeps a member's report in a record of its own, so that heartbeats need not carry it. */
export class ReportWriter {
  readonly #stop = new AbortController();
  readonly #writing: Promise<void> | undefined;
  #written: string | undefined;

  constructor(stateStore: StateStore, key: string, compose: () => string) {
    if (stateStore.leaseTime === Infinity) {
      const reports = localReports.get(stateStore) ?? new Map();
      localReports.set(stateStore, reports.set(key, compose));
      this.#stop.signal.addEventListener("abort", () => reports.delete(key));
    } else this.#writing = this.#writeChanges(stateStore, key, compose);
  }

  /** For a member that was removed from the roster, and its report with it. */
  writeAgain(): void {
    this.#written = undefined;
  }

  /** Once it resolves, nothing more is written. */
  async stop(): Promise<void> {
    this.#stop.abort();
    await this.#writing;
  }

  async #writeChanges(stateStore: StateStore, key: string, compose: () => string): Promise<void> {
    const write = async (): Promise<void> => {
      const text = compose();
      if (text !== this.#written) this.#written = (await updateRecord(stateStore, key, REPORT, () => text)).record;
    };
    while (!this.#stop.signal.aborted) {
      // The heartbeat reports an outage, and the next round tries again.
      await write().catch(ignore);
      await sleep(REPORT_INTERVAL, this.#stop.signal, afterUnref);
    }
  }
}

/** A group's live instances, and their reports. */
export async function readInstances(
  stateStore: StateStore,
  group: string,
): Promise<Pick<GroupStats, "instances" | "reports">> {
  const roster = keys.roster(group);
  const members = liveMembers(await readRoster(stateStore, roster), stateStore).filter(({ leaving }) => !leaving);
  const read = async (key: string): Promise<string | undefined> =>
    localReports.get(stateStore)?.get(key)?.() ?? readRecord(stateStore, key, REPORT);
  const reports = await Promise.all(members.map(({ id }) => read(keys.report(roster, id))));
  return { instances: members.length, reports: reports.filter((report) => report !== undefined) };
}
