import { LanebusError, type Transport } from "../../src/index.ts";
import { connectLog } from "../../src/kit/log/connection.ts";
import type { LogDriver, QueueReader } from "../../src/port/driver.ts";
import type { Outgoing } from "../../src/port/transport.ts";
import { MemoryLog } from "../../src/transports/memory/driver.ts";

const LEASE_TIME = 6000;

export interface Faults {
  /** Of each append, before it is stored. */
  latency?(): number;
  /** Refuses one event of an append, and still takes the next. */
  refuses?(event: Outgoing): boolean;
  /** The write is stored, but the caller hears that it failed. */
  losesLedgerAnswer?(): boolean;
}

const unavailable = () => new LanebusError("UNAVAILABLE", "The line is down.");

/** One instance's way to a memory log that behaves like a remote broker: leases run out, and the line can be cut. */
export class Line implements Transport {
  readonly name = "faulty";
  /** Every append that was tried. */
  readonly appends: Outgoing[][] = [];
  readonly #log: MemoryLog;
  readonly #faults: Faults;
  readonly #queueReaders = new Set<QueueReader>();
  #down = false;

  constructor(log = new MemoryLog(), faults: Faults = {}) {
    this.#log = log;
    this.#faults = faults;
  }

  /** The broker takes back what the instance holds of a queue. */
  cut() {
    this.#down = true;
    for (const reader of this.#queueReaders) void reader.close();
    this.#queueReaders.clear();
  }

  get isDown() {
    return this.#down;
  }

  mend() {
    this.#down = false;
  }

  open: Transport["open"] = (settings) => connectLog(this.#facade(), settings);

  /** Fails if the line is down before the call or after it. */
  async #call<T>(action: () => Promise<T>) {
    if (this.#down) throw unavailable();
    const result = await action();
    if (this.#down) throw unavailable();
    return result;
  }

  async #append(batch: readonly Outgoing[]) {
    this.appends.push([...batch]);
    const latency = this.#faults.latency?.();
    if (latency) await new Promise((resolve) => setTimeout(resolve, latency));
    const results = batch.map((event) => (this.#faults.refuses?.(event) ? unavailable() : undefined));
    await this.#call(() => this.#log.append(batch.filter((_, index) => !results[index])));
    return results;
  }

  #queueReader(reader: QueueReader): QueueReader {
    const open = this.#queueReaders.add(reader);
    return {
      ...reader,
      read: async (limit) => {
        if (!open.has(reader)) throw unavailable();
        return reader.read(limit);
      },
      close: () => {
        open.delete(reader);
        return reader.close();
      },
    };
  }

  #facade(): LogDriver {
    const log = this.#log;
    const { stateStore } = log;
    const call = this.#call.bind(this);
    return {
      maxEventSize: log.maxEventSize,
      batching: { size: 64, parallel: 4, atomic: false },
      problem: () => (this.#down ? "The line is down." : undefined),
      append: (batch) => this.#append(batch),
      close: async () => {},
      heads: (routes) => call(() => log.heads(routes)),
      countDelayed: (group) => call(() => log.countDelayed(group)),
      dropDelayed: (group) => call(() => log.dropDelayed(group)),
      counts: () => call(() => log.counts()),
      trim: (policy) => call(() => log.trim(policy)),
      forwardDelayed: (assignment) => log.forwardDelayed(assignment),
      stateStore: {
        leaseTime: LEASE_TIME,
        now: () => stateStore.now(),
        get: (key) => call(() => stateStore.get(key)),
        put: async (key, value, expected) => {
          const stored = await call(() => stateStore.put(key, value, expected));
          if (this.#faults.losesLedgerAnswer?.()) throw unavailable();
          return stored;
        },
        remove: (key) => call(() => stateStore.remove(key)),
        signal: (key) => this.#down || stateStore.signal(key),
        listen: (key, listener) => stateStore.listen(key, () => this.#down || listener()),
      },
      pageStore: {
        pageSize: 16 * 1024,
        putPages: (pages) => call(() => log.pageStore.putPages(pages)),
        getPage: (name) => call(() => log.pageStore.getPage(name)),
        removePages: (names) => call(() => log.pageStore.removePages(names)),
        clearPages: (prefix) => call(() => log.pageStore.clearPages(prefix)),
      },
      route: (route) => ({
        fetch: (positions) => call(() => log.route(route).fetch(positions)),
        open: async (after, stop) => {
          const reader = await call(() => log.route(route).open(after, stop));
          return { read: (limit) => call(() => reader.read(limit)), close: () => reader.close() };
        },
      }),
      queue: (group, routes) => {
        const queue = log.queue(group, routes);
        return {
          create: (after) => call(() => queue.create(after)),
          progress: () => call(() => queue.progress()),
          delete: () => call(() => queue.delete()),
          open: async ({ draining, lost }) => {
            if (this.#down) throw unavailable();
            // Ends the reader's wait when it is closed, so that it takes nothing more.
            const closed = new AbortController();
            const reader = await queue.open({ draining: AbortSignal.any([draining, closed.signal]), lost });
            if (!reader) return undefined;
            const close = () => {
              closed.abort();
              return reader.close();
            };
            return this.#queueReader({ ...reader, close });
          },
        };
      },
      deadLetters: (group) => {
        const store = log.deadLetters(group);
        return {
          add: (body, note) => call(() => store.add(body, note)),
          snapshot: () => call(() => store.snapshot()),
          remove: (letters) => call(() => store.remove(letters)),
          scan: (range) => store.scan(range),
        };
      },
    };
  }
}
