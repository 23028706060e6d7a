import { execFile } from "node:child_process";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { expect, it } from "vitest";

it("the test bus works when it is imported under the mock timers of node:test", async () => {
  const script = `
    import { mock } from "node:test";
    mock.timers.enable();
    const { defineEvent } = await import("lanebus");
    const bus = (await import("lanebus/testing")).createTestBus({ patience: 100 });
    bus.group("g").on("*", () => new Promise(() => {}));
    await bus.start();
    await bus.publish(defineEvent("ping"), {});
    await bus.clock.advance(1);
    console.log("running " + bus.health().groups[0].running);`;
  const { stdout } = await promisify(execFile)(process.execPath, ["--input-type=module", "--eval", script]);
  expect(stdout).toContain("running 1");
});

it("the test bus works under node:test, and lets the process end", async () => {
  const file = fileURLToPath(new URL("../testing/fixtures/under-node-test.mjs", import.meta.url));
  const { stdout } = await promisify(execFile)(process.execPath, ["--test", "--test-reporter=tap", file]);
  expect(stdout).toMatch(/^# pass 2$/m);
});
