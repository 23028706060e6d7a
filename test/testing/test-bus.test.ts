import { describe, expect, it, onTestFinished, vi } from "vitest";
import { memory } from "../../src/index.ts";
import { sleep } from "../../src/support/time.ts";
import { createTestBus, type TestBusOptions } from "../../src/testing/index.ts";
import { fail, forever, Keyed, keysNamed, Loose, publishSteps, range, Versioned } from "../engine/rig.ts";

const DAY = 86_400_000;
const step = { key: "a", n: 1 };

function testBus(options?: TestBusOptions) {
  const bus = createTestBus({ now: 0, ...options });
  onTestFinished(() => bus.stop());
  return bus;
}

describe.each([
  { kind: "keyed", event: Keyed },
  { kind: "unkeyed", event: Loose },
])("$kind events", ({ event }) => {
  it("makes each of twenty attempts at its own time, and records the dead letter", async () => {
    const bus = testBus();
    const times: number[] = [];
    bus.group("g", { retry: { delay: () => 60_000 } }).on(event, () => times.push(bus.clock.now()) && fail());
    await bus.start();
    await bus.publish(event, step);
    await bus.settled();
    expect(times).toEqual([0]);
    await bus.clock.advance(DAY);
    expect(times).toEqual(range(20).map((n) => n * 60_000));
    expect(bus.deadLettered(event)).toMatchObject([{ group: "g", data: step, reason: "failed", attempts: 20 }]);
    expect((await bus.deadLetters("g").list())[0]?.failedAt).toBe(new Date(19 * 60_000).toISOString());
  });

  it("holds a delayed event until its millisecond", async () => {
    const bus = testBus();
    bus.group("g").on(event, () => {});
    await bus.start();
    await bus.publish(event, step, { delay: DAY });
    await bus.clock.advance(DAY - 1);
    expect(bus.handled()).toEqual([]);
    await bus.clock.advance(1);
    expect(bus.handled()).toMatchObject([{ data: step, time: "1970-01-01T00:00:00.000Z" }]);
  });
});

it("settles only after real work, and after what that work publishes", async () => {
  const bus = testBus();
  bus.group("first").on(Keyed, async (data, ctx) => {
    await sleep(30);
    void ctx.publish(Loose, data);
  });
  bus.group("second", { filter: () => sleep(30).then(() => true) }).on(Loose, () => {});
  await bus.start();
  void bus.publish(Keyed, step);
  await bus.settled();
  expect(bus.published("step.*").map(({ type }) => type)).toEqual(["step.keyed", "step.loose"]);
  expect(bus.handled().map(({ group }) => group)).toEqual(["first", "second"]);
});

it.each<[string, (nap: () => Promise<void>) => unknown]>([
  ["has left a sleep behind", (nap) => Promise.race([nap(), Promise.resolve()])],
  ["sleeps twice at once", (nap) => Promise.all([nap(), nap()])],
])("waits for one handler's real work while another %s", async (_, handle) => {
  const bus = testBus();
  bus.group("sleeper").on(Keyed, () => handle(() => bus.clock.sleep(DAY)));
  bus.group("worker").on(Keyed, () => sleep(200));
  await bus.start();
  await bus.publish(Keyed, step);
  await bus.settled();
  expect(bus.handled().map(({ group }) => group)).toContain("worker");
});

it("settles while a filter, or a manual ack, waits on the clock", async () => {
  const bus = testBus();
  bus.group("filter", { filter: () => bus.clock.sleep(100).then(() => true) }).on(Keyed, () => {});
  bus.group("manual", { ack: "manual" }).on(Keyed, (_, { ack }) => void bus.clock.sleep(100).then(ack));
  await bus.start();
  await bus.publish(Keyed, step);
  await bus.settled();
  expect(bus.handled()).toHaveLength(0);
  await bus.clock.advance(100);
  expect(bus.handled()).toHaveLength(2);
});

it("settles a flood that takes many turns of the event loop", async () => {
  const bus = testBus();
  bus.group("g").on(Keyed, () => {});
  await bus.start();
  await publishSteps(bus, keysNamed(100), 100);
  await bus.settled();
  expect(bus.handled()).toHaveLength(10_000);
});

it("records what was sent as it was then, and not what middleware held back", async () => {
  const bus = testBus({ middleware: { publish: (event, next) => event.type === Keyed.type && next() } });
  const data = { ...step };
  await bus.publish(Keyed, data);
  await bus.publish(Loose, data);
  data.n = 2;
  expect(bus.published().map((event) => event.data)).toEqual([step]);
});

it("runs timeouts, ttl and the version gate by its clock", async () => {
  const bus = testBus();
  bus
    .group("slow", { timeout: 5000, retry: { attempts: 1 }, ttl: 1000, parkKeys: false })
    .on(Keyed, (_, { signal }) => bus.clock.sleep(DAY, signal));
  bus.group("gate").on(Versioned, () => {}, { currentVersion: () => undefined, firstVersion: 0 });
  await bus.start();
  await publishSteps(bus, ["a"], 2);
  await bus.publish(Versioned, step);
  await bus.clock.advance(59_999);
  expect(bus.deadLettered()).toMatchObject([{ error: { code: "HANDLER_TIMEOUT" } }]);
  expect(bus.health().groups[0]?.expired).toBe(1);
  await bus.clock.advance(1);
  expect(bus.deadLettered(Versioned)).toMatchObject([{ reason: "version-gap" }]);
});

it("advances past a handler that hangs, once its patience is up", async () => {
  const bus = testBus({ patience: 20 });
  bus.group("g", { timeout: 1000, retry: { attempts: 2 } }).on(Keyed, forever);
  await bus.start();
  await bus.publish(Keyed, step);
  await bus.clock.advance(DAY);
  expect(bus.deadLettered()).toMatchObject([{ attempts: 2 }]);
});

it("works beside a runner's fake timers, and patches no global itself", async () => {
  const globals = () => [setTimeout, setImmediate, Date, Date.now, performance.now];
  const before = globals();
  const bus = testBus();
  expect(globals()).toEqual(before);
  vi.useFakeTimers();
  onTestFinished(() => void vi.useRealTimers());
  bus.group("g").on(Keyed, (_, { attempt }) => attempt < 3 && fail());
  await bus.start();
  await bus.publish(Keyed, step);
  await bus.clock.advance(1000);
  expect(bus.handled()).toHaveLength(1);
});

it("works when it is imported under fake timers that leave performance.now alone", async () => {
  vi.useFakeTimers({ toFake: ["setImmediate", "setTimeout"] });
  onTestFinished(() => void vi.useRealTimers());
  vi.resetModules();
  const bus = (await import("../../src/testing/index.ts")).createTestBus();
  onTestFinished(() => bus.stop());
  bus.group("g").on("*", () => {
    for (const end = performance.now() + 15; performance.now() < end; );
  });
  const Ping = (await import("../../src/index.ts")).defineEvent("ping");
  await bus.start();
  for (const n of range(3)) await bus.publish(Ping, { n });
  await bus.settled();
  expect(bus.handled()).toHaveLength(3);
});

it("refuses what it cannot honour", async () => {
  expect(() => createTestBus({ transport: memory() } as never)).toThrow(/no option "transport"/);
  await expect(testBus().clock.advance(-1)).rejects.toMatchObject({ code: "INVALID_OPTION" });
});
