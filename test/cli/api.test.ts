import { afterEach, beforeEach, expect, it, onTestFinished, vi } from "vitest";
import { type Bus, type Connection, memory, type Transport } from "../../src/index.ts";
import { connectLog } from "../../src/kit/log/connection.ts";
import { REPORT_INTERVAL } from "../../src/port/transport.ts";
import { Keyed, keysNamed, publishSteps, Rig, until } from "../../src/testing/conformance/rig.ts";
import { MemoryRouteLog } from "../../src/transports/memory/consume/partition.ts";
import { MemoryLog } from "../../src/transports/memory/driver.ts";

// The time also moves by itself, for `until`.
beforeEach(() => void vi.useFakeTimers({ shouldAdvanceTime: true }));
afterEach(() => void vi.useRealTimers());

function transportOn(log: MemoryLog, connections: Connection[] = []): Transport {
  return {
    name: "log",
    async open(settings) {
      const connection = await connectLog(log, settings);
      connections.push(connection);
      return connection;
    },
  };
}

it("stores a report only when it changes, once a second at most, and removes it with its member", async () => {
  const log = new MemoryLog();
  const stateStore = Object.assign(log.stateStore, { leaseTime: 6000 });
  const puts = vi.spyOn(stateStore, "put");
  const written = () => puts.mock.calls.flatMap(([key]) => (key.startsWith("roster.g.") ? key : []));
  const connections: Connection[] = [];
  await using rig = new Rig(transportOn(log, connections));
  const start = () => rig.instance((bus) => bus.group("g").on(Keyed, () => {}));
  const startedAt = performance.now();
  const first = await start();
  for (let round = 0; round < 50; round++)
    await publishSteps(first, keysNamed(10), 1).then(() => vi.advanceTimersByTimeAsync(10));
  await until(async () => (await first.stats()).groups[0]?.reports[0]?.handled === 500);
  expect(written().length).toBeLessThanOrEqual(2 + (performance.now() - startedAt) / REPORT_INTERVAL);
  const before = written();
  await vi.advanceTimersByTimeAsync(2.5 * REPORT_INTERVAL);
  expect(written()).toEqual(before);

  const second = await start();
  await until(() => new Set(written()).size === 2);
  const [crashed = "", left = ""] = new Set(written());
  await connections[0]?.close();
  expect(await stateStore.get(crashed)).toBeDefined();
  await vi.advanceTimersByTimeAsync(stateStore.leaseTime);
  await until(async () => !(await stateStore.get(crashed)));
  await second.stop();
  expect(await stateStore.get(left)).toBeUndefined();
});

it("reads only a window ahead of a slow tail, which still misses nothing", async () => {
  await using rig = new Rig(memory());
  let read = 0;
  const { open } = MemoryRouteLog.prototype;
  const spy = vi.spyOn(MemoryRouteLog.prototype, "open").mockImplementation(async function (
    this: MemoryRouteLog,
    ...args
  ) {
    const reader = await open.apply(this, args);
    const count = <T>(entries: readonly T[]) => {
      read += entries.length;
      return entries;
    };
    return { ...reader, read: (room) => reader.read(room).then(count) };
  });
  onTestFinished(() => spy.mockRestore());
  const bus = rig.bus();
  const tail = await bus.tail();
  await publishSteps(bus, keysNamed(200), 100);
  await tail.next();
  await vi.advanceTimersByTimeAsync(50);
  expect(read).toBeLessThan(8300);
  let seen = 1;
  for await (const _ of tail) if (++seen === 20_000) break;
  expect(read).toBe(20_000);
});

it("counts the events behind a stuck key in memory, in its queue and on their way there", async () => {
  await using rig = new Rig(memory());
  const define = (bus: Bus) =>
    bus.group("g", { retry: { delay: 3_600_000 } }).on(Keyed, () => Promise.reject(new Error("no")));
  const bus = await rig.instance(define);
  const untilBehind = async (count: number) => {
    const behind = async () => (await bus.stats()).groups[0]?.reports[0]?.stuck[0]?.behind;
    for (let seconds = 0; seconds < 10 && (await behind()) !== count; seconds++)
      await vi.advanceTimersByTimeAsync(1000);
    expect(await behind()).toBe(count);
  };
  await publishSteps(bus, ["a"], 3);
  await untilBehind(2);
  await publishSteps(bus, ["a"], 5000);
  await untilBehind(5002);
  await publishSteps(bus, ["a"], 1);
  await untilBehind(5003);
});

it("reports a handler that does not end, and the longest stuck of many keys", async () => {
  vi.useRealTimers().useFakeTimers();
  const handle = ({ key }: { key: string }) =>
    key === "hung" ? new Promise(() => {}) : Promise.reject(new Error("no"));
  const options = { retry: { delay: 3_600_000 }, breaker: false };
  const bus = await new Rig(memory()).instance((bus) => bus.group("g", options).on(Keyed, handle));
  await publishSteps(bus, ["hung"], 2);
  await vi.advanceTimersByTimeAsync(1000);
  await publishSteps(bus, keysNamed(30), 1);
  await vi.advanceTimersByTimeAsync(1000);
  const report = async () => (await bus.stats()).groups[0]?.reports[0];
  expect(await report()).toMatchObject({ stuckCount: 30, stuck: { length: 20 } });
  await vi.advanceTimersByTimeAsync(9000);
  expect(await report()).toMatchObject({ stuckCount: 31, stuck: { 0: { key: "hung", state: "running", behind: 1 } } });
  await Promise.all([bus.stop({ timeout: 0 }), vi.advanceTimersByTimeAsync(5000)]);
});
