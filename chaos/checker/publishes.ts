import type { Entry } from "../history.ts";
import type { Findings } from "./findings.ts";
import { type Healing, PUBLISH_TIMEOUT, TAKEOVER_TIME } from "./healing.ts";
import type { Debt } from "./ledger.ts";
import type { Processes } from "./processes.ts";
import { Table } from "./table.ts";

/** Finds `publish`: a call that hangs, or is rejected without cause. */
export class Publishes {
  readonly #publishers = new Table((id) => ({ id, unanswered: 0, answeredAt: 0 }));
  readonly #findings: Findings;
  readonly #healing: Healing;
  readonly #processes: Processes;

  constructor(findings: Findings, healing: Healing, processes: Processes) {
    this.#findings = findings;
    this.#healing = healing;
    this.#processes = processes;
  }

  called({ process, at }: Entry): void {
    const publisher = this.#publishers.of(process);
    if (publisher.unanswered++ === 0) publisher.answeredAt = at;
  }

  answered(entry: Entry, { publish }: Debt): void {
    const { kind, process, at } = entry;
    const publisher = this.#publishers.of(process);
    publisher.unanswered--;
    publisher.answeredAt = at;
    if (kind === "confirm" || kind === "rollback") return;
    const waited = at - publish.at;
    if (!this.#healing.isUnderWay(at)) this.#findings.about(entry, "publish", "was rejected with every fault over");
    else if (kind === "reject" && !this.#processes.of(process).stopping && waited < PUBLISH_TIMEOUT - 1)
      this.#findings.about(entry, "publish", `was rejected after only ${waited} ms`);
  }

  exited({ process, at }: Entry): void {
    const { unanswered } = this.#publishers.of(process);
    if (unanswered === 0) return;
    this.#findings.add("publish", at, `Process ${process} stopped with ${unanswered} publishes unanswered`);
  }

  tick(at: number): void {
    for (const publisher of this.#publishers.all()) {
      const { alive, frozen, thawedAt } = this.#processes.of(publisher.id);
      const silence = at - Math.max(publisher.answeredAt, thawedAt);
      if (!alive || frozen || publisher.unanswered === 0 || silence <= PUBLISH_TIMEOUT + TAKEOVER_TIME) continue;
      this.#findings.add("publish", at, `No publish of process ${publisher.id} has settled for ${silence} ms`);
      publisher.answeredAt = at;
    }
  }

  finish(at: number, debts: Iterable<Debt>): void {
    for (const { publish, answer } of debts) {
      if (!answer && this.#processes.of(publish.process).alive)
        this.#findings.about({ ...publish, at }, "publish", "was never answered");
    }
  }
}
