/**
 * One file that every process appends to, so its order is the order in which things happened. Entries have a fixed size
 * that divides a page, so a SIGKILL cannot tear one.
 */
import { closeSync, openSync, readSync, writeSync } from "node:fs";

const KINDS = [
  // A publish is called, and resolves or rejects. "undo" is a transaction that failed, perhaps after it committed.
  // "rollback" is one that was never asked to commit.
  ...(["publish", "confirm", "reject", "undo", "rollback"] as const),
  // A handler is called, and succeeds, fails or fails for good. Its signal may abort on the way.
  ...(["begin", "done", "fail", "give-up", "abort"] as const),
  // lanebus reports that an event has been in too many crashes to run at once.
  ...(["suspect"] as const),
  // An operator has listed a dead letter, and is about to make this call for it.
  ...(["replay", "drop"] as const),
  // The life of a process. "crash" is an exit that nobody asked for.
  ...(["spawn", "healthy", "unhealthy", "stop", "exit", "crash", "kill", "freeze", "thaw"] as const),
  // Any other fault, and its end. Process 0 is the broker.
  ...(["harm", "mend"] as const),
  // Every fault so far has healed; time has passed; a dead letter is on the broker; the run is over.
  ...(["calm", "tick", "dead-letter", "end"] as const),
] as const;

/** An event is `ordered` within its key, or `delayed` and so outside that order, or `unkeyed`. */
const FLOWS = ["ordered", "delayed", "unkeyed"] as const;

export type Kind = (typeof KINDS)[number];
export type Flow = (typeof FLOWS)[number];

/** Names an event: each flow of a key counts from 1, in publish order. */
export interface Step {
  readonly key: number;
  readonly flow: Flow;
  readonly n: number;
}

export interface Entry extends Step {
  readonly kind: Kind;
  /** Milliseconds since the run began. */
  readonly at: number;
  readonly process: number;
  readonly group: number;
}

const WORDS = 8;
const ENTRY_SIZE = WORDS * Uint32Array.BYTES_PER_ELEMENT;
const NO_STEP: Step = { key: 0, flow: "ordered", n: 0 };

export interface HistoryPlace {
  readonly path: string;
  /** When the run began, by `machineTime`. */
  readonly origin: number;
}

/** The monotonic clock, which the processes of one machine share. */
export function machineTime(): number {
  return Number(process.hrtime.bigint() / 1_000_000n);
}

export class HistoryWriter {
  readonly #file: number;
  readonly #skew: number;

  constructor({ path, origin }: HistoryPlace) {
    this.#file = openSync(path, "a");
    this.#skew = machineTime() - origin - performance.now();
  }

  now(): number {
    return Math.max(0, Math.round(performance.now() + this.#skew));
  }

  /** An entry for each step. They are with the kernel when this returns. */
  write(kind: Kind, process = 0, steps: readonly Step[] = [NO_STEP], group = 0): void {
    const words = new Uint32Array(steps.length * WORDS);
    const at = this.now();
    steps.forEach(({ key, flow, n }, index) => {
      words.set([KINDS.indexOf(kind), at, process, group, key, FLOWS.indexOf(flow), n], index * WORDS);
    });
    writeSync(this.#file, words);
  }

  close(): void {
    closeSync(this.#file);
  }
}

export class HistoryReader {
  readonly #file: number;
  readonly #words = new Uint32Array(4096 * WORDS);
  #position = 0;

  constructor(path: string) {
    this.#file = openSync(path, "r");
  }

  /** Gives the entries that were added since the last call. */
  *read(): Generator<Entry> {
    const word = (index: number): number => this.#words[index] as number;
    for (let count = Infinity; count >= this.#words.length / WORDS; ) {
      count = Math.floor(readSync(this.#file, this.#words, { position: this.#position }) / ENTRY_SIZE);
      this.#position += count * ENTRY_SIZE;
      for (let first = 0; first < count * WORDS; first += WORDS) {
        yield {
          kind: KINDS[word(first)] as Kind,
          at: word(first + 1),
          process: word(first + 2),
          group: word(first + 3),
          key: word(first + 4),
          flow: FLOWS[word(first + 5)] as Flow,
          n: word(first + 6),
        };
      }
    }
  }

  close(): void {
    closeSync(this.#file);
  }
}
