import { it } from "vitest";
import { memoryStore, storeConformanceCases } from "../../src/testing/index.ts";
import { expectHeldValueHoldsUpNoOther } from "../support/held-dedupe.ts";

function subject() {
  const store = memoryStore();
  return { store, transaction: store.transaction, outside: { query: async () => ({ rows: [] }) } };
}

for (const { name, run } of storeConformanceCases()) it.concurrent(name, () => run(subject()));

it("lets other publishes pass one whose dedupe value an open transaction has", () =>
  expectHeldValueHoldsUpNoOther(subject()));
