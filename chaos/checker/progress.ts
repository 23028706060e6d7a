import { PROBATION } from "../../src/consume/execute/crash-guard.ts";
import type { Entry } from "../history.ts";
import { delayOf, GROUPS } from "../traffic.ts";
import type { Findings } from "./findings.ts";
import { type Healing, TAKEOVER_TIME } from "./healing.ts";
import type { Debt, Ledger } from "./ledger.ts";
import type { Processes } from "./processes.ts";
import { Table } from "./table.ts";

/** One key, or one event that has no key, in one group. */
interface Line {
  movedAt: number;
  /** When the newest event that it has begun was published. */
  front: number;
  /** Its latest call, while that runs or is a dead letter that no operator has taken up. */
  busyWith?: Entry | undefined;
}

interface Route {
  /** When it last went from one key to another. Calls of one key, however many, do nothing for the rest. */
  movedAt: number;
  lastKey?: number;
  front: number;
  /** Confirmed events that it has not handled, delayed ones apart. */
  waiting: number;
  owner?: number;
  orphanedAt?: number;
}

const newLine = (): Line => ({ movedAt: 0, front: 0 });

/** Finds `stall`: a key that waits while its route stands still, or moves on without it. It also times takeovers. */
export class Progress {
  /** For each route of an instance that was killed in a calm, how long it took to move. */
  readonly takeovers: number[] = [];
  /** For each suspect that was made to wait, when that wait ends. */
  readonly probations: number[] = [];
  readonly #keys = new Table(newLine);
  readonly #routes = new Table<Route>(() => ({ waiting: 0, movedAt: 0, front: 0 }));
  /** For each group, the events that have no place in a key's order. */
  readonly #loose = new Table(() => new WeakMap<Debt, Line>());
  readonly #findings: Findings;
  readonly #healing: Healing;
  readonly #ledger: Ledger;
  readonly #processes: Processes;

  constructor(findings: Findings, healing: Healing, ledger: Ledger, processes: Processes) {
    this.#processes = processes;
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
    for (const group of entry.flow === "delayed" ? [] : owed) this.#routeOf(entry, group).waiting++;
  }

  began(entry: Entry): void {
    const { at, process, flow, key, group } = entry;
    const debt = this.#ledger.debtOf(entry);
    const route = this.#routeOf(entry, group);
    const lines = this.#linesOf(entry, group);
    for (const line of [route, ...lines]) line.front = Math.max(line.front, debt?.publish.at ?? 0);
    for (const line of lines) Object.assign(line, { movedAt: at, busyWith: entry });
    if (flow === "unkeyed" || key !== route.lastKey) Object.assign(route, { movedAt: at, lastKey: key });
    if (flow === "unkeyed" || process === route.owner) return;
    if (route.orphanedAt !== undefined) this.takeovers.push(at - route.orphanedAt);
    route.orphanedAt = undefined;
    route.owner = process;
  }

  ended(entry: Entry): void {
    for (const line of this.#linesOf(entry, entry.group)) {
      if (line.busyWith?.process !== entry.process) continue;
      Object.assign(line, { movedAt: entry.at, busyWith: entry.kind === "give-up" ? entry : undefined });
    }
  }

  /** For a replay or a drop. Asking again does not buy more time. */
  released(entry: Entry): void {
    for (const line of this.#linesOf(entry, entry.group)) {
      const { kind, flow, n } = line.busyWith ?? {};
      if (kind === "give-up" && flow === entry.flow && n === entry.n)
        Object.assign(line, { movedAt: entry.at, busyWith: undefined });
    }
  }

  suspected(entry: Entry): void {
    this.probations.push(entry.at + PROBATION);
    // The saga comes after the groups, and has no lines.
    if (entry.group === GROUPS.length) return;
    for (const line of this.#linesOf(entry, entry.group)) line.movedAt = entry.at + PROBATION;
  }

  paid(entry: Entry, { answer }: Debt): void {
    if (answer?.kind === "confirm" && entry.flow !== "delayed") this.#routeOf(entry, entry.group).waiting--;
  }

  killedInCalm({ process, at }: Entry): void {
    for (const route of this.#routes.all()) if (route.owner === process) route.orphanedAt = at;
  }

  tick(at: number): void {
    if (this.#healing.isUnderWay(at)) return;
    for (const { answer, owed } of this.#ledger.open) {
      if (answer && at - answer.at > TAKEOVER_TIME) for (const group of owed) this.#checkEvent(answer, group, at);
    }
  }

  /** By what its route has done meanwhile, and not by how long it has waited, since a backlog is no stall. */
  #checkEvent(confirm: Entry, group: number, at: number): void {
    const lines = this.#linesOf(confirm, group);
    const own = lines.at(-1) as Line;
    const route = this.#routeOf(confirm, group);
    const isDelayed = confirm.flow === "delayed";
    if (lines.some(({ busyWith }) => busyWith && this.#holdsItsKey(busyWith))) return;
    const since = Math.max(own.movedAt, confirm.at + (delayOf(confirm) ?? 0));
    // A delayed event may be waiting behind others of its key, so only that key can be said to pass it.
    const gap = (isDelayed ? (lines[0] as Line) : route).front - since;
    const idle = isDelayed ? 0 : at - Math.max(since, route.movedAt);
    if (Math.max(gap, idle) <= TAKEOVER_TIME) return;
    const why = gap > idle ? `events that came ${gap} ms later have run` : `its route has stood still for ${idle} ms`;
    this.#findings.about({ ...confirm, at, group }, "stall", `waits, while ${why}`);
    own.movedAt = at;
  }

  #holdsItsKey({ kind, process }: Entry): boolean {
    return kind === "give-up" || this.#processes.of(process).alive;
  }

  /** Its key's, if it has a key, and then its own, if it is outside a key's order. */
  #linesOf(step: Entry, group: number): Line[] {
    const lines = step.flow === "unkeyed" ? [] : [this.#keys.of(step.key, group)];
    const debt = step.flow !== "ordered" && this.#ledger.debtOf(step);
    if (!debt) return lines;
    const loose = this.#loose.of(group);
    if (!loose.has(debt)) loose.set(debt, newLine());
    return [...lines, loose.get(debt) as Line];
  }

  #routeOf(entry: Entry, group: number): Route {
    return this.#routes.of(this.#ledger.seriesOf(entry).route, group);
  }
}
