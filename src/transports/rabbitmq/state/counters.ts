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

const aStoredCount = objectWith<Count>({ count: aCount, at: aNumber });
const shape = objectWith<CountersRecord>({
  version: aCount,
  counts: (value): value is CountersRecord["counts"] => isRecord(value) && Object.values(value).every(aStoredCount),
});

/** Reads or changes the counts. */
type Request<T> = (counts: Map<string, Count>, write: (key: string, count: number) => void) => T;

/** Durable counts, all in one record. Requests that arrive together share a reading and a writing of it. */
export class CounterStore {
  readonly #record: RecordQueue<CountersRecord>;
  readonly #registry: RabbitRegistry;
  readonly #clock: RabbitClock;
  /** The requests that wait for the record's lock. */
  #batch: { readonly requests: Request<unknown>[]; readonly results: Promise<unknown[]> } | undefined;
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

  async #request<T>(request: Request<T>): Promise<T> {
    const requests = this.#batch?.requests ?? [];
    const index = requests.push(request) - 1;
    this.#batch ??= { requests, results: this.#serve(requests) };
    return (await this.#batch.results)[index] as T;
  }

  async #serve(requests: readonly Request<unknown>[]): Promise<unknown[]> {
    try {
      if (this.#gone) await this.#registry.hold(({ channel }) => this.#record.declare(channel));
      this.#gone = false;
      return await this.#record.hold((held) => {
        this.#batch = undefined;
        return this.#apply(held, requests);
      });
    } catch (error) {
      if (this.#batch?.requests === requests) this.#batch = undefined;
      this.#gone ||= hasReply(error, Reply.notFound);
      throw error;
    }
  }

  async #apply(held: Held<CountersRecord>, requests: readonly Request<unknown>[]): Promise<unknown[]> {
    const at = this.#clock.now();
    const counts = new Map(Object.entries(held.value.counts).filter(([, stored]) => at - stored.at < MEMORY));
    let changed = false;
    const write = (key: string, count: number): void => {
      changed = true;
      if (count === 0) counts.delete(key);
      else counts.set(key, { count, at });
    };
    const results = requests.map((request) => request(counts, write));
    if (changed) await held.write({ ...held.value, counts: Object.fromEntries(counts) });
    return results;
  }
}
