interface Node<T> {
  readonly due: number;
  readonly arrival: number;
  readonly item: T;
}

function precedes<T>(a: Node<T>, b: Node<T>): boolean {
  return a.due < b.due || (a.due === b.due && a.arrival < b.arrival);
}

/** Items by the time that they are due, ties in order of arrival. A binary heap. */
export class DueQueue<T> {
  readonly #heap: Node<T>[] = [];
  #arrivals = 0;

  get nextDue(): number {
    return this.#heap[0]?.due ?? Infinity;
  }

  items(): T[] {
    return this.#heap.map((node) => node.item);
  }

  add(due: number, item: T): void {
    const heap = this.#heap;
    const node = { due, arrival: this.#arrivals++, item };
    let index = heap.length;
    while (index > 0) {
      const parent = heap[(index - 1) >> 1] as Node<T>;
      if (precedes(parent, node)) break;
      heap[index] = parent;
      index = (index - 1) >> 1;
    }
    heap[index] = node;
  }

  takeDue(now: number, most: number = Infinity): T[] {
    const due: T[] = [];
    while (this.#heap.length > 0 && this.nextDue <= now && due.length < most) due.push(this.#pop());
    return due;
  }

  remove(chosen: (item: T) => boolean): void {
    const kept = this.#heap.splice(0).filter(({ item }) => !chosen(item));
    // A sorted array is a heap.
    for (const node of kept.sort((a, b) => (precedes(a, b) ? -1 : 1))) this.#heap.push(node);
  }

  #pop(): T {
    const heap = this.#heap;
    const first = heap[0] as Node<T>;
    const last = heap.pop() as Node<T>;
    if (heap.length === 0) return first.item;
    let index = 0;
    for (let child = 1; child < heap.length; child = 2 * index + 1) {
      const right = heap[child + 1];
      if (right && precedes(right, heap[child] as Node<T>)) child++;
      if (precedes(last, heap[child] as Node<T>)) break;
      heap[index] = heap[child] as Node<T>;
      index = child;
    }
    heap[index] = last;
    return first.item;
  }
}
