import type { Entry, Step } from "../history.ts";
import { isForSaga, type Receipt, timerChangeOf } from "../saga.ts";
import { type Findings, nameOf } from "./findings.ts";
import { Table } from "./table.ts";

/** The store's clock and the history's may drift apart. */
const CLOCK_ERROR = 100;

interface Key {
  /** The id of each turn's receipt. */
  readonly receipts: string[];
  /** The highest of its ordered events that has had a step. */
  front: number;
  timer?: { readonly cause: string | undefined; readonly publishedAt: number; readonly dueAt: number };
}

interface Published {
  readonly publish: Entry;
  answer?: Entry["kind"];
  hasStep?: boolean;
}

/** Finds `saga`: it plays each key's receipts against what was published, and against what its timer should do. */
export class Steps {
  readonly counts = { steps: 0, timers: 0 };
  readonly #keys = new Table<Key>(() => ({ receipts: [], front: 0 }));
  readonly #published = new Map<string, Published>();
  readonly #owed = new Set<Published>();
  readonly #findings: Findings;

  constructor(findings: Findings) {
    this.#findings = findings;
  }

  /** The events that were published by `time`, and the timers that they set, which have yet to run. */
  outstanding(time: number): number {
    const timers = this.#keys.all().filter(({ timer }) => timer && timer.publishedAt <= time);
    return timers.length + [...this.#owed].filter(({ publish }) => publish.at <= time).length;
  }

  published(entry: Entry): void {
    if (isForSaga(entry)) this.#published.set(nameOf(entry), { publish: entry });
  }

  answered(entry: Entry): void {
    const published = this.#published.get(nameOf(entry));
    if (!published) return;
    published.answer = entry.kind;
    if (entry.kind === "confirm" && !published.hasStep) this.#owed.add(published);
    if (entry.kind === "rollback" && published.hasStep) this.#fault(entry.at, entry, "had a step with no commit");
  }

  /** A receipt may come again, as any event may, but then with the same id. */
  heard(id: string, receipt: Receipt): void {
    const { turn, step, at } = receipt;
    const key = this.#keys.of(receipt.key);
    if (key.receipts[turn - 1] === id) return;
    if (turn !== key.receipts.length + 1)
      this.#findings.add("saga", at, `Key ${receipt.key} had step ${turn} after step ${key.receipts.length}`);
    key.receipts[turn - 1] = id;
    this.counts.steps++;
    if (step) this.#handled(key, step, receipt);
    else this.#timerRan(key, receipt);
  }

  finish(at: number): void {
    for (const { publish } of this.#owed) this.#fault(at, publish, "was confirmed, and had no step");
    for (const { timer } of this.#keys.all())
      if (timer) this.#findings.add("saga", at, `The timer that event ${timer.cause} set never ran`);
  }

  #handled(key: Key, step: Step, { at, cause }: Receipt): void {
    const published = this.#published.get(nameOf(step));
    if (!published || published.answer === "rollback") {
      this.#fault(at, step, "had a step with no commit");
      return;
    }
    if (published.hasStep) this.#fault(at, step, "had a second step");
    else if (step.flow === "ordered" && step.n < key.front && !["reject", "undo"].includes(published.answer ?? ""))
      this.#fault(at, step, `had its step after event ${key.front}`);
    if (step.flow === "ordered") key.front = Math.max(key.front, step.n);
    published.hasStep = true;
    this.#owed.delete(published);
    const change = timerChangeOf(step);
    if (change !== undefined)
      key.timer = change === "clear" ? undefined : { cause, publishedAt: published.publish.at, dueAt: at + change };
  }

  #timerRan(key: Key, { key: name, turn, at, cause }: Receipt): void {
    const { timer } = key;
    const what = `Step ${turn} of key ${name} was a timer that`;
    this.counts.timers++;
    if (!timer || timer.cause !== cause) {
      this.#findings.add("saga", at, `${what} was cleared, replaced or spent`);
      return;
    }
    if (timer.dueAt - at > CLOCK_ERROR) this.#findings.add("saga", at, `${what} ran ${timer.dueAt - at} ms early`);
    key.timer = undefined;
  }

  #fault(at: number, step: Step, what: string): void {
    this.#findings.add("saga", at, `The ${nameOf(step)} ${what}`, { step });
  }
}
