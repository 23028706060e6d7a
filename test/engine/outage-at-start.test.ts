import { expect, it } from "vitest";
import { createBus, type ErrorCode, LanebusError, memory, type Transport } from "../../src/index.ts";
import { Keyed, Rig, until } from "../../src/testing/conformance/rig.ts";
import { memoryStore } from "../../src/testing/index.ts";

function scene() {
  const broker = { fault: "UNAVAILABLE" as ErrorCode | undefined };
  const real = memory();
  const open: Transport["open"] = async (settings) => {
    if (broker.fault) throw new LanebusError(broker.fault, "No.");
    return real.open(settings);
  };
  const rig = new Rig({ ...real, open });
  const store = memoryStore();
  const bus = rig.bus({ store, tolerateOutage: true });
  return { broker, rig, store, bus, [Symbol.asyncDispose]: () => rig[Symbol.asyncDispose]() };
}

it("starts with no broker, and relays nothing until its own new group can hear it", async () => {
  await using all = scene();
  const { broker, rig, store, bus } = all;
  const heard: number[] = [];
  const group = bus.group("g", { inbox: true }).on(Keyed, ({ n }) => heard.push(n));
  const publish = (n: number) => store.transaction((tx) => bus.publish(Keyed, { key: "a", n }, { tx }));
  expect(bus.health().ready).toBe(false);
  await bus.setup();
  await bus.start();
  expect(bus.health()).toMatchObject({ ok: false, ready: true });
  expect(() => group.on("late", () => {})).toThrow("has started");
  broker.fault = undefined;
  await publish(1);
  await publish(2);
  await until(() => bus.health().ok && heard.length === 2);
  expect([heard, rig.errors]).toMatchObject([[1, 2], [{ code: "UNAVAILABLE" }]]);
  await bus.stop();
  expect(bus.health().ready).toBe(false);
});

it("keeps the ticks of a schedule that starts in the outage", async () => {
  await using all = scene();
  const { broker, bus } = all;
  const heard: number[] = [];
  bus.group("g").on(Keyed, ({ n }) => heard.push(n));
  bus.schedule("s", { cron: "* * * * * *", missed: "skip" }, Keyed, (due) => ({ key: "a", n: due.getTime() }));
  await bus.start();
  const lastTick = async () => Date.parse((await bus.schedules())[0]?.last ?? "");
  await until(lastTick);
  const tick = await lastTick();
  broker.fault = undefined;
  await until(() => heard.includes(tick));
});

it("is not ready while a broker that has come back refuses it", async () => {
  await using all = scene();
  const { broker, rig, bus } = all;
  await bus.start();
  broker.fault = "ACCESS_DENIED";
  await until(() => !bus.health().ready);
  broker.fault = undefined;
  await until(() => bus.health().ok);
  expect([bus.health().ready, rig.errors]).toMatchObject([true, [{ code: "UNAVAILABLE" }, { code: "ACCESS_DENIED" }]]);
});

it("still rejects for a fault that is no outage, and may then start again", async () => {
  await using all = scene();
  const { broker, bus } = all;
  const group = bus.group("g");
  await expect(bus.start()).rejects.toThrow("has no handler");
  group.on(Keyed, () => {});
  broker.fault = "ACCESS_DENIED";
  await expect(bus.start()).rejects.toMatchObject({ code: "ACCESS_DENIED" });
  expect(bus.health().ready).toBe(false);
  broker.fault = undefined;
  await bus.start();
  expect(bus.health()).toMatchObject({ ok: true, ready: true });
});

it("is ready whenever it is ok, as a publisher that never starts is", async () => {
  await using all = scene();
  all.broker.fault = undefined;
  await all.bus.publish(Keyed, { key: "a", n: 1 });
  expect(all.bus.health()).toMatchObject({ ok: true, ready: true });
});

it("is not ready after a start that was refused, though its setup was not", async () => {
  await using all = scene();
  const { broker, rig, bus } = all;
  broker.fault = undefined;
  await rig.instance((other) => other.group("g", { ordered: false }).on(Keyed, () => {}));
  await bus.setup();
  bus.group("g").on(Keyed, () => {});
  await expect(bus.start()).rejects.toMatchObject({ code: "CONFLICT" });
  expect(bus.health().ready).toBe(false);
});

it("leaves no timer when it is stopped in the outage", async () => {
  await using all = scene();
  const timers = () => process.getActiveResourcesInfo().filter((name) => name === "Timeout").length;
  await all.bus.start();
  const waiting = timers();
  await all.bus.stop();
  expect(timers()).toBeLessThan(waiting);
});

it("needs a store, and without the option is ready only while it is ok", async () => {
  expect(() => createBus({ transport: memory(), tolerateOutage: true })).toThrow("needs a store");
  await using all = scene();
  const bus = all.rig.bus({ store: all.store });
  await expect(bus.start()).rejects.toMatchObject({ code: "UNAVAILABLE" });
  expect(bus.health()).toMatchObject({ ok: false, ready: false });
});
