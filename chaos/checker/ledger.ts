import type { Entry, Flow, Step } from "../history.ts";
import { audienceOf, delayOf, routeOf } from "../traffic.ts";
import { type Findings, nameOf } from "./findings.ts";
import type { Healing } from "./healing.ts";
import { Table } from "./table.ts";

/** A delay is kept by the broker's clock, which a client knows only roughly. */
const CLOCK_ERROR = 100;

/** One flow of one key, as its publisher sees it. */
export interface Series {
  readonly route: number;
  issued: number;
  /** The first event that was published in the calm that began at `since`. */
  calm?: { readonly since: number; readonly from: number };
  /** These hold back no later event. One that was not rolled back may have been stored. */
  rejected?: Map<number, Entry["kind"]>;
  readonly debts: Map<number, Debt>;
}

export interface Debt {
  readonly publish: Entry;
  answer?: Entry;
  /** The groups that have neither handled nor dropped it. */
  owed: readonly number[];
}

const newSeries = (flow: Flow): Table<Series> =>
  new Table((key) => ({ route: routeOf({ key, flow, n: 0 }), issued: 0, debts: new Map() }));

const idOf = (entry: Entry): string => `${entry.group} ${nameOf(entry)}`;

/** Sets what was handled against what was published, and finds `lost`, `phantom`, `early` and `repeat`. */
export class Ledger {
  readonly counts = {
    confirmed: 0,
    rejected: 0,
    calls: 0,
    repeats: 0,
    aborted: 0,
    callsInCalm: 0,
    replays: 0,
    drops: 0,
  };
  /** The events that are unanswered, or confirmed and not handled. */
  readonly open = new Set<Debt>();
  readonly #series = { ordered: newSeries("ordered"), delayed: newSeries("delayed"), unkeyed: newSeries("unkeyed") };
  /** The events that have failed for good, and whether a replay has been asked for since they last ran. */
  readonly #givenUp = new Map<string, { mayRerun: boolean }>();
  readonly #findings: Findings;
  readonly #healing: Healing;

  constructor(findings: Findings, healing: Healing) {
    this.#findings = findings;
    this.#healing = healing;
  }

  seriesOf({ flow, key }: Step): Series {
    return this.#series[flow].of(key);
  }

  debtOf(step: Step): Debt | undefined {
    return this.seriesOf(step).debts.get(step.n);
  }

  published(entry: Entry): void {
    const series = this.seriesOf(entry);
    const debt = { publish: entry, owed: audienceOf(entry.key) };
    series.issued = entry.n;
    series.debts.set(entry.n, debt);
    this.open.add(debt);
    const since = this.#healing.calmSince;
    if (since !== undefined && series.calm?.since !== since) series.calm = { since, from: entry.n };
  }

  answered(entry: Entry): Debt {
    const { kind, n } = entry;
    const series = this.seriesOf(entry);
    const debt = series.debts.get(n) as Debt;
    debt.answer = entry;
    if (kind === "confirm") this.counts.confirmed++;
    else {
      series.rejected = (series.rejected ?? new Map()).set(n, kind);
      this.open.delete(debt);
    }
    if (kind === "reject" || kind === "undo") this.counts.rejected++;
    for (const group of kind === "rollback" ? audienceOf(entry.key) : [])
      if (!debt.owed.includes(group)) this.#findings.about({ ...entry, group }, "phantom", "ran with no commit");
    if (debt.owed.length === 0 || kind === "rollback") this.#close(debt);
    return debt;
  }

  /** False for an event that should not exist, which no other rule can place. */
  began(entry: Entry): boolean {
    const { n, key, group, at } = entry;
    const series = this.seriesOf(entry);
    this.counts.calls++;
    if (n > series.issued || !audienceOf(key).includes(group) || series.rejected?.get(n) === "rollback") {
      this.#findings.about(entry, "phantom", "was handled, but never published to the group");
      return false;
    }
    const inCalm = this.#isOfThisCalm(entry);
    const debt = series.debts.get(n);
    if (inCalm) this.counts.callsInCalm++;
    const letter = this.#givenUp.get(idOf(entry));
    if (letter ? !letter.mayRerun : !debt?.owed.includes(group)) {
      this.counts.repeats++;
      if (inCalm) this.#findings.about(entry, "repeat", "ran again, with no fault since it was published");
    }
    if (letter) letter.mayRerun = false;
    const lead = debt ? debt.publish.at + (delayOf(entry) ?? -Infinity) - at : 0;
    if (lead > CLOCK_ERROR) this.#findings.about(entry, "early", `began ${lead} ms before it was due`);
    return true;
  }

  aborted(entry: Entry): void {
    this.counts.aborted++;
    if (!this.#isOfThisCalm(entry)) return;
    this.#findings.about(entry, "repeat", "was aborted, with no fault since it was published");
  }

  gaveUp(entry: Entry): void {
    this.#givenUp.set(idOf(entry), { mayRerun: false });
  }

  /** For a replay or a drop. False for a letter that should not exist. */
  released(entry: Entry): boolean {
    const letter = this.#letterOf(entry);
    if (letter && entry.kind === "replay") letter.mayRerun = true;
    this.counts[entry.kind === "replay" ? "replays" : "drops"]++;
    return letter !== undefined;
  }

  /** For an event that succeeded or was dropped. Gives the debt, if the group still owed it. */
  settled(entry: Entry): Debt | undefined {
    const { group } = entry;
    const debt = this.debtOf(entry);
    if (!debt?.owed.includes(group)) return undefined;
    debt.owed = debt.owed.filter((each) => each !== group);
    if (debt.answer && debt.owed.length === 0) this.#close(debt);
    return debt;
  }

  buried(letter: Entry): void {
    if (this.#letterOf(letter)) this.settled(letter);
  }

  finish(at: number): void {
    for (const { publish, answer, owed } of this.open) {
      for (const group of owed) {
        const entry = { ...publish, at, group };
        if (this.#givenUp.has(idOf(entry)))
          this.#findings.about(entry, "lost", "failed for good, and is no dead letter");
        else if (answer) this.#findings.about(entry, "lost", "was confirmed, and never handled");
      }
    }
  }

  #letterOf(entry: Entry): { mayRerun: boolean } | undefined {
    const letter = this.#givenUp.get(idOf(entry));
    if (!letter) this.#findings.about(entry, "phantom", "never failed for good, yet is a dead letter");
    return letter;
  }

  #isOfThisCalm(step: Step): boolean {
    const { calm } = this.seriesOf(step);
    return calm !== undefined && calm.since === this.#healing.calmSince && step.n >= calm.from;
  }

  #close(debt: Debt): void {
    this.seriesOf(debt.publish).debts.delete(debt.publish.n);
    this.open.delete(debt);
  }
}
