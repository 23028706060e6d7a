import { ignore } from "../../../support/async.ts";
import type { CounterStore } from "../state/counters.ts";

const MAX_KEPT = 10_000;

/**
 * The failed attempts of a queue's messages, by a digest of each. The next reader needs them to tell a retry from
 * a duplicate, and a message cannot be changed, so they are stored beside the queue. That fails quietly, as during an
 * alarm, because consuming must go on.
 */
export class AttemptCounts {
  readonly #counters: CounterStore;
  readonly #prefix: string;
  readonly #counts = new Map<string, number>();
  readonly #stored = new Map<string, number>();
  #failedAtLastCall = new Set<string>();
  #saving: Promise<void> | undefined;

  constructor(counters: CounterStore, queue: string) {
    this.#counters = counters;
    this.#prefix = `${queue}@`;
  }

  get any(): boolean {
    return this.#counts.size > 0;
  }

  get(digest: string): number | undefined {
    return this.#counts.get(digest);
  }

  set(digest: string, count: number): void {
    this.#counts.set(digest, count);
    // Those of events that another instance went on to settle are never removed otherwise.
    if (this.#counts.size > MAX_KEPT) this.delete(this.#counts.keys().next().value as string);
  }

  delete(digest: string): void {
    this.#counts.delete(digest);
  }

  async load(): Promise<void> {
    for (const [digest, count] of (await this.#counters.under(this.#prefix).catch(ignore)) ?? []) {
      this.#stored.set(digest, count);
      this.set(digest, Math.max(count, this.get(digest) ?? 0));
    }
  }

  /** Every write is of the whole record, so it stores only failures that were there at its last call, and each once. */
  saveInPassing(): void {
    const lasting = this.#failedAtLastCall;
    this.#failedAtLastCall = new Set(this.#counts.keys());
    this.#saving ??= this.#write((digest) => lasting.has(digest) && !this.#stored.has(digest)).finally(() => {
      this.#saving = undefined;
    });
  }

  async save(): Promise<void> {
    await this.#saving;
    await this.#write((digest) => this.#stored.get(digest) !== this.get(digest));
  }

  async #write(isOutdated: (digest: string) => boolean): Promise<void> {
    const settled = [...this.#stored.keys()].filter((digest) => !this.#counts.has(digest));
    const write = async (digest: string): Promise<void> => {
      const count = this.get(digest) ?? 0;
      await this.#counters.swap(this.#prefix + digest, count);
      if (count === 0) this.#stored.delete(digest);
      else this.#stored.set(digest, count);
    };
    await Promise.allSettled([...settled, ...[...this.#counts.keys()].filter(isOutdated)].map(write));
  }
}
