import type { LanebusError } from "../errors.ts";
import type { Capacity } from "../port/store.ts";
import { Fifo } from "../support/fifo.ts";
import { invalidOption } from "../support/options.ts";

const sharesByPool = new WeakMap<object, ConnectionShare>();

/** One connection in this many is kept from handlers. */
const RESERVE = 5;

/** The smallest pool in which so many handlers run at once. */
function poolSizeFor(handlers: number): number {
  return handlers + Math.ceil(handlers / (RESERVE - 1));
}

/** What to tell someone who has asked for more handlers than the `size` that can run. */
export function shortfallOf(group: string, size: number, concurrency = 0): LanebusError | undefined {
  if (concurrency <= size) return undefined;
  return invalidOption(
    `Group "${group}" runs ${size} handlers at once, not its concurrency of ${concurrency}, since each ` +
      `holds a connection and some are left for other queries. Raise the pool's size to ${poolSizeFor(concurrency)}, or lower concurrency.`,
  );
}

/**
 * The part of a pool that inbox transactions may hold, across groups and buses. The rest is for the application's requests,
 * and for what handlers wait on: their own queries on the pool, the relay and the transport.
 */
export class ConnectionShare {
  readonly size: number;
  readonly #waiting = new Fifo<() => void>();
  #taken = 0;

  private constructor(size: number) {
    this.size = size;
  }

  static of({ pool, connections }: Capacity): ConnectionShare {
    if (connections < 2) {
      throw invalidOption(
        `An inbox leaves part of its pool for other queries, and this one has max: ${connections}. Raise it to 2 or more.`,
      );
    }
    const share = sharesByPool.get(pool) ?? new ConnectionShare(Math.floor((connections * (RESERVE - 1)) / RESERVE));
    sharesByPool.set(pool, share);
    return share;
  }

  /** Resolves to the function that gives the connection back, which may be called twice. */
  async take(): Promise<() => void> {
    if (this.#taken < this.size) this.#taken++;
    else await new Promise<void>((resolve) => this.#waiting.push(resolve));
    let held = true;
    return () => {
      if (!held) return;
      held = false;
      const next = this.#waiting.shift();
      if (next) next();
      else this.#taken--;
    };
  }
}
