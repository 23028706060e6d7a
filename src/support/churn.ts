/**
 * Collections that every event passes through. V8 rebuilds the table of a Set or Map every few hundred changes, and once
 * one table has reached the old heap, it puts all later ones there too. Until a full collection, the discarded tables
 * keep their entries alive, so about half of all events are copied to the old heap. A fresh collection starts young again.
 */
const LEAST_ADDS_PER_RENEWAL = 256;

function addsUntilRenewal(size: number): number {
  return Math.max(LEAST_ADDS_PER_RENEWAL, 4 * size);
}

/** A loop over it may miss changes that follow an `add`. */
export class ChurnSet<T> {
  #items = new Set<T>();
  #addsLeft = LEAST_ADDS_PER_RENEWAL;

  get size(): number {
    return this.#items.size;
  }

  add(item: T): void {
    if (--this.#addsLeft === 0) {
      this.#items = new Set(this.#items);
      this.#addsLeft = addsUntilRenewal(this.size);
    }
    this.#items.add(item);
  }

  has(item: T): boolean {
    return this.#items.has(item);
  }

  delete(item: T): boolean {
    return this.#items.delete(item);
  }

  [Symbol.iterator](): IterableIterator<T> {
    return this.#items.values();
  }
}

/** A loop over it may miss changes that follow a `set`. */
export class ChurnMap<Key, Value> {
  #entries = new Map<Key, Value>();
  #addsLeft = LEAST_ADDS_PER_RENEWAL;

  get(key: Key): Value | undefined {
    return this.#entries.get(key);
  }

  set(key: Key, value: Value): void {
    if (--this.#addsLeft === 0) {
      this.#entries = new Map(this.#entries);
      this.#addsLeft = addsUntilRenewal(this.#entries.size);
    }
    this.#entries.set(key, value);
  }

  delete(key: Key): boolean {
    return this.#entries.delete(key);
  }

  values(): IterableIterator<Value> {
    return this.#entries.values();
  }

  [Symbol.iterator](): IterableIterator<[Key, Value]> {
    return this.#entries.entries();
  }
}
