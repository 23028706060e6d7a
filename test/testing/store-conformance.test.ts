import { it } from "vitest";
import { memoryStore, storeConformanceCases } from "../../src/testing/index.ts";

for (const { name, run } of storeConformanceCases()) {
  it.concurrent(name, () => {
    const store = memoryStore();
    return run({ store, transaction: store.transaction, outside: { query: async () => ({ rows: [] }) } });
  });
}
