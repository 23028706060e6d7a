import type { Capacity } from "../port/store.ts";
import { Fifo } from "../support/fifo.ts";
import { invalidOption } from "../support/options.ts";

const slotsByPool = new WeakMap<object, Slots>();

/**
 * The half of a pool that inbox transactions may hold, across groups and buses. The other half is for what they wait on:
 * `currentVersion`, a handler's own queries, the relay and the transport.
 */
export class Slots {
  readonly size: number;
  readonly #waiting = new Fifo<() => void>();
  #taken = 0;

  private constructor(size: number) {
    this.size = size;
  }

  static of({ pool, connections }: Capacity): Slots {
    if (connections < 2) {
      throw invalidOption(
        `inbox: true uses half of the store's pool, which has max: ${connections}. Raise it to 2 or more.`,
      );
    }
    const slots = slotsByPool.get(pool) ?? new Slots(Math.floor(connections / 2));
    slotsByPool.set(pool, slots);
    return slots;
  }

  /** Resolves to the function that gives the slot back, which may be called twice. */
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
