import type { StartCounter } from "../../../port/transport.ts";
import { ignore } from "../../../support/async.ts";
import { isRecord } from "../../../support/options.ts";
import { aCount, aNumber, objectWith } from "../../../support/shapes.ts";
import { endsWithin } from "../../../support/time.ts";
import type { Clock } from "../client/clock.ts";
import { hasReply, Reply } from "../client/errors.ts";
import { type Access, type Held, RecordQueue, type Versioned } from "./record-queue.ts";
import { type Registry, STARTS_KEY } from "./registry.ts";

const MEMORY = 7 * 86_400_000;
const MARKING_TIME = 5000;

interface Count {
  readonly count: number;
  readonly at: number;
}

interface Counts extends Versioned {
  readonly counts: Record<string, Count>;
}

const aStart = objectWith<Count>({ count: aCount, at: aNumber });
const shape = objectWith<Counts>({
  version: aCount,
  counts: (value): value is Counts["counts"] => isRecord(value) && Object.values(value).every(aStart),
});

type Write = (key: string, count: number) => void;

interface Request {
  /** Reads or changes the counts, and gives what answers the caller once they are stored. */
  apply(counts: Map<string, Count>, write: Write): () => void;
  reject(error: unknown): void;
}

/** Durable counts, all in one record. Requests that arrive together share a reading and a writing of it. */
export class Starts {
  readonly #record: RecordQueue<Counts>;
  readonly #registry: Registry;
  readonly #clock: Clock;
  #requests: Request[] = [];
  #serving = false;
  #gone = false;

  constructor(access: Access, registry: Registry, clock: Clock) {
    this.#record = new RecordQueue(access, STARTS_KEY, { shape }, () => ({ version: 0, counts: {} }));
    this.#registry = registry;
    this.#clock = clock;
  }

  of(group: string): StartCounter {
    return {
      read: (id) => this.swap(`${group}/${id}`, undefined),
      write: (id, count) => this.swap(`${group}/${id}`, count).then(ignore),
    };
  }

  /** Gives the count that was there, and stores `count` if there is one. */
  swap(key: string, count: number | undefined): Promise<number> {
    return this.#request((counts, write) => {
      const before = counts.get(key)?.count ?? 0;
      if (count !== undefined && count !== before) write(key, count);
      return before;
    });
  }

  /** The counts whose keys begin with `prefix`, by the rest of the key. */
  under(prefix: string): Promise<[string, number][]> {
    return this.#request((counts) =>
      [...counts]
        .filter(([key]) => key.startsWith(prefix))
        .map(([key, { count }]) => [key.slice(prefix.length), count]),
    );
  }

  #request<T>(use: (counts: Map<string, Count>, write: Write) => T): Promise<T> {
    return new Promise((resolve, reject) => {
      this.#requests.push({ apply: (counts, write) => resolve.bind(undefined, use(counts, write)), reject });
      if (!this.#serving) void this.#serve();
    });
  }

  async #serve(): Promise<void> {
    this.#serving = true;
    while (this.#requests.length > 0) {
      let taken: Request[] | undefined;
      try {
        if (this.#gone) await this.#registry.hold(({ wire }) => this.#record.declare(wire));
        this.#gone = false;
        await this.#record.hold((held) => {
          taken = this.#requests.splice(0);
          return this.#apply(held, taken);
        });
      } catch (error) {
        if (hasReply(error, Reply.notFound)) this.#gone = true;
        for (const { reject } of taken ?? this.#requests.splice(0)) reject(error);
      }
    }
    this.#serving = false;
  }

  async #apply(held: Held<Counts>, requests: readonly Request[]): Promise<void> {
    const at = this.#clock.now();
    const counts = new Map(Object.entries(held.value.counts).filter(([, stored]) => at - stored.at < MEMORY));
    let changed = false;
    const write: Write = (key, count) => {
      changed = true;
      if (count === 0) counts.delete(key);
      else counts.set(key, { count, at });
    };
    const answers = requests.map(({ apply }) => apply(counts, write));
    if (changed) await held.write({ ...held.value, counts: Object.fromEntries(counts) });
    for (const answer of answers) answer();
  }
}

/**
 * Tells crashes from handovers, which the broker counts alike. A reader marks its queue while it has redelivered
 * messages in hand. One that finds the mark there already has followed a reader that vanished with them.
 */
export class CrashMark {
  found = false;
  readonly #starts: Starts;
  readonly #key: string;
  #placing: Promise<unknown> | undefined;

  constructor(starts: Starts, queue: string) {
    this.#starts = starts;
    this.#key = queue;
  }

  /** While nothing can be stored, as during an alarm, nothing is suspected: consuming must go on. */
  place(): Promise<unknown> {
    const note = (before: number): void => {
      this.found ||= before > 0;
    };
    this.#placing ??= endsWithin(MARKING_TIME, this.#starts.swap(this.#key, 1).then(note));
    return this.#placing;
  }

  /** A mark that is left behind costs only time. */
  async remove(): Promise<void> {
    if (!this.#placing) return;
    this.#placing = undefined;
    this.found = false;
    await this.#starts.swap(this.#key, 0).catch(ignore);
  }
}
