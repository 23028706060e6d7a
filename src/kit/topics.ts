/** Who in this process waits for news of what. */
export class Topics {
  readonly #listeners = new Map<string, Set<() => void>>();

  /** Those that have a listener. */
  get watched(): string[] {
    return [...this.#listeners.keys()];
  }

  listen(topic: string, listener: () => void): () => void {
    const listeners = this.#listeners.get(topic) ?? new Set();
    this.#listeners.set(topic, listeners.add(listener));
    return () => {
      if (listeners.delete(listener) && listeners.size === 0) this.#listeners.delete(topic);
    };
  }

  notify(topics: Iterable<string>): void {
    for (const topic of topics) for (const listener of this.#listeners.get(topic) ?? []) listener();
  }
}
