import { setTimeout as sleep, setImmediate as turn } from "node:timers/promises";
import { expect, it, onTestFinished } from "vitest";
import { createBus, defineEvent, memory, type ScheduleOptions } from "../../src/index.ts";
import { range } from "../../src/testing/conformance/rig.ts";
import { createTestBus, memoryStore } from "../../src/testing/index.ts";
import { VirtualClock } from "../../src/testing/virtual-clock.ts";

const HOUR = 3_600_000;
const DAY = 24 * HOUR;
const Tick = defineEvent<string>("tick");
const short = (due: Date) => due.toISOString().slice(5, 16);

function testBus(now: string) {
  const bus = createTestBus({ now: Date.parse(now) });
  onTestFinished(() => bus.stop());
  return bus;
}

it.each([
  ["a time that spring skips", "30 2 * * *", "2026-03-28T00:00Z", 3 * DAY, "03-28T01:30 03-29T01:00 03-30T00:30"],
  ["a time that autumn repeats", "30 2 * * *", "2026-10-24T00:00Z", 3 * DAY, "10-24T00:30 10-25T00:30 10-26T01:30"],
  ["hours through autumn's", "0 * * * *", "2026-10-24T23:30Z", 3 * HOUR, "10-25T00:00 10-25T01:00 10-25T02:00"],
  ["a list that spring skips", "0 2,14 * * *", "2026-03-28T23:00Z", DAY, "03-29T01:00 03-29T12:00"],
  ["a list that autumn repeats", "0 2,14 * * *", "2026-10-24T23:00Z", DAY, "10-25T00:00 10-25T13:00"],
  ["a range that autumn repeats", "30 1-3 * * *", "2026-10-24T23:00Z", DAY, "10-24T23:30 10-25T00:30 10-25T02:30"],
  ["seconds", "*/30 * * * * *", "2026-01-01T00:00Z", 60_000, "01-01T00:00 01-01T00:01"],
])("ticks once for %s", async (_, cron, now, ms, expected) => {
  const bus = testBus(now);
  bus.schedule("s", { cron, timezone: "Europe/Berlin" }, Tick, short);
  await bus.start();
  await bus.clock.advance(ms);
  expect(bus.published(Tick).map(({ data }) => data)).toEqual(expected.split(" "));
});

it("goes on past a dead letter, shows its ticks, and ends", async () => {
  const bus = testBus("2026-01-01T00:00Z");
  bus.group("g", { retry: { attempts: 1 }, breaker: false }).on(Tick, () => Promise.reject(new Error("no")));
  await bus.start();
  bus.schedule("nightly", { cron: "0 3 * * *" }, Tick, short);
  await bus.clock.advance(2 * DAY);
  const [last, next] = ["2026-01-02T03:00:00.000Z", "2026-01-03T03:00:00.000Z"];
  expect(await bus.schedules()).toEqual([{ name: "nightly", cron: "0 3 * * *", timezone: "UTC", last, next }]);
  expect([await bus.unschedule("nightly"), await bus.unschedule("nightly")]).toEqual([true, false]);
  await bus.clock.advance(9 * DAY);
  expect(bus.deadLettered().map(({ id }) => id)).toEqual(["nightly@2026-01-01T03:00:00.000Z", `nightly@${last}`]);
});

it("keeps a tick whose data fails, and is unhealthy meanwhile", async () => {
  const bus = testBus("2026-01-01T00:59Z");
  let isBroken = true;
  bus.schedule("s", { cron: "@hourly" }, Tick, (due) => (isBroken ? Promise.reject(new Error("no")) : short(due)));
  await bus.start();
  await bus.clock.advance(65_000);
  expect(bus.health().problems).toEqual([expect.stringMatching(/Schedule "s" cannot publish.*no/)]);
  isBroken = false;
  await bus.clock.advance(1000);
  expect([bus.published(Tick).map(({ data }) => data), bus.health().ok]).toEqual([["01-01T01:00"], true]);
});

it("has the test's clock wait for data that takes real time, or its own", async () => {
  const bus = testBus("2026-01-01T00:00Z");
  bus.schedule("s", { cron: "@hourly" }, Tick, async (due) => {
    await sleep(5);
    await bus.clock.sleep(1000);
    return sleep(5, short(due));
  });
  await bus.start();
  await bus.clock.advance(2 * HOUR + 1000);
  expect(bus.published(Tick).map(({ data }) => data)).toEqual(["01-01T01:00", "01-01T02:00"]);
});

/** Buses that come and go on one store, from the start of 1970. Their own clocks are a day ahead of it. */
async function deployment() {
  const clock = new VirtualClock(0);
  const ahead = { now: () => clock.now() + DAY, elapsed: () => clock.elapsed(), after: clock.after.bind(clock) };
  const shared = { transport: memory({ clock }), store: memoryStore({ clock }), clock: ahead };
  const heard: string[] = [];
  const advance = async (ms: number) => {
    const limit = clock.elapsed() + ms;
    do for (const _ of range(5)) await turn();
    while (clock.step(limit));
  };
  const start = async (options?: ScheduleOptions) => {
    const bus = createBus(shared);
    onTestFinished(() => bus.stop());
    if (options) bus.schedule("s", options, Tick, short);
    else bus.group("g").on(Tick, (tick) => heard.push(tick.slice(-5)));
    await bus.start();
    return bus;
  };
  await start();
  return { heard, advance, start };
}

it.each([
  [undefined, "01:00 04:00 05:00"],
  ["skip", "01:00 05:00"],
  ["all", "01:00 02:00 03:00 04:00 05:00"],
] as const)("makes up for downtime with missed: %s", async (missed, expected) => {
  const { heard, advance, start } = await deployment();
  const first = await start({ cron: "0 * * * *", missed });
  await advance(HOUR);
  await first.stop();
  await advance(3 * HOUR + 10_000);
  await Promise.all(range(2).map(() => start({ cron: "0 * * * *", missed })));
  await advance(HOUR);
  expect(heard).toEqual(expected.split(" "));
});

it("finds the latest of a year of missed seconds", async () => {
  const { heard, advance, start } = await deployment();
  await (await start({ cron: "* * 3 * * *" })).stop();
  await advance(365 * DAY);
  await start({ cron: "* * 3 * * *" });
  await advance(0);
  expect(heard).toEqual(["03:59"]);
});

it("has old copies follow a deploy's expression, and its unschedule", async () => {
  const { heard, advance, start } = await deployment();
  await start({ cron: "0 * * * *" });
  await advance(HOUR);
  const deployed = await start({ cron: "30 * * * *" });
  await advance(HOUR);
  await deployed.stop();
  await advance(HOUR);
  await (await start({ cron: "30 * * * *" })).unschedule("s");
  await advance(DAY);
  expect(heard).toEqual(["01:00", "01:30", "02:30"]);
});

it.each([
  [{ cron: "61 * * * *" }, /cannot run at "61/],
  [{ cron: "2030-01-01T00:00:00" }, /five fields/],
  [{ cron: "0 0 30 2 *" }, /no such time comes/],
  [{ cron: "* * * * *", timezone: "Mars/Olympus" }, /Mars\/Olympus/],
  [{ cron: "* * * * *", missed: "some" }, /"missed" of schedule/],
  [{}, /"cron" of schedule/],
])("refuses %j at once", (options, message) => {
  expect(() => testBus("2026-01-01").schedule("s", options as ScheduleOptions, Tick, short)).toThrow(message);
});

it("needs a store", () => {
  expect(() => createBus({ transport: memory() }).schedule("s", { cron: "@daily" }, Tick, short)).toThrow(
    "schedule() needs a store",
  );
});
