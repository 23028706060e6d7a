import { it } from "vitest";
import type { Transport } from "../../src/index.ts";
import { type Abilities, conformanceCases } from "../../src/testing/index.ts";

export function itConforms(transport: () => Transport, abilities: Abilities) {
  for (const { name, run } of conformanceCases(abilities)) it.concurrent(name, () => run(transport()), 120_000);
}
