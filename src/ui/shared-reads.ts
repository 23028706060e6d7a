import { LanebusError } from "../index.ts";
import { afterUnref, endsWithin } from "../support/time.ts";

/** Longer than the time between an instance's reports, so that two readings of a busy group always differ. */
const FRESH_TIME = 1500;

/** Callers who ask the same question share one read of the broker, while it runs and for a while after. */
export class SharedReads {
  readonly #reads = new Map<string, Promise<unknown>>();

  read<T>(question: string, read: () => Promise<T>): Promise<T> {
    const known = this.#reads.get(question);
    if (known) return known as Promise<T>;
    const began = performance.now();
    const answer = read();
    this.#reads.set(question, answer);
    // A slow answer is kept for as long as it took, so that a struggling broker is left alone half of the time.
    const expire = (): unknown =>
      afterUnref(Math.max(FRESH_TIME, performance.now() - began), () => {
        if (this.#reads.get(question) === answer) this.#reads.delete(question);
      });
    answer.then(expire, expire);
    return answer;
  }

  forget(): void {
    this.#reads.clear();
  }
}

/** Ends the caller's wait, though not the read. */
export async function answerWithin<T>(ms: number, read: Promise<T>): Promise<T> {
  if (await endsWithin(ms, read)) return read;
  throw new LanebusError("UNAVAILABLE", `The broker has not answered for ${ms / 1000} s. Check that it is running.`);
}
