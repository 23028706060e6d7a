import type { Entry, Reader } from "../../../../port/driver.ts";
import type { FetchLimit } from "../../../../port/transport.ts";
import type { NatsEntry } from "../entry.ts";
import type { FilterChoice } from "./filter-choice.ts";
import type { SweptRoute } from "./sweep.ts";

interface HeardSetup {
  readonly after: number;
  readonly stop: AbortSignal;
  /** Undefined if the server cannot filter. */
  readonly choice: FilterChoice | undefined;
  /** It starts with one of these. */
  readonly swept?: SweptRoute;
  readonly own?: Reader;
  openOwn(after: number, filters: boolean): Promise<Reader>;
}

/** Reads a route in a sweep while there is one, and then with a consumer of its own, which filters while that pays. */
export class HeardReader implements Reader {
  passed: number;
  readonly #setup: HeardSetup;
  #swept: SweptRoute | undefined;
  #own: Reader | undefined;

  constructor({ swept, own, ...setup }: HeardSetup) {
    this.passed = setup.after;
    this.#setup = setup;
    this.#swept = swept;
    this.#own = own;
  }

  async read(limit: FetchLimit): Promise<readonly Entry[]> {
    const { stop, choice, openOwn } = this.#setup;
    if (this.#swept) {
      const entries = await this.#swept.read(limit, stop);
      this.passed = this.#swept.passed;
      if (entries) return entries;
      await this.close();
    }
    this.#own ??= await openOwn(this.passed, choice?.filters ?? false);
    const entries = await this.#own.read(limit);
    this.passed = Math.max(this.passed, this.#own.passed ?? entries.at(-1)?.position ?? 0);
    if (choice?.observe(entries as NatsEntry[])) await this.close();
    return entries;
  }

  async close(): Promise<void> {
    const own = this.#own;
    this.#swept?.leave();
    this.#swept = this.#own = undefined;
    await own?.close();
  }
}
