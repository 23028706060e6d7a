import { execFile } from "node:child_process";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { expect, it } from "vitest";

it("the example parks two keys, and frees one by a replay and the other by a drop", async () => {
  const cwd = fileURLToPath(new URL("../..", import.meta.url));
  const args = ["--import", "tsx", "examples/parked-key/main.ts"];
  const { stdout } = await promisify(execFile)(process.execPath, args, { cwd, timeout: 100_000 });
  expect(stdout.trim().split("\n").sort()).toEqual([
    "After the drop: ann 1 2 3 4, bob 1 2 3 4, cat 1 3 4",
    "After the replay: ann 1 2 3 4, bob 1 2 3 4, cat 1",
    "Booked: ann 1 2 3 4, bob 1, cat 1",
    "bob is parked, with 2 entries behind it: unknown currency CHF",
    "cat is parked, with 2 entries behind it: unknown currency ???",
  ]);
});
