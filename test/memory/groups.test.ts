import { describe, expect, it } from "vitest";
import { type Bus, memory } from "../../src/index.ts";
import { connectLog } from "../../src/kit/log/connection.ts";
import { Keyed, Rig } from "../../src/testing/conformance/rig.ts";
import { MemoryLog } from "../../src/transports/memory/driver.ts";
import { DELETION, deleteUnderLoad } from "../scenarios/deleted-group.ts";

async function createDuringDeletion(rig: Rig, log: MemoryLog) {
  const define = (bus: Bus) => bus.group("g").on(Keyed, () => {});
  await (await rig.instance(define)).stop();
  log.dropDelayed = async () => void (await rig.instance(define));
  const admin = rig.bus();
  await admin.deleteGroup("g");
  expect((await admin.stats()).groups).toMatchObject([{ name: "g" }]);
}

describe("groups in memory", () => {
  it("one that is created again during its deletion stays listed, so that retention waits for it", async () => {
    const log = new MemoryLog();
    const rig = new Rig({ name: "memory", open: (settings) => connectLog(log, settings) });
    await createDuringDeletion(rig, log).finally(() => rig[Symbol.asyncDispose]());
  });

  it(DELETION, async () => {
    const rig = new Rig(memory());
    await deleteUnderLoad(rig).finally(() => rig[Symbol.asyncDispose]());
  });
});
