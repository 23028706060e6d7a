import type { StartCounter } from "../../../port/transport.ts";
import { ignore } from "../../../support/async.ts";
import { isRecord } from "../../../support/options.ts";
import { aCount, aNumber, objectWith } from "../../../support/shapes.ts";
import type { RabbitClock } from "../client/clock.ts";
import { hasReply, Reply } from "../client/errors.ts";
import type { Session } from "../client/session.ts";
import { STARTS_KEY } from "./layout.ts";
import { type Held, RecordQueue, type Versioned } from "./record-queue.ts";
import type { RabbitRegistry } from "./registry.ts";

const MEMORY = 7 * 86_400_000;

interface Count {
  readonly count: number;
  readonly at: number;
}

interface CountersRecord extends Versioned {
  readonly counts: Record<string, Count>;
}

const aStart = objectWith<Count>({ count: aCount, at: aNumber });
const shape = objectWith<CountersRecord>({
  version: aCount,
  counts: (value): value is CountersRecord["counts"] => isRecord(value) && Object.values(value).every(aStart),
});

type Write = (key: string, count: number) => void;

interface Request {
  /** Reads or changes the counts, and gives what answers the caller once they are stored. */
  apply(counts: Map<string, Count>, write: Write): () => void;
  reject(error: unknown): void;
}

/** Durable counts, all in one record. Requests that arrive together share a reading and a writing of it. */
export class CounterStore {
  readonly #record: RecordQueue<CountersRecord>;
  readonly #registry: RabbitRegistry;
  readonly #clock: RabbitClock;
  #requests: Request[] = [];
  #serving = false;
  #gone = false;

  constructor(session: Session, registry: RabbitRegistry, clock: RabbitClock) {
    this.#record = new RecordQueue(session, STARTS_KEY, { shape }, () => ({ version: 0, counts: {} }));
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
        if (this.#gone) await this.#registry.hold(({ channel }) => this.#record.declare(channel));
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

  async #apply(held: Held<CountersRecord>, requests: readonly Request[]): Promise<void> {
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
