import fc from "fast-check";
import { expect, test } from "vitest";
import { ChurnMap, ChurnSet } from "../../src/support/churn.ts";

const changes = fc.array(fc.tuple(fc.boolean(), fc.nat(40)), { minLength: 1500, maxLength: 2000 });
const seeded = { seed: 1, numRuns: 10 };

test("a ChurnSet holds what a Set would, in the same order, through its renewals", () => {
  fc.assert(
    fc.property(changes, (steps) => {
      const [set, model] = [new ChurnSet(), new Set()];
      for (const [adds, item] of steps) {
        for (const each of [set, model]) adds ? each.add(item) : each.delete(item);
        expect([set.size, set.has(item), ...set].join()).toBe([model.size, model.has(item), ...model].join());
      }
    }),
    seeded,
  );
});

test("a ChurnMap holds what a Map would, in the same order, through its renewals", () => {
  fc.assert(
    fc.property(changes, (steps) => {
      const [map, model] = [new ChurnMap(), new Map()];
      for (const [value, [sets, key]] of steps.entries()) {
        for (const each of [map, model]) sets ? each.set(key, value) : each.delete(key);
        expect([map.get(key), ...map].join()).toBe([model.get(key), ...model].join());
      }
    }),
    seeded,
  );
});
