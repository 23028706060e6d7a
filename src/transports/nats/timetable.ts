import type { Room } from "../../transport/port.ts";

/** A message of the delayed stream. */
export interface Waiting {
  /** By the broker's clock. */
  readonly due: number;
  readonly sequence: number;
  readonly consumerSequence: number;
  /** Of its body. */
  readonly size: number;
}

/** 32 MiB of rows. */
const CAPACITY = 1024 * 1024;
const FEWEST_ROWS = 64;
const COLUMNS = 4;
const SAMPLES = 255;

function precedes(a: Waiting, b: Waiting): boolean {
  return a.due < b.due || (a.due === b.due && a.sequence < b.sequence);
}

/** The messages that are due soonest, in order. A binary heap in one array of numbers, since there may be a million. */
export class Timetable {
  readonly #capacity: number;
  #rows = new Float64Array(FEWEST_ROWS * COLUMNS);
  #length = 0;
  #horizon = Infinity;

  constructor(capacity: number = CAPACITY) {
    this.#capacity = capacity;
  }

  /** What is due from this time on was left out for lack of room. */
  get horizon(): number {
    return this.#horizon;
  }

  /** Nothing that was added and not taken is due sooner, even if it was left out. */
  get nextDue(): number {
    return this.#length > 0 ? this.#at(0).due : this.#horizon;
  }

  add(waiting: Waiting): void {
    if (this.#length === this.#capacity) this.#dropLaterHalf();
    if (waiting.due >= this.#horizon) return;
    if (this.#length * COLUMNS === this.#rows.length) this.#resize(2 * this.#length);
    let index = this.#length++;
    while (index > 0) {
      const parent = this.#at((index - 1) >> 1);
      if (precedes(parent, waiting)) break;
      this.#put(index, parent);
      index = (index - 1) >> 1;
    }
    this.#put(index, waiting);
  }

  takeDue(until: number, room: Room): Waiting[] {
    const taken: Waiting[] = [];
    for (
      let bytes = 0;
      this.#length > 0 && this.nextDue <= until && taken.length < room.events && bytes < room.bytes;
    ) {
      const first = this.#pop();
      taken.push(first);
      bytes += first.size;
    }
    const needed = Math.max(FEWEST_ROWS, this.#length);
    if (4 * needed * COLUMNS <= this.#rows.length) this.#resize(this.#rows.length / COLUMNS / 2);
    return taken;
  }

  #dropLaterHalf(): void {
    const length = this.#length;
    const sample = (_: unknown, index: number): number => this.#at(Math.floor((index * length) / SAMPLES)).due;
    this.#horizon = Float64Array.from({ length: SAMPLES }, sample).sort()[SAMPLES >> 1] as number;
    this.#length = 0;
    // In place: a row is never added past the one that is being read.
    for (let index = 0; index < length; index++) this.add(this.#at(index));
  }

  #pop(): Waiting {
    const first = this.#at(0);
    const last = this.#at(--this.#length);
    let index = 0;
    for (let child = 1; child < this.#length; child = 2 * index + 1) {
      if (child + 1 < this.#length && precedes(this.#at(child + 1), this.#at(child))) child++;
      const earlier = this.#at(child);
      if (precedes(last, earlier)) break;
      this.#put(index, earlier);
      index = child;
    }
    this.#put(index, last);
    return first;
  }

  #at(index: number): Waiting {
    const rows = this.#rows;
    const start = index * COLUMNS;
    return {
      due: rows[start] as number,
      sequence: rows[start + 1] as number,
      consumerSequence: rows[start + 2] as number,
      size: rows[start + 3] as number,
    };
  }

  #put(index: number, { due, sequence, consumerSequence, size }: Waiting): void {
    const rows = this.#rows;
    const start = index * COLUMNS;
    rows[start] = due;
    rows[start + 1] = sequence;
    rows[start + 2] = consumerSequence;
    rows[start + 3] = size;
  }

  #resize(rowCount: number): void {
    const rows = new Float64Array(rowCount * COLUMNS);
    rows.set(this.#rows.subarray(0, this.#length * COLUMNS));
    this.#rows = rows;
  }
}
