/** A read brings about this much of a route's work: enough to outlast a trip to a distant broker. */
const READ_SPAN = 200;
const SMALLEST_READ = 8;

/**
 * Sizes a route's reads by how fast it gets through them. Groups that share a process slow each other down, so together
 * they hold little more than one would.
 */
export class Pace {
  /** The events that are worth reading in one go. */
  readSize: number;
  readonly #least: number;
  readonly #most: number;
  /** A moving count of the events settled in the last `READ_SPAN`. */
  #recent = 0;
  #settled = 0;
  #measuredAt = performance.now();

  constructor(least: number, most: number) {
    this.#least = Math.min(Math.max(least, SMALLEST_READ), most);
    this.#most = most;
    this.readSize = this.#least;
  }

  settled(): void {
    this.#settled++;
  }

  measure(): void {
    const now = performance.now();
    const kept = READ_SPAN / (READ_SPAN + Math.max(0, now - this.#measuredAt));
    this.#recent = (this.#recent + this.#settled) * kept;
    this.#settled = 0;
    this.#measuredAt = now;
    this.readSize = Math.min(Math.max(Math.ceil(this.#recent), this.#least), this.#most);
  }
}
