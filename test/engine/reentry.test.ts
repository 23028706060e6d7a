import { describe, expect, it } from "vitest";
import { type Bus, defineEvent } from "../../src/index.ts";
import { Line } from "./faulty-broker.ts";
import { forever, Keyed, newBus, publishSteps, rig, started, statusOf, tick, useRig, wait, watch } from "./rig.ts";

useRig();

describe("a handler that calls its own group", () => {
  it("waits 20 s for pause(), is not aborted, and can resume", async () => {
    const seen: unknown[] = [];
    const bus = newBus();
    const group = bus.group("g").on(Keyed, async ({ n }, { signal }) => {
      if (n === 1) await group.pause().then(() => group.resume());
      seen.push([n, signal.aborted]);
    });
    await bus.start();
    await publishSteps(bus, ["a"], 2);
    await tick(19_999);
    expect([seen, bus.health().problems]).toEqual([[], [expect.stringContaining("paused")]]);
    await tick(10);
    expect(seen).toEqual([1, 2].map((n) => [n, false]));
    expect(bus.health().ok).toBe(true);
  });

  it("can delete it", async () => {
    const bus = await started((bus) => bus.group("g").on(Keyed, () => bus.deleteGroup("g")));
    await publishSteps(bus, ["a"], 1);
    await tick(21_000);
    expect([(await bus.stats()).groups, bus.health().problems]).toEqual([[], []]);
  });
});

it("resumes a group whose handler has outlasted the pause", async () => {
  const bus = newBus();
  const group = bus.group("g").on(Keyed, ({ key }) => key === "hangs" && forever());
  await bus.start();
  await publishSteps(bus, ["hangs"], 1);
  await tick();
  const paused = watch(group.pause({ timeout: 100 }));
  await tick(100);
  expect(paused).toEqual({ done: true });
  await group.resume();
  await publishSteps(bus, ["other"], 1);
  await tick(10);
  expect(statusOf(bus)).toMatchObject({ state: "consuming", handled: 1, running: 1 });
});

describe.each([
  ["atomic batches", () => rig.transport],
  ["one event of a key at a time", () => new Line()],
])("publish middleware that awaits a publish, on a broker with %s", (_, transport) => {
  const Audit = defineEvent<{ key: string; n: number }>("step.audit", { key: ({ key }) => key });

  async function publishThrough(auditKey: (key: string) => string, steps: [key: string, n: number][]) {
    const seen: Record<string, string[]> = {};
    const bus: Bus = await started(
      (bus) =>
        bus.group("g").on("step.*", ({ key, n }, { type }) => {
          seen[key] = [...(seen[key] ?? []), `${type === Audit.type ? "audit " : ""}${n}`];
        }),
      {
        transport: transport(),
        middleware: {
          async publish({ type, data: { key, n } }, next) {
            // The later the call, the sooner its middleware goes on.
            await wait(10 - n);
            if (type !== Audit.type) await bus.publish(Audit, { key: auditKey(key), n });
            await next();
          },
        },
      },
    );
    const published = watch(Promise.all(steps.map(([key, n]) => bus.publish(Keyed, { key, n }))));
    await tick(200);
    expect(published).toEqual({ done: true });
    return seen;
  }

  it("sends it just ahead, when it has the same key", async () => {
    const steps = [1, 2, 3].map((n): [string, number] => ["a", n]);
    expect(await publishThrough((key) => key, steps)).toEqual({ a: ["audit 1", "1", "audit 2", "2", "audit 3", "3"] });
  });

  it("keeps call order when two calls each publish to the other's key", async () => {
    const seen = await publishThrough(
      (key) => (key === "a" ? "b" : "a"),
      [
        ["a", 1],
        ["b", 2],
      ],
    );
    expect(seen).toEqual({ a: ["1", "audit 2"], b: ["audit 1", "2"] });
  });
});

it("is healthy after deleting its own group, though another instance was first", async () => {
  const buses = await Promise.all([1, 2].map(() => started((bus) => bus.group("g").on(Keyed, () => {}))));
  await buses[0].deleteGroup("g");
  await expect(buses[1].deleteGroup("g")).rejects.toMatchObject({ code: "UNKNOWN_GROUP" });
  expect(buses.flatMap((bus) => bus.health().problems)).toEqual([]);
});
