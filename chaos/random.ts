import { createHash } from "node:crypto";

/** Numbers that depend only on the seed. */
export class Random {
  #state: number;

  constructor(...seed: unknown[]) {
    this.#state = createHash("sha256").update(JSON.stringify(seed)).digest().readInt32BE() || 1;
  }

  /** An integer from `low` up to, but not including, `high`. A xorshift generator. */
  between(low: number, high: number): number {
    this.#state ^= this.#state << 13;
    this.#state ^= this.#state >>> 17;
    this.#state ^= this.#state << 5;
    return low + Math.floor(((this.#state >>> 0) / 2 ** 32) * (high - low));
  }

  pick<Choice>(choices: readonly Choice[]): Choice {
    return choices[this.between(0, choices.length)] as Choice;
  }
}
