import { expect, it } from "vitest";
import { AssignmentController } from "../../src/kit/assignment.ts";
import { Checkpoint, readCheckpoint } from "../../src/kit/log/consume/checkpoint.ts";
import { startingAt } from "../../src/kit/log/consume/progress.ts";
import { MemoryStateStore } from "../../src/kit/state/memory-state-store.ts";
import { readRecord, updateRecord } from "../../src/kit/state/state-store.ts";
import { aCount, listOf } from "../../src/support/shapes.ts";

const REFUSED = { code: "DAMAGED_RECORD", message: expect.stringContaining("keeps its last value") };

it.each([
  ["a number out of range", [2 ** 63]],
  ["a hole, which JSON makes null", new Array<number>(1)],
])("does not store a record with %s", async (_, bad) => {
  const [stateStore, kind] = [new MemoryStateStore(), { shape: listOf(aCount), dispensable: true }];
  await updateRecord(stateStore, "key", kind, () => [1]);
  await expect(updateRecord(stateStore, "key", kind, () => bad)).rejects.toMatchObject(REFUSED);
  expect(await readRecord(stateStore, "key", kind)).toEqual([1]);
});

it("gives up a route, and keeps its last checkpoint, if the next could not be read", async () => {
  const place = { stateStore: new MemoryStateStore(), key: "key", incarnation: "a", start: 7 };
  const controller = new AssignmentController(() => {});
  const checkpoint = await Checkpoint.takeOver(place, controller);
  checkpoint.progress.snapshot = () => startingAt(2 ** 63);
  checkpoint.changed();
  await checkpoint.flush();
  expect(controller.lost.reason).toMatchObject(REFUSED);
  await expect(checkpoint.release()).rejects.toMatchObject(REFUSED);
  expect(await readCheckpoint(place)).toMatchObject({ position: 7 });
});
