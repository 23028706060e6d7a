import { it } from "vitest";
import type { Transport } from "../../src/index.ts";
import { type Abilities, conformanceCases } from "../../src/testing/index.ts";

/** Cases about the engine's own decisions, which ask nothing of a server that the other cases do not. */
const POLICY = new Set([
  "events of a type that only a newer instance knows do not clog an older one",
  "an event expires by how long it has been due",
  "a handler can pause and resume its own group, and other keys go on before it ends",
  "a bus is healthy once it has deleted one of its own groups",
  "parallelism is the number of keys, not of partitions",
  "a stuck key delays only itself, and past the window only its partition",
  "a handler that outlasts its timeout holds its key, and its late result counts for nothing",
  "with manual acks, an event that is not acked comes again",
  "the next owner runs such a retry before the early versions that precede it",
  "the version gate reads predecessors however many early versions it holds",
  "a replay reaches a group that no longer hears its type",
  "batches keep each key's order, and a bad event takes no other with it",
  "data that fails the schema is a dead letter at once, with its bytes",
  "a replay of all ends even if every event fails again",
  "a missing version passes the letter that waited for it, and frees the key",
  "parkKeys: false lets a key go on, and frees those that were parked",
  "a fallback that resolves, a filter and a broadcast group park nothing",
  "a newer revision goes, in its key's order, to the instance that knows it",
  "a rolling deploy gives the work to the instances that know every type",
  "a newer shape that an old instance cannot read is kept, for its successor to replay",
  "a report names the keys that are retrying or waiting for a version, and why",
]);

/** `policy: false` is for a second run of a transport, where only the way to its server differs. */
export function itConforms(transport: () => Transport, abilities: Abilities, { policy = true } = {}) {
  for (const { name, run } of conformanceCases(abilities)) {
    const tags = POLICY.has(name) ? ["policy"] : [];
    if (policy || tags.length === 0) it(name, { concurrent: true, timeout: 120_000, tags }, () => run(transport()));
  }
}
