import type { Entry } from "../history.ts";
import { delayOf, GROUPS } from "../traffic.ts";
import type { Findings } from "./findings.ts";
import { type Healing, TAKEOVER_TIME } from "./healing.ts";
import type { Debt, Ledger } from "./ledger.ts";
import { Table } from "./table.ts";

/** One key or one route, in one group. */
interface Line {
  movedAt: number;
  /** When the newest event that it has begun was published. */
  front: number;
}

interface Route extends Line {
  readonly name: string;
  /** Confirmed events that it has not handled, delayed ones apart. */
  waiting: number;
  owner?: number;
  orphanedAt?: number;
}

/** Finds `stall`: a route that stands still, or an event that a moving route leaves behind. It also times takeovers. */
export class Progress {
  /** For each route of an instance that was killed in a calm, how long it took to move. */
  readonly takeovers: number[] = [];
  readonly #keys = new Table<Line>(() => ({ movedAt: 0, front: 0 }));
  readonly #routes = new Table<Route>((route, group) => ({
    name: `${route < 0 ? "The shared route" : `Partition ${route}`} of group "${GROUPS[group]?.name}"`,
    waiting: 0,
    movedAt: 0,
    front: 0,
  }));
  /** For each group, when an event that has no place in a key's order last began, or was reported. */
  readonly #triedAt = new Table(() => new WeakMap<Debt, number>());
  readonly #findings: Findings;
  readonly #healing: Healing;
  readonly #ledger: Ledger;

  constructor(findings: Findings, healing: Healing, ledger: Ledger) {
    this.#findings = findings;
    this.#healing = healing;
    this.#ledger = ledger;
  }

  /** Handler calls that confirmed events are waiting for. */
  get backlog(): number {
    return this.#routes.all().reduce((sum, { waiting }) => sum + waiting, 0);
  }

  get orphans(): number {
    return this.#routes.all().filter(({ orphanedAt }) => orphanedAt !== undefined).length;
  }

  confirmed(entry: Entry, { owed }: Debt): void {
    for (const group of entry.flow === "delayed" ? [] : owed) {
      const route = this.#routeOf(entry, group);
      if (route.waiting++ === 0) route.movedAt = entry.at;
    }
  }

  began(entry: Entry): void {
    const { at, process, flow, key, group } = entry;
    const debt = this.#ledger.debtOf(entry);
    const route = this.#routeOf(entry, group);
    for (const line of flow === "unkeyed" ? [route] : [route, this.#keys.of(key, group)]) {
      line.movedAt = at;
      line.front = Math.max(line.front, debt?.publish.at ?? 0);
    }
    if (debt && flow !== "ordered") this.#triedAt.of(group).set(debt, at);
    if (flow === "unkeyed" || process === route.owner) return;
    if (route.orphanedAt !== undefined) this.takeovers.push(at - route.orphanedAt);
    route.orphanedAt = undefined;
    route.owner = process;
  }

  paid(entry: Entry, { answer }: Debt): void {
    if (answer?.kind === "confirm" && entry.flow !== "delayed") this.#routeOf(entry, entry.group).waiting--;
  }

  killedInCalm({ process, at }: Entry): void {
    for (const route of this.#routes.all()) if (route.owner === process) route.orphanedAt = at;
  }

  tick(at: number): void {
    if (this.#healing.isUnderWay(at)) return;
    for (const route of this.#routes.all()) {
      const idle = at - route.movedAt;
      if (route.waiting === 0 || idle <= TAKEOVER_TIME) continue;
      this.#findings.add("stall", at, `${route.name} has started none of its ${route.waiting} events for ${idle} ms`);
      route.movedAt = at;
    }
    for (const debt of this.#ledger.open) {
      const { answer, owed } = debt;
      if (answer && at - answer.at > TAKEOVER_TIME) for (const group of owed) this.#checkEvent(debt, answer, group, at);
    }
  }

  /** By what has passed the event, and not by how long it has waited, since a backlog is no stall. */
  #checkEvent(debt: Debt, confirm: Entry, group: number, at: number): void {
    const { flow } = confirm;
    const key = this.#keys.of(confirm.key, group);
    const triedAt = this.#triedAt.of(group);
    const movedAt = flow === "ordered" ? key.movedAt : (triedAt.get(debt) ?? 0);
    // A delayed event may be waiting behind others of its key, so only that key can be said to pass it.
    const { front } = flow === "delayed" ? key : this.#routeOf(confirm, group);
    const gap = front - Math.max(movedAt, confirm.at + (delayOf(confirm) ?? 0));
    if (gap <= TAKEOVER_TIME) return;
    this.#findings.about({ ...confirm, at, group }, "stall", `waits, while events that came ${gap} ms later have run`);
    if (flow === "ordered") key.movedAt = at;
    else triedAt.set(debt, at);
  }

  #routeOf(entry: Entry, group: number): Route {
    return this.#routes.of(this.#ledger.seriesOf(entry).route, group);
  }
}
