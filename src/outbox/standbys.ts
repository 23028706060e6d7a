import { hasCode } from "../errors.ts";
import type { OutboxTable } from "../port/store.ts";
import { ignore } from "../support/async.ts";
import { inEmptyContext } from "../support/async-context.ts";
import { Backoff } from "../support/backoff.ts";
import type { Clock } from "../support/clock.ts";
import { gather } from "../support/gather.ts";
import { afterUnref, type Cancel, sleep } from "../support/time.ts";

/** Beyond the publish's own time limit. */
const MARGIN = 5000;
/** So that one that fails leaves time for another. */
const RENEWALS_PER_DELAY = 3;

type Rows = readonly string[];

/** The delayed copies of deduplicated publishes. One that went out beside its event would repeat it, out of order. */
export class Standbys {
  /** The least that a copy waits. */
  readonly delay: number;
  readonly #clock: Clock;
  readonly #postpone: (rows: Rows) => Promise<unknown>;
  readonly #withdraw: (rows: Rows) => Promise<unknown>;
  readonly #waiting = new Set<Rows>();
  #cancelRenewal: Cancel | undefined;

  constructor(table: OutboxTable, clock: Clock, publishTimeout: number) {
    this.delay = publishTimeout + MARGIN;
    this.#clock = clock;
    this.#postpone = gather((all: Rows[]) => table.postpone(all.flat(), this.delay).then(() => all));
    this.#withdraw = gather((all: Rows[]) => table.withdraw(all.flat()).then(() => all));
  }

  /** Holds the rows back while `send` waits its turn, which behind a backlog has no limit. Deletes them if it succeeds. */
  async cover(rows: Rows, send: () => Promise<void>): Promise<void> {
    this.#waiting.add(rows);
    if (this.#waiting.size === 1) this.#planRenewal();
    try {
      await send();
    } finally {
      this.#waiting.delete(rows);
      if (this.#waiting.size === 0) this.#cancelRenewal?.();
    }
    await this.#withdraw(rows).catch((error) => void this.#withdrawAfterOutage(rows, error));
  }

  #planRenewal(): void {
    const renew = (): void => {
      for (const rows of this.#waiting) this.#postpone(rows).catch(ignore);
      this.#planRenewal();
    };
    this.#cancelRenewal = inEmptyContext(() => this.#clock.after(this.delay / RENEWALS_PER_DELAY, renew));
  }

  async #withdrawAfterOutage(rows: Rows, error: unknown): Promise<void> {
    const backoff = new Backoff(25, 1000);
    for (
      let fault = error;
      hasCode(fault, "UNAVAILABLE");
      fault = await this.#withdraw(rows).then(ignore, (next) => next)
    )
      await sleep(backoff.next(), undefined, afterUnref);
  }
}
