import { GROUPS } from "../traffic.ts";

/** A record for each key, route or process, and perhaps each group, which is made on first use. */
export class Table<Value> {
  readonly #values = new Map<number, Value>();
  readonly #create: (id: number, group: number) => Value;

  constructor(create: (id: number, group: number) => Value) {
    this.#create = create;
  }

  of(id: number, group = 0): Value {
    const index = id * GROUPS.length + group;
    if (!this.#values.has(index)) this.#values.set(index, this.#create(id, group));
    return this.#values.get(index) as Value;
  }

  all(): Value[] {
    return [...this.#values.values()];
  }
}
