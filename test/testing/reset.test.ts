import { expect, it } from "vitest";
import { createTestBus } from "../../src/testing/index.ts";
import { Keyed } from "../engine/rig.ts";

it("a reset starts the inbox afresh, and the inbox then knows repeats again", async () => {
  await using bus = createTestBus();
  bus.group("g", { inbox: true }).on(Keyed, () => {});
  await bus.start();
  for (const n of [1, 1, 2]) await bus.publish(Keyed, { key: "a", n }, { id: String(n) });
  await bus.settled();
  for (let resets = 0; resets < 2; resets++) {
    await bus.resetGroup("g", { from: "beginning" });
    await bus.settled();
  }
  expect(bus.handled().map(({ id }) => id)).toEqual(["1", "2", "1", "2", "1", "2"]);
});
