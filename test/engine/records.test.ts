import { expect, it } from "vitest";
import { Duty } from "../../src/transport/duty.ts";
import { Checkpoint, readCheckpoint } from "../../src/transport/log/checkpoint.ts";
import { readRecord, updateRecord } from "../../src/transport/log/ledger.ts";
import { MemoryLedger } from "../../src/transport/log/memory-ledger.ts";
import { startingAt } from "../../src/transport/log/progress.ts";
import { aCount, listOf } from "../../src/transport/log/shapes.ts";

const REFUSED = { code: "DAMAGED_RECORD", message: expect.stringContaining("keeps its last value") };

it.each([
  ["a number out of range", [2 ** 63]],
  ["a hole, which JSON makes null", new Array<number>(1)],
])("does not store a record with %s", async (_, bad) => {
  const [ledger, kind] = [new MemoryLedger(), { shape: listOf(aCount), dispensable: true }];
  await updateRecord(ledger, "key", kind, () => [1]);
  await expect(updateRecord(ledger, "key", kind, () => bad)).rejects.toMatchObject(REFUSED);
  expect(await readRecord(ledger, "key", kind)).toEqual([1]);
});

it("gives up a route, and keeps its last checkpoint, if the next could not be read", async () => {
  const place = { ledger: new MemoryLedger(), key: "key", incarnation: "a", start: 7 };
  const duty = new Duty(() => {});
  const checkpoint = await Checkpoint.takeOver(place, duty);
  checkpoint.progress.snapshot = () => startingAt(2 ** 63);
  checkpoint.changed();
  await checkpoint.flush();
  expect(duty.lost.reason).toMatchObject(REFUSED);
  await expect(checkpoint.release()).rejects.toMatchObject(REFUSED);
  expect(await readCheckpoint(place)).toMatchObject({ position: 7 });
});
