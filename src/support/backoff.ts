/** The pauses between the tries of a loop, in milliseconds. Each is twice the one before, up to `longest`. */
export class Backoff {
  readonly #first: number;
  readonly #longest: number;
  #last = 0;

  constructor(first: number, longest: number) {
    this.#first = first;
    this.#longest = longest;
  }

  next(longest: number = this.#longest): number {
    this.#last = Math.min(2 * this.#last || this.#first, longest);
    return this.#last;
  }

  /** Between half and one and a half times `next`, so that clients that failed together do not return together. */
  nextWithJitter(): number {
    return this.next() * (0.5 + Math.random());
  }

  reset(): void {
    this.#last = 0;
  }
}
