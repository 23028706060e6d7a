/**
 * Judges a history against guarantees 1, 2 and 5, in one pass. It keeps a record for each key and for each event that is
 * still owed, and none for an event that is settled.
 */
import type { Entry, Step } from "./history.ts";
import { audienceOf, GROUPS, routeOf } from "./traffic.ts";

/** A killed instance's keys move within this time. */
export const TAKEOVER_TIME = 10_000;
/** The default `publishTimeout`. It is also the time allowed to get over any fault but a kill. */
export const PUBLISH_TIMEOUT = 30_000;

export interface Finding {
  readonly rule: "lost" | "phantom" | "skip" | "overlap" | "repeat" | "stall" | "publish" | "process";
  readonly message: string;
  readonly at: number;
  readonly step?: Step;
  readonly group?: number;
}

/** One flow of one key, as its publisher sees it. */
interface Series {
  readonly route: number;
  issued: number;
  /** The first event that was published in the calm that began at `since`. */
  calm?: { readonly since: number; readonly from: number };
  /** These may or may not be stored, and hold back no later event. */
  rejected?: Set<number>;
  readonly debts: Map<number, Debt>;
}

interface Debt {
  readonly publish: Entry;
  answer: "none" | "confirm" | "reject";
  /** The groups that have not handled it. */
  owed: readonly number[];
}

interface Place {
  readonly call: Entry;
  /** It has succeeded or failed for good, so the key may go on. */
  passed: boolean;
}

/** One key in one group. */
interface Lane {
  /** The latest call for an ordered event. While it is unknown whether a call straddled a freeze, both readings. */
  places: Place[];
  /** The call that has taken the key furthest, of those that succeeded or failed for good. */
  peak?: Entry;
  /** The latest call of any kind. */
  begun?: Entry;
  /** Calls that have neither ended nor been aborted. */
  running: Entry[];
}

/** One route in one group. */
interface Route {
  readonly name: string;
  /** Confirmed events that it has not handled. */
  waiting: number;
  movedAt: number;
  owner?: number;
  orphanedAt?: number;
}

interface Process {
  alive: boolean;
  healthy: boolean;
  stopping: boolean;
  frozen: boolean;
  frozenAt: number;
  thawedAt: number;
  /** It has written nothing since its thaw. */
  waking: boolean;
  unanswered: number;
  answeredAt: number;
}

const MAX_FINDINGS = 1000;

function ensure<Key, Value>(map: Map<Key, Value>, key: Key, create: () => Value): Value {
  if (!map.has(key)) map.set(key, create());
  return map.get(key) as Value;
}

function nameOf({ key, flow, n }: Step): string {
  return `${flow} event ${n} of key ${key}`;
}

function firstInOrder(from: number, { rejected }: Series): number {
  let n = from;
  while (rejected?.has(n)) n++;
  return n;
}

/** The furthest event that may begin now. */
function nextOf({ places }: Lane, series: Series): number {
  return firstInOrder(Math.max(1, ...places.map(({ call, passed }) => (passed ? call.n + 1 : call.n))), series);
}

export class Checker {
  readonly findings: Finding[] = [];
  readonly counts = { confirmed: 0, rejected: 0, calls: 0, repeats: 0, aborted: 0, callsInCalm: 0 };
  /** For each route of an instance that was killed in a calm, how long it took to move. */
  readonly takeovers: number[] = [];
  readonly #series = { ordered: new Map<number, Series>(), delayed: new Map(), unkeyed: new Map() };
  readonly #lanes = new Map<number, Lane>();
  readonly #routes = new Map<number, Route>();
  readonly #processes = new Map<number, Process>();
  /** Events that a handler gave up on, and that have not been seen as dead letters. */
  readonly #unburied = new Map<string, Entry>();
  #openFaults = 0;
  /** When the faults that have ended must be over with. */
  #healBy = 0;
  #calmSince: number | undefined;

  /** Handler calls that confirmed events are waiting for. */
  get backlog(): number {
    return [...this.#routes.values()].reduce((sum, { waiting }) => sum + waiting, 0);
  }

  get orphans(): number {
    return [...this.#routes.values()].filter(({ orphanedAt }) => orphanedAt !== undefined).length;
  }

  /** What keeps the run from being whole up to `time`: events published by then, keys that are behind, unwell processes. */
  outstanding(time: number): number {
    let count = [...this.#processes.values()].filter(({ alive, healthy }) => alive && !healthy).length;
    for (const debt of this.#openDebts()) if (debt.publish.at <= time) count++;
    for (const peak of this.#peaksLeftBehind()) if (peak.at <= time) count++;
    return count;
  }

  take(entry: Entry): void {
    const { kind } = entry;
    if (kind === "publish") this.#published(entry);
    else if (kind === "confirm" || kind === "reject" || kind === "undo") this.#answered(entry);
    else if (kind === "begin") this.#began(entry);
    else if (kind === "done" || kind === "fail" || kind === "give-up" || kind === "abort") this.#ended(entry);
    else if (kind === "dead-letter") this.#unburied.delete(`${entry.group} ${nameOf(entry)}`);
    else if (kind === "calm") this.#calmSince = this.#healBy = entry.at;
    else if (kind === "tick") this.#checkProgress(entry.at);
    else if (kind === "end") this.#checkWhole(entry.at);
    else this.#happened(entry);
  }

  #published(entry: Entry): void {
    const series = this.#seriesOf(entry);
    const publisher = this.#processOf(entry);
    series.issued = entry.n;
    series.debts.set(entry.n, { publish: entry, answer: "none", owed: audienceOf(entry.key) });
    if (publisher.unanswered++ === 0) publisher.answeredAt = entry.at;
    const since = this.#calmSince;
    if (since !== undefined && series.calm?.since !== since) series.calm = { since, from: entry.n };
  }

  #answered(entry: Entry): void {
    const series = this.#seriesOf(entry);
    const publisher = this.#processOf(entry);
    const debt = series.debts.get(entry.n) as Debt;
    publisher.unanswered--;
    publisher.answeredAt = entry.at;
    debt.answer = entry.kind === "confirm" ? "confirm" : "reject";
    if (debt.owed.length === 0) series.debts.delete(entry.n);
    if (entry.kind === "confirm") {
      this.counts.confirmed++;
      for (const group of entry.flow === "delayed" ? [] : debt.owed) {
        const route = this.#routeOf(series, group);
        if (route.waiting++ === 0) route.movedAt = entry.at;
      }
      return;
    }
    this.counts.rejected++;
    series.rejected ??= new Set();
    series.rejected.add(entry.n);
    const waited = entry.at - debt.publish.at;
    if (!this.#isHealing(entry.at)) this.#find("publish", entry, "was rejected, though every fault was over");
    else if (entry.kind === "reject" && !publisher.stopping && waited < PUBLISH_TIMEOUT - 1)
      this.#find("publish", entry, `was rejected after only ${waited} ms`);
  }

  #began(entry: Entry): void {
    const series = this.#seriesOf(entry);
    const consumer = this.#processOf(entry);
    const { waking } = consumer;
    consumer.waking = false;
    this.counts.calls++;
    if (entry.n > series.issued || !audienceOf(entry.key).includes(entry.group)) {
      this.#find("phantom", entry, "was handled, but never published to the group");
      return;
    }
    const inCalm = series.calm !== undefined && series.calm.since === this.#calmSince && entry.n >= series.calm.from;
    if (inCalm) this.counts.callsInCalm++;
    if (!series.debts.get(entry.n)?.owed.includes(entry.group)) {
      this.counts.repeats++;
      if (inCalm) this.#find("repeat", entry, "ran again, with no fault since it was published");
    }
    if (entry.flow !== "unkeyed") {
      const lane = this.#laneOf(entry);
      // A freeze can fall between a handler's call and its first line, so this one call may date from before it.
      const { begun } = lane;
      const mayBeOld =
        waking && begun !== undefined && begun.process !== entry.process && begun.at >= consumer.frozenAt;
      if (!mayBeOld) this.#checkOverlap(entry, lane);
      if (entry.flow === "ordered" && !series.rejected?.has(entry.n)) this.#checkOrder(entry, lane, series, mayBeOld);
    }
    this.#moved(entry, this.#routeOf(series, entry.group));
  }

  #checkOverlap(entry: Entry, lane: Lane): void {
    const rival = lane.running.find((call) => {
      const { alive, frozen, thawedAt } = this.#processOf(call);
      return call.process === entry.process || (alive && !frozen && thawedAt < call.at);
    });
    if (rival) this.#find("overlap", entry, `began while process ${rival.process} ran ${nameOf(rival)}, unaborted`);
    lane.running = [...lane.running.filter((call) => this.#processOf(call).alive), entry];
    lane.begun = entry;
  }

  #checkOrder(entry: Entry, lane: Lane, series: Series, mayBeOld: boolean): void {
    const place = { call: entry, passed: false };
    const furthest = nextOf(lane, series);
    // However old a call is, it cannot be beyond where the key has ever been.
    if (mayBeOld && entry.n <= Math.max(furthest, firstInOrder((lane.peak?.n ?? 0) + 1, series))) {
      if (entry.n <= furthest) lane.places.push(place);
      return;
    }
    if (entry.n > furthest) this.#find("skip", entry, `began when the key's next was ${furthest}`);
    lane.places = [place];
  }

  #moved({ at, process, flow }: Entry, route: Route): void {
    route.movedAt = at;
    if (flow === "unkeyed" || process === route.owner) return;
    if (route.orphanedAt !== undefined) this.takeovers.push(at - route.orphanedAt);
    route.orphanedAt = undefined;
    route.owner = process;
  }

  #ended(entry: Entry): void {
    const { kind, process, flow, n, group } = entry;
    const series = this.#seriesOf(entry);
    const settles = kind === "done" || kind === "give-up";
    this.#processOf(entry).waking = false;
    if (flow !== "unkeyed") {
      const lane = this.#laneOf(entry);
      const isSame = (call: Entry): boolean => call.process === process && call.flow === flow && call.n === n;
      lane.running = lane.running.filter((call) => !isSame(call));
      for (const place of settles ? lane.places : []) place.passed ||= isSame(place.call);
      if (settles && flow === "ordered" && n > (lane.peak?.n ?? 0) && !series.rejected?.has(n)) lane.peak = entry;
    }
    if (kind === "abort") this.counts.aborted++;
    if (kind === "abort" && series.calm && series.calm.since === this.#calmSince && n >= series.calm.from)
      this.#find("repeat", entry, "was aborted, with no fault since it was published");
    if (kind === "give-up") this.#unburied.set(`${group} ${nameOf(entry)}`, entry);
    const debt = series.debts.get(n);
    if (!settles || !debt?.owed.includes(group)) return;
    debt.owed = debt.owed.filter((each) => each !== group);
    if (debt.answer === "confirm" && flow !== "delayed") this.#routeOf(series, group).waiting--;
    if (debt.answer !== "none" && debt.owed.length === 0) series.debts.delete(n);
  }

  #happened(entry: Entry): void {
    const { kind, at } = entry;
    if (kind === "harm" || kind === "freeze") this.#openFaults++;
    if (kind === "mend" || kind === "thaw") {
      this.#openFaults--;
      this.#healBy = at + PUBLISH_TIMEOUT;
    }
    if (kind === "kill") {
      this.#healBy = Math.max(this.#healBy, at + TAKEOVER_TIME);
      for (const route of this.#calmSince === undefined ? [] : this.#routes.values())
        if (route.owner === entry.process) route.orphanedAt = at;
    }
    if (kind === "harm" || kind === "freeze" || kind === "kill") this.#calmSince = undefined;
    if (kind === "harm" || kind === "mend") return;
    const process = this.#processOf(entry);
    if (kind === "healthy" || kind === "unhealthy") process.healthy = kind === "healthy";
    if (kind === "stop") Object.assign(process, { stopping: true, healthy: false });
    if (kind === "freeze") Object.assign(process, { frozen: true, frozenAt: at });
    if (kind === "thaw") Object.assign(process, { frozen: false, thawedAt: at, answeredAt: at, waking: true });
    if (kind === "kill" || kind === "exit" || kind === "crash") process.alive = false;
    if (kind === "crash") this.#findAt("process", at, `Process ${entry.process} ended by itself`);
    if (kind === "exit" && process.unanswered > 0)
      this.#findAt("publish", at, `Process ${entry.process} stopped with ${process.unanswered} publishes unanswered`);
  }

  #checkProgress(at: number): void {
    for (const [id, process] of this.#processes) {
      const silence = at - process.answeredAt;
      if (!process.alive || process.frozen || process.unanswered === 0) continue;
      if (silence <= PUBLISH_TIMEOUT + TAKEOVER_TIME) continue;
      this.#findAt("publish", at, `No publish of process ${id} has settled for ${silence} ms`);
      process.answeredAt = at;
    }
    if (this.#isHealing(at)) return;
    for (const route of this.#routes.values()) {
      const idle = at - route.movedAt;
      if (route.waiting === 0 || idle <= TAKEOVER_TIME) continue;
      this.#findAt("stall", at, `${route.name} has started none of its ${route.waiting} events for ${idle} ms`);
      route.movedAt = at;
    }
  }

  #checkWhole(at: number): void {
    for (const { publish, answer, owed } of this.#openDebts()) {
      if (answer === "none") this.#find("publish", { ...publish, at }, "was never answered");
      else for (const group of owed) this.#find("lost", { ...publish, at, group }, "was confirmed, and never handled");
    }
    for (const peak of this.#peaksLeftBehind())
      this.#find("skip", { ...peak, at }, "never ran again after its key had stepped back");
    for (const call of this.#unburied.values()) this.#find("lost", call, "failed for good, and is no dead letter");
    for (const [id, { alive, healthy, stopping }] of this.#processes) {
      if (alive && !healthy) this.#findAt("process", at, `Process ${id} never ${stopping ? "exited" : "got well"}`);
    }
  }

  #isHealing(at: number): boolean {
    return this.#openFaults > 0 || at <= this.#healBy;
  }

  /** The events that were confirmed and are not handled, and those that a live publisher is waiting for. */
  *#openDebts(): Generator<Debt> {
    for (const keys of Object.values(this.#series)) {
      for (const { debts } of keys.values() as Iterable<Series>) {
        for (const debt of debts.values()) {
          if (debt.answer === "confirm" || (debt.answer === "none" && this.#processOf(debt.publish).alive)) yield debt;
        }
      }
    }
  }

  /** Of the keys that have stepped back, and not run forward again. With no later event, no other rule would see them. */
  *#peaksLeftBehind(): Generator<Entry> {
    for (const lane of this.#lanes.values()) {
      if (lane.peak && nextOf(lane, this.#seriesOf(lane.peak)) <= lane.peak.n) yield lane.peak;
    }
  }

  #find(rule: Finding["rule"], entry: Entry, what: string): void {
    const group = rule === "publish" ? undefined : entry.group;
    const where = group === undefined ? "" : ` in group "${GROUPS[group]?.name}"`;
    this.#findAt(rule, entry.at, `The ${nameOf(entry)} ${what}${where}`, { step: entry, group });
  }

  #findAt(rule: Finding["rule"], at: number, message: string, about?: Pick<Finding, "step" | "group">): void {
    if (this.findings.length < MAX_FINDINGS) this.findings.push({ rule, at, message, ...about });
  }

  #seriesOf(step: Step): Series {
    return ensure(this.#series[step.flow], step.key, () => ({ route: routeOf(step), issued: 0, debts: new Map() }));
  }

  #laneOf({ key, group }: Entry): Lane {
    return ensure(this.#lanes, key * GROUPS.length + group, () => ({ places: [], running: [] }));
  }

  #routeOf({ route }: Series, group: number): Route {
    return ensure(this.#routes, route * GROUPS.length + group, () => ({
      name: `${route < 0 ? "The shared route" : `Partition ${route}`} of group "${GROUPS[group]?.name}"`,
      waiting: 0,
      movedAt: 0,
    }));
  }

  #processOf({ process }: Entry): Process {
    return ensure(this.#processes, process, () => ({
      alive: true,
      healthy: false,
      stopping: false,
      frozen: false,
      frozenAt: -1,
      thawedAt: -1,
      waking: false,
      unanswered: 0,
      answeredAt: 0,
    }));
  }
}
