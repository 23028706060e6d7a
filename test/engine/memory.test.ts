import { execFile } from "node:child_process";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { expect, it, vi } from "vitest";
import { until } from "../../src/testing/conformance/rig.ts";
import { Keyed, keysNamed, Loose, newBus, publishSteps, range, started, statusOf, tick, useRig } from "./rig.ts";

useRig();

const step = { key: "a", n: 1 };
const counting = () => started((bus) => bus.group("g").on("*", () => {}));

it("starts, handles and stops under fake timers that never advance", async () => {
  const bus = newBus();
  const handled = new Promise((resolve) => bus.group("g").on(Keyed, resolve));
  await bus.start();
  await bus.publish(Keyed, step);
  expect(await handled).toEqual(step);
  await bus.stop();
});

it.each([3_600_000, -3_600_000])("a step of the system's clock by %d ms changes no age or delay", async (by) => {
  const lags: unknown[] = [];
  const bus = newBus();
  const group = bus.group("g", { ttl: 600_000 }).on(Keyed, (_, { lag }) => lags.push(lag));
  await bus.start();
  await group.pause();
  await bus.publish(Keyed, step);
  await bus.publish(Keyed, step, { delay: 60_000 });
  vi.setSystemTime(Date.now() + by);
  await tick(1000);
  await group.resume();
  await tick(58_999);
  expect(lags).toEqual([1000]);
  await tick(1);
  expect(lags).toEqual([1000, 0]);
});

it("delivers a delayed event when fake timers reach it", async () => {
  const bus = await counting();
  await bus.publish(Keyed, step, { delay: 900_000 });
  await tick(899_999);
  expect(statusOf(bus).handled).toBe(0);
  await tick(1);
  expect(statusOf(bus).handled).toBe(1);
});

it("goes on when a test returns to real timers", async () => {
  const bus = newBus();
  const handled = new Promise((resolve) => bus.group("g").on(Keyed, resolve));
  await bus.start();
  await bus.publish(Keyed, step);
  await handled;
  vi.useRealTimers();
  await bus.publish(Keyed, step);
  await until(() => statusOf(bus).handled === 2);
  await bus.stop();
});

it("keeps 32 MiB of settled events by default, but every backlog", async () => {
  const waiting = newBus();
  waiting.group("waiting").on(Loose, () => {});
  await waiting.setup();
  const bus = await counting();
  const padding = { metadata: { padding: "x".repeat(100_000) } };
  await Promise.all(keysNamed(600).map((key) => bus.publish(Keyed, { key, n: 1 }, padding)));
  await Promise.all(range(50).map(() => bus.publish(Loose, step, padding)));
  await tick(20_000);
  await waiting.start();
  await tick(20_000);
  expect(statusOf(waiting).handled).toBe(50);
  const late = await started((bus) => bus.group("late", { from: "beginning" }).on("*", () => {}));
  expect(statusOf(late).handled).toBeGreaterThan(200);
  expect(statusOf(late).handled * 100_000).toBeLessThan(32 * 1024 * 1024);
});

it("keeps all that an explicit retention asks for, and no longer", async () => {
  const bus = newBus({ retention: 60_000 });
  await publishSteps(bus, keysNamed(10), 1);
  await tick(50_000);
  const early = await started((bus) => bus.group("early", { from: "beginning" }).on("*", () => {}));
  await tick(30_000);
  const late = await started((bus) => bus.group("late", { from: "beginning" }).on("*", () => {}));
  expect([statusOf(early).handled, statusOf(late).handled]).toEqual([10, 0]);
});

it("lets a script exit by itself after stop, whatever was pending", async () => {
  vi.useRealTimers();
  const script = fileURLToPath(new URL("fixtures/stop-with-work-pending.ts", import.meta.url));
  const { stdout } = await promisify(execFile)(process.execPath, ["--import", "tsx", script], { timeout: 100_000 });
  expect(JSON.parse(stdout)).toEqual({ waiting: 2, running: 2, timers: 0, signalHandlers: 0 });
});
