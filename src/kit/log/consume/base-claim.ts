import type { Entry } from "../../../port/driver.ts";
import type { Assignment } from "../../../port/transport.ts";
import type { Faults } from "../../faults.ts";

export interface ClaimSetup {
  readonly assignment: Assignment;
  readonly faults: Faults;
  /** False skips the entry. */
  matches(entry: Entry): boolean;
  mustKeep(type: string): boolean;
}

/** What an exclusive claim and a claim on a queue have in common. */
export abstract class BaseClaim implements Assignment {
  readonly draining: AbortSignal;
  readonly lost: AbortSignal;
  readonly renewal: Assignment["renewal"];
  readonly mustKeep: (type: string) => boolean;
  readonly #assignment: Assignment;

  constructor({ assignment, mustKeep }: ClaimSetup) {
    this.draining = assignment.draining;
    this.lost = assignment.lost;
    this.renewal = assignment.renewal;
    this.mustKeep = mustKeep;
    this.#assignment = assignment;
  }

  held(): boolean {
    return this.#assignment.held();
  }

  /** Only a member with a lease is sure to know the bindings, so only then may it judge what to skip. */
  protected get mayRead(): boolean {
    return this.held() && !this.draining.aborted;
  }
}
