import { spawn } from "node:child_process";
import { once } from "node:events";
import { fileURLToPath } from "node:url";
import { createBus } from "lanebus";
import { fromUrl } from "lanebus/url";
import { expect, onTestFinished } from "vitest";

const root = fileURLToPath(new URL("../..", import.meta.url));

/** Needs the package to be built. The copies share the demo's output, so `ended` also waits for every one of them. */
export function startDemo(...args: string[]) {
  const child = spawn(process.execPath, ["--import", "tsx", "examples/demo/main.ts", ...args], { cwd: root });
  onTestFinished(() => void child.kill("SIGKILL"));
  let output = "";
  for (const stream of [child.stdout, child.stderr]) stream.setEncoding("utf8").on("data", (text) => (output += text));
  const ended = once(child, "close").then(([code]) => ({ code, output }));
  return { child, ended, output: () => output };
}

export async function expectNamespaceGone(url: string, output: string) {
  const namespace = /Namespace (demo-\w+)/.exec(output)?.[1];
  expect(namespace).toBeDefined();
  const bus = createBus({ transport: fromUrl(url), namespace, createNamespace: false });
  await expect(bus.stats().finally(() => bus.stop())).rejects.toMatchObject({ code: "UNKNOWN_NAMESPACE" });
}

/** The demo's test for any broker. Call it inside a test. */
export async function expectDemoPasses(url: string) {
  const { code, output } = await startDemo("--url", url).ended;
  expect(code, output).toBe(0);
  expect(output).toMatch(/orders-\d is killed with SIGKILL at \d{3}\/1200, with [1-9]\d* in hand/);
  expect(output).toMatch(/orders-\d takes over from/);
  expect(output).toContain("ticket-7 is parked in orders, with 1 behind");
  expect(output).toContain("orders: 1200/1200 saved");
  expect(output).toContain("audit: 1200/1200 saved");
  await expectNamespaceGone(url, output);
  return output;
}
