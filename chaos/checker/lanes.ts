import type { Entry, Step } from "../history.ts";
import { type Findings, nameOf } from "./findings.ts";
import type { Ledger, Series } from "./ledger.ts";
import type { Processes } from "./processes.ts";
import { Table } from "./table.ts";

interface Place {
  readonly call: Entry;
  /** It has succeeded, or failed for good and then been dropped, so the key may go on. */
  passed: boolean;
  gaveUp?: boolean;
}

/** One key in one group. */
interface Lane {
  /** The latest call for an ordered event. While it is unknown whether a call straddled a freeze, both readings. */
  places: Place[];
  /** The call that has taken the key furthest, of those that it may go on from. */
  peak?: Entry;
  /** The latest call of any kind. */
  begun?: Entry;
  /** A delayed event that failed for good. It has no number in the key's order, but parks the key all the same. */
  parkedBy?: Entry | undefined;
  /** Calls that have neither ended nor been aborted. */
  running: Entry[];
}

function isOf(call: Entry, { flow, n }: Step): boolean {
  return call.flow === flow && call.n === n;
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

/** Follows each key's calls, and finds `skip` and `overlap`. */
export class Lanes {
  readonly #lanes = new Table<Lane>(() => ({ places: [], running: [] }));
  readonly #findings: Findings;
  readonly #processes: Processes;
  readonly #ledger: Ledger;

  constructor(findings: Findings, processes: Processes, ledger: Ledger) {
    this.#findings = findings;
    this.#processes = processes;
    this.#ledger = ledger;
  }

  /** Of the keys that have stepped back, and not run forward again. With no later event, no other rule would see them. */
  get peaksLeftBehind(): Entry[] {
    return this.#lanes.all().flatMap((lane) => {
      const { peak } = lane;
      return peak && nextOf(lane, this.#ledger.seriesOf(peak)) <= peak.n ? [peak] : [];
    });
  }

  began(entry: Entry): void {
    const lane = this.#lanes.of(entry.key, entry.group);
    const mayBeOld = lane.begun !== undefined && this.#processes.mayPredate(entry, lane.begun);
    if (!mayBeOld) this.#checkOverlap(entry, lane);
    if (this.#isInOrder(entry)) this.#checkOrder(entry, lane, mayBeOld);
  }

  ended(entry: Entry): void {
    const { kind, process, flow } = entry;
    const lane = this.#lanes.of(entry.key, entry.group);
    const isSame = (call: Entry): boolean => call.process === process && isOf(call, entry);
    lane.running = lane.running.filter((call) => !isSame(call));
    if (kind === "done") this.#pass(entry, lane, ({ call }) => isSame(call));
    if (kind !== "give-up") return;
    for (const place of lane.places) place.gaveUp ||= isSame(place.call);
    if (flow === "delayed" && lane.begun && isSame(lane.begun)) lane.parkedBy = entry;
  }

  dropped(entry: Entry): void {
    const isLetter = ({ call, gaveUp }: Place): boolean => gaveUp === true && isOf(call, entry);
    this.#pass(entry, this.#lanes.of(entry.key, entry.group), isLetter);
  }

  finish(at: number): void {
    for (const peak of this.peaksLeftBehind)
      this.#findings.about({ ...peak, at }, "skip", "never ran again after its key had stepped back");
  }

  #pass(entry: Entry, lane: Lane, isPassed: (place: Place) => boolean): void {
    for (const place of lane.places) place.passed ||= isPassed(place);
    if (lane.parkedBy && isOf(lane.parkedBy, entry)) lane.parkedBy = undefined;
    if (entry.n > (lane.peak?.n ?? 0) && this.#isInOrder(entry)) lane.peak = entry;
  }

  #isInOrder(entry: Entry): boolean {
    return entry.flow === "ordered" && !this.#ledger.seriesOf(entry).rejected?.has(entry.n);
  }

  #checkOverlap(entry: Entry, lane: Lane): void {
    const rival = lane.running.find(
      (call) => call.process === entry.process || !this.#processes.couldNotAbort(call, entry.at),
    );
    if (rival)
      this.#findings.about(entry, "overlap", `began while process ${rival.process} ran ${nameOf(rival)}, unaborted`);
    lane.running = [...lane.running.filter((call) => this.#processes.of(call.process).alive), entry];
    lane.begun = entry;
  }

  #checkOrder(entry: Entry, lane: Lane, mayBeOld: boolean): void {
    const series = this.#ledger.seriesOf(entry);
    const place = { call: entry, passed: false };
    const furthest = nextOf(lane, series);
    // However old a call is, it cannot be beyond where the key has ever been.
    if (mayBeOld && entry.n <= Math.max(furthest, firstInOrder((lane.peak?.n ?? 0) + 1, series))) {
      if (entry.n <= furthest) lane.places.push(place);
      return;
    }
    if (entry.n > furthest) this.#findings.about(entry, "skip", `began when the key's next was ${furthest}`);
    else if (lane.parkedBy && entry.n > (lane.peak?.n ?? 0))
      this.#findings.about(entry, "skip", `began while the ${nameOf(lane.parkedBy)} was a dead letter`);
    lane.places = [place];
  }
}
