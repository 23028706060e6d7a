import type { Faults } from "../faults.ts";
import type { Tenure } from "../port.ts";
import type { Entry } from "./log.ts";

export interface ClaimSetup {
  readonly tenure: Tenure;
  readonly faults: Faults;
  /** False skips the entry. */
  hears(entry: Entry): boolean;
  mustKeep(type: string): boolean;
}

/** What the claims on a track and on a queue have in common. */
export abstract class BaseClaim implements Tenure {
  readonly draining: AbortSignal;
  readonly lost: AbortSignal;
  readonly renewal: Tenure["renewal"];
  readonly mustKeep: (type: string) => boolean;
  readonly #tenure: Tenure;

  constructor({ tenure, mustKeep }: ClaimSetup) {
    this.draining = tenure.draining;
    this.lost = tenure.lost;
    this.renewal = tenure.renewal;
    this.mustKeep = mustKeep;
    this.#tenure = tenure;
  }

  held(): boolean {
    return this.#tenure.held();
  }

  /** Only a member with a lease is sure to know the bindings, so only then may it judge what to skip. */
  protected get mayRead(): boolean {
    return this.held() && !this.draining.aborted;
  }
}
