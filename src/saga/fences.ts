import type { Fence, SagaTable } from "../port/store.ts";
import { newToken } from "../support/token.ts";

/**
 * The fences that this instance has taken. A lease alone cannot stop a commit that is frozen or slow on its way, so
 * each new owner of a partition takes its fence in the store before its first step.
 */
export class Fences {
  readonly #table: SagaTable;
  readonly #saga: string;
  readonly #taken = new Map<number, Fence>();
  readonly #taking = new Map<number, Promise<void>>();

  constructor(table: SagaTable, saga: string) {
    this.#table = table;
    this.#saga = saga;
  }

  /** As this instance last took it. Another may have taken it since. */
  latest(partition: number): Fence | undefined {
    return this.#taken.get(partition);
  }

  /** Does nothing if it has been taken since `seen` was the latest, or a partition's steps would shut each other out. */
  async take(partition: number, seen: Fence | undefined): Promise<void> {
    if (this.#taken.get(partition) !== seen) return;
    const taking = this.#taking.get(partition) ?? this.#take(partition).finally(() => this.#taking.delete(partition));
    this.#taking.set(partition, taking);
    await taking;
  }

  async #take(partition: number): Promise<void> {
    const fence = { partition, holder: newToken() };
    await this.#table.takeFence(this.#saga, fence);
    this.#taken.set(partition, fence);
  }
}
