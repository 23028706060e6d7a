import type { Entry } from "../history.ts";
import { type Finding, Findings } from "./findings.ts";
import { Healing } from "./healing.ts";
import { Lanes } from "./lanes.ts";
import { Ledger } from "./ledger.ts";
import { Processes } from "./processes.ts";
import { Progress } from "./progress.ts";
import { Publishes } from "./publishes.ts";
import { Steps } from "./steps.ts";

/**
 * Judges a history against guarantees 1, 2, 3 and 5, in one pass. It keeps a record for each key and for each event that is
 * still owed, and none for an event that is handled.
 */
export class Checker {
  readonly #findings = new Findings();
  readonly #healing = new Healing();
  readonly #processes = new Processes(this.#findings);
  readonly #ledger = new Ledger(this.#findings, this.#healing);
  readonly #publishes = new Publishes(this.#findings, this.#healing, this.#processes);
  readonly #lanes = new Lanes(this.#findings, this.#processes, this.#ledger);
  readonly progress: Progress = new Progress(this.#findings, this.#healing, this.#ledger, this.#processes);
  readonly findings: Finding[] = this.#findings.all;
  readonly counts: Ledger["counts"] = this.#ledger.counts;
  /** For a run that has the saga. */
  readonly steps: Steps | undefined;

  constructor({ saga = false } = {}) {
    this.steps = saga ? new Steps(this.#findings) : undefined;
  }

  /** What keeps the run from being whole up to `time`: events published by then, keys that are behind, unwell processes. */
  outstanding(time: number): number {
    let count = this.#processes.unwell.length + this.#lanes.peaksLeftBehind.filter(({ at }) => at <= time).length;
    for (const { publish, answer } of this.#ledger.open)
      if (publish.at <= time && (answer || this.#processes.of(publish.process).alive)) count++;
    return count + (this.steps?.outstanding(time) ?? 0);
  }

  take(entry: Entry): void {
    const { kind } = entry;
    if (kind === "publish") this.#published(entry);
    else if (kind === "confirm" || kind === "reject" || kind === "undo" || kind === "rollback") this.#answered(entry);
    else if (kind === "begin") this.#began(entry);
    else if (kind === "done" || kind === "fail" || kind === "give-up" || kind === "abort") this.#ended(entry);
    else if (kind === "replay" || kind === "drop") this.#released(entry);
    else if (kind === "suspect") this.progress.suspected(entry);
    else if (kind === "dead-letter") this.#ledger.buried(entry);
    else if (kind === "tick") this.#tick(entry.at);
    else if (kind === "end") this.#finish(entry.at);
    else this.#happened(entry);
  }

  #published(entry: Entry): void {
    this.#ledger.published(entry);
    this.#publishes.called(entry);
    this.steps?.published(entry);
  }

  #answered(entry: Entry): void {
    const debt = this.#ledger.answered(entry);
    this.#publishes.answered(entry, debt);
    this.steps?.answered(entry);
    if (entry.kind === "confirm") this.progress.confirmed(entry, debt);
  }

  #began(entry: Entry): void {
    if (!this.#ledger.began(entry)) return;
    if (entry.flow !== "unkeyed") this.#lanes.began(entry);
    this.progress.began(entry);
    this.#processes.of(entry.process).waking = false;
  }

  #ended(entry: Entry): void {
    this.#processes.of(entry.process).waking = false;
    if (entry.flow !== "unkeyed") this.#lanes.ended(entry);
    this.progress.ended(entry);
    if (entry.kind === "abort") this.#ledger.aborted(entry);
    if (entry.kind === "give-up") this.#ledger.gaveUp(entry);
    if (entry.kind === "done") this.#settle(entry);
  }

  #released(entry: Entry): void {
    if (!this.#ledger.released(entry)) return;
    this.progress.released(entry);
    if (entry.kind === "replay") return;
    if (entry.flow !== "unkeyed") this.#lanes.dropped(entry);
    this.#settle(entry);
  }

  #settle(entry: Entry): void {
    const debt = this.#ledger.settled(entry);
    if (debt) this.progress.paid(entry, debt);
  }

  #happened(entry: Entry): void {
    if (entry.kind === "kill" && this.#healing.calmSince !== undefined) this.progress.killedInCalm(entry);
    if (entry.kind === "exit") this.#publishes.exited(entry);
    this.#healing.take(entry);
    this.#processes.take(entry);
  }

  #tick(at: number): void {
    this.#publishes.tick(at);
    this.progress.tick(at);
  }

  #finish(at: number): void {
    this.#publishes.finish(at, this.#ledger.open);
    this.#ledger.finish(at);
    this.#lanes.finish(at);
    this.#processes.finish(at);
    this.steps?.finish(at);
  }
}
