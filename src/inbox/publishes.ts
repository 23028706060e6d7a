import type { PublishFn } from "../consume/settings.ts";
import type { InboxTransaction } from "../port/store.ts";

/** What one handler publishes in its transaction. Whether it awaits a publish cannot be known, so any failure counts. */
export class Publishes {
  readonly publish: PublishFn;
  readonly #pending = new Set<Promise<unknown>>();
  readonly #failures: unknown[] = [];
  #closed = false;

  constructor(publish: PublishFn, { tx, client }: Pick<InboxTransaction, "tx" | "client">) {
    this.publish = (to, event, data, options, cause) => {
      const given = options?.tx ?? tx;
      const published = publish(to, event, data, { ...options, tx: given === tx ? client : options?.tx }, cause);
      if (!this.#closed) this.#watch(published);
      return published;
    };
  }

  /** Waits for them all, and rejects with the first failure. */
  async written(): Promise<void> {
    while (this.#pending.size > 0) await Promise.all(this.#pending);
    if (this.#failures.length > 0) throw this.#failures[0];
  }

  /** The failure of a later publish is its caller's to hear. */
  close(): void {
    this.#closed = true;
  }

  #watch(publish: Promise<unknown>): void {
    const ended: Promise<unknown> = publish
      .catch((error) => this.#failures.push(error))
      .finally(() => this.#pending.delete(ended));
    this.#pending.add(ended);
  }
}
