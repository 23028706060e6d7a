import type { Entry } from "../history.ts";

/** A killed instance's keys move within this time. */
export const TAKEOVER_TIME = 10_000;
/** The default `publishTimeout`. It is also the time allowed to get over any fault but a kill. */
export const PUBLISH_TIMEOUT = 30_000;

/** Knows when faults can still be blamed. */
export class Healing {
  /** Undefined once a fault has ended the calm. */
  calmSince: number | undefined;
  #openFaults = 0;
  /** When the faults that have ended must be over with. */
  #healBy = 0;

  isUnderWay(at: number): boolean {
    return this.#openFaults > 0 || at <= this.#healBy;
  }

  take({ kind, at }: Entry): void {
    if (kind === "calm") this.calmSince = this.#healBy = at;
    if (kind === "harm" || kind === "freeze" || kind === "kill") this.calmSince = undefined;
    if (kind === "harm" || kind === "freeze") this.#openFaults++;
    if (kind === "kill") this.#healBy = Math.max(this.#healBy, at + TAKEOVER_TIME);
    if (kind === "mend" || kind === "thaw") {
      this.#openFaults--;
      this.#healBy = at + PUBLISH_TIMEOUT;
    }
  }
}
