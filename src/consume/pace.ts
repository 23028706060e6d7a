/** A read brings about this much of a route's work: enough to outlast a trip to a distant broker. */
const READ_SPAN = 200;
const SMALLEST_READ = 8;
/** The events that the reads of a bus's busy groups come to together. While one group waits, the others have work. */
const SHARED_BUDGET = 2048;

/** A moving count of the events settled in the last `READ_SPAN`. */
export class Throughput {
  #recent = 0;
  #measuredAt = performance.now();

  /** Gives the new count. */
  add(settled: number, now: number): number {
    this.#recent = ((this.#recent + settled) * READ_SPAN) / (READ_SPAN + Math.max(0, now - this.#measuredAt));
    this.#measuredAt = now;
    return this.#recent;
  }
}

/** What a route's throughput is a part of. */
export interface Totals {
  readonly group: Throughput;
  readonly bus: Throughput;
}

/** Sizes a route's reads by how fast it gets through them, and by how much of the bus's work other groups do. */
export class Pace {
  /** The events that are worth reading in one go. */
  readSize: number;
  readonly #least: number;
  readonly #most: number;
  readonly #own = new Throughput();
  readonly #totals: Totals;
  #settled = 0;

  constructor(least: number, most: number, totals: Totals) {
    this.#least = Math.min(Math.max(least, SMALLEST_READ), most);
    this.#most = most;
    this.#totals = totals;
    this.readSize = this.#least;
  }

  settled(): void {
    this.#settled++;
  }

  measure(): void {
    const now = performance.now();
    const own = this.#own.add(this.#settled, now);
    const group = this.#totals.group.add(this.#settled, now);
    const bus = this.#totals.bus.add(this.#settled, now);
    this.#settled = 0;
    const part = Math.min(1, Math.max(group, SHARED_BUDGET) / bus);
    this.readSize = Math.min(Math.max(Math.ceil(own * part), this.#least), this.#most);
  }
}
