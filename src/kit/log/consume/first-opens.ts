import type { LanebusError } from "../../../errors.ts";
import { endsWithin } from "../../../support/time.ts";
import type { Faults } from "../../faults.ts";

/** A slow broker is no reason to fail a start, nor to hold it for long. */
const LONGEST_WAIT = 5000;

/** Learns whether the broker admits the readers of the claims that a member starts with. */
export class FirstOpens {
  #tries: Promise<void>[] | undefined = [];
  #refusal: LanebusError | undefined;

  /** For one claim, whose first word to its faults says how its first try at a reader went. */
  watch(faults: Faults): Faults {
    if (!this.#tries) return faults;
    let tried: () => void;
    this.#tries.push(
      new Promise((resolve) => {
        tried = resolve;
      }),
    );
    return {
      set: (source, error) => {
        if (error.code === "BROKER_REFUSED") this.#refusal ??= error;
        faults.set(source, error);
        tried();
      },
      clear: (source) => {
        faults.clear(source);
        tried();
      },
    };
  }

  /** Waits for the claims so far, and watches no later ones. */
  async check(): Promise<void> {
    const tries = this.#tries ?? [];
    this.#tries = undefined;
    await endsWithin(LONGEST_WAIT, Promise.all(tries));
    if (this.#refusal) throw this.#refusal;
  }
}
