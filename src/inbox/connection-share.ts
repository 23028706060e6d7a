import type { Capacity } from "../port/store.ts";
import { Fifo } from "../support/fifo.ts";
import { invalidOption } from "../support/options.ts";

const sharesByPool = new WeakMap<object, ConnectionShare>();

/**
 * The half of a pool that inbox transactions may hold, across groups and buses. The other half is for what they wait on:
 * `currentVersion`, a handler's own queries, the relay and the transport.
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
        `inbox: true uses half of the store's pool, which has max: ${connections}. Raise it to 2 or more.`,
      );
    }
    const share = sharesByPool.get(pool) ?? new ConnectionShare(Math.floor(connections / 2));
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
