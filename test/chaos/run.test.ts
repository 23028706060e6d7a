import { execFile } from "node:child_process";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { afterAll, expect, it } from "vitest";
import { bundleWorker } from "../../chaos/bundle.ts";
import { stormOf } from "../../chaos/schedule.ts";
import { natsServerPath } from "../support/nats-server.ts";
import { describeWith } from "../support/requires.ts";

const folder = mkdtempSync(join(tmpdir(), "lanebus-chaos-test-"));
afterAll(() => rmSync(folder, { recursive: true, force: true }));

function chaos(args: string) {
  const main = fileURLToPath(new URL("../../chaos/main.ts", import.meta.url));
  const options = { env: { ...process.env, TMPDIR: folder }, timeout: 200_000 };
  return new Promise<{ code: unknown; output: string }>((resolve) => {
    execFile(process.execPath, ["--import=tsx", main, ...args.split(" ")], options, (error, stdout, stderr) =>
      resolve({ code: error?.code ?? 0, output: stdout + stderr }),
    );
  });
}

describeWith("nats-server", natsServerPath, "a short campaign", () => {
  const options = { concurrent: true, timeout: 240_000 };

  it("finds nothing wrong with lanebus", options, async ({ expect }) => {
    const { code, output } = await chaos("--transport nats --seed 1 --minutes 0.15 --rate 400");
    expect(code, output).toBe(0);
    expect(output).toMatch(
      /^PASSED with seed 1: .* [\d,]{5,} events.* \d+ faults.* [1-9][\d,]+ in calms.* [1-9]\d* replays, [1-9]\d* drops.* takeover [1-9]/m,
    );
  });

  it("catches a build with lanes off, and shows the key's history", options, async ({ expect }) => {
    const { code, output } = await chaos("--transport nats --seed 2 --minutes 0.1 --rate 400 --mutant lanes-off");
    expect(code, output).toBe(1);
    expect(output).toMatch(/^overlap at .* of key \d+ began while/m);
    expect(output).toMatch(/process \d+: begin ordered \d+/);
    expect(output).toContain("FAILED with seed 2");
  });

  it("catches a build with parking off", options, async ({ expect }) => {
    const { code, output } = await chaos("--transport nats --seed 2 --minutes 0.15 --rate 600 --mutant parking-off");
    expect(code, output).toBe(1);
    expect(output).toMatch(/^skip at /m);
    expect(output).toMatch(/process \d+: give-up (ordered|delayed) \d+/);
  });

  it("catches a build that acks first", options, async ({ expect }) => {
    const { code, output } = await chaos("--transport nats --seed 1 --minutes 0.15 --rate 600 --mutant acks-first");
    expect(code, output).toBe(1);
    expect(output).toMatch(/^(skip|lost) at /m);
  });
});

it("refuses to build a mutant whose patch no longer applies", async () => {
  const patch = { file: "consume/consumer.ts", find: "code that has gone", replace: "" };
  await expect(bundleWorker(folder, patch)).rejects.toThrow(/no longer applies/);
});

it("a storm depends on its seed alone, and strikes the broker once", () => {
  const storm = stormOf(1, 1, 30_000);
  expect(stormOf(1, 1, 30_000)).toEqual(storm);
  expect(stormOf(2, 1, 30_000)).not.toEqual(storm);
  expect(storm.filter(({ kind }) => kind.endsWith("broker"))).toHaveLength(1);
});
