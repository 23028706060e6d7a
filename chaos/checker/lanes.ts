import type { Entry } from "../history.ts";
import { type Findings, nameOf } from "./findings.ts";
import type { Ledger, Series } from "./ledger.ts";
import type { Processes } from "./processes.ts";
import { Table } from "./table.ts";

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

  ended(entry: Entry, passed: boolean): void {
    const { process, flow, n } = entry;
    const lane = this.#lanes.of(entry.key, entry.group);
    const isSame = (call: Entry): boolean => call.process === process && call.flow === flow && call.n === n;
    lane.running = lane.running.filter((call) => !isSame(call));
    if (!passed) return;
    for (const place of lane.places) place.passed ||= isSame(place.call);
    if (n > (lane.peak?.n ?? 0) && this.#isInOrder(entry)) lane.peak = entry;
  }

  finish(at: number): void {
    for (const peak of this.peaksLeftBehind)
      this.#findings.about({ ...peak, at }, "skip", "never ran again after its key had stepped back");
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
    lane.places = [place];
  }
}
