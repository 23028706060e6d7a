import { describe, expect, it, vi } from "vitest";
import type { Context, GroupOptions } from "../../src/index.ts";
import { Line } from "./faulty-broker.ts";
import {
  fail,
  forever,
  Keyed,
  keysNamed,
  Loose,
  newBus,
  publishSteps,
  range,
  refuses,
  started,
  statsOf,
  statusOf,
  tick,
  useRig,
  wait,
  watch,
} from "./rig.ts";

useRig();

const step = { key: "a", n: 1 };

function defined(handler: (ctx: Context) => unknown = () => {}, options?: GroupOptions, bus = newBus()) {
  return { bus, group: bus.group("g", options).on(Keyed, (_, ctx) => handler(ctx)) };
}

describe("start", () => {
  it("may be called twice, and then the groups and handlers are fixed", async () => {
    const { bus, group } = defined();
    await refuses(() => group.on(Keyed.type, () => {}), "INVALID_STATE", /already/);
    await refuses(() => bus.group("g"), "INVALID_STATE", /already/);
    await Promise.all([bus.start(), bus.start()]);
    expect(await statsOf(bus, "g")).toMatchObject({ instances: 1 });
    await refuses(() => group.on(Loose, () => {}), "INVALID_STATE", /before start/);
    await refuses(() => bus.group("late"), "INVALID_STATE", /before start/);
  });

  it("fails with the cause, and works at the next call", async () => {
    const transport = new Line();
    const { bus } = defined(undefined, {}, newBus({ transport }));
    transport.cut();
    await refuses(() => bus.start(), "UNAVAILABLE", /line is down/);
    expect(bus.health().ok).toBe(false);
    transport.mend();
    await bus.start();
    await bus.publish(Keyed, step);
    await tick();
    expect(statusOf(bus).handled).toBe(1);
  });

  it("refuses a group with no handler, which can then be given one", async () => {
    const bus = newBus();
    const group = bus.group("g");
    await refuses(() => bus.start(), "INVALID_STATE", /no handler/);
    group.on(Keyed, () => {});
    await bus.start();
    expect(bus.health().ok).toBe(true);
  });

  it("creates afresh a group that was deleted before it", async () => {
    const { bus } = defined();
    await bus.setup();
    await bus.publish(Keyed, step);
    await bus.deleteGroup("g");
    await bus.start();
    await bus.publish(Keyed, step);
    await tick();
    expect(statusOf(bus)).toMatchObject({ state: "consuming", handled: 1 });
  });
});

describe("stop", () => {
  it("may be called twice, or by `await using`, and later calls reject", async () => {
    const { bus, group } = defined();
    await bus.start();
    await Promise.all([bus[Symbol.asyncDispose](), bus.stop()]);
    await bus.stop();
    const calls = [
      () => bus.publish(Keyed, step),
      () => bus.send("g", Keyed, step),
      () => bus.start(),
      () => bus.setup(),
      () => bus.stats(),
      () => bus.group("h"),
      () => bus.deadLetters("g").list(),
      () => group.resume(),
    ];
    for (const call of calls) await refuses(call, "BUS_STOPPED");
  });

  it("leaves no instance and no timer behind, at whatever moment of start it comes", async () => {
    for (const jobs of range(120)) {
      const { bus } = defined();
      const starting = bus.start();
      for (const _ of range(jobs * 2)) await null;
      await bus.stop();
      await starting;
      await tick();
      expect(vi.getTimerCount(), `after ${jobs * 2} promise jobs`).toBe(0);
    }
    expect(await statsOf(newBus(), "g")).toMatchObject({ instances: 0 });
  });

  it("lets a running handler finish and publish, and starts no other", async () => {
    const { bus } = defined((ctx) => wait(15_000).then(() => ctx.publish(Loose, step)));
    const audit = await started((bus) => bus.group("audit").on(Loose, () => {}));
    await bus.start();
    await publishSteps(bus, ["a"], 3);
    await tick();
    const stopped = watch(bus.stop());
    await tick(14_999);
    expect(stopped.done).toBe(false);
    await tick(2);
    expect(stopped).toEqual({ done: true });
    expect(statusOf(audit).handled).toBe(1);
    expect(await statsOf(audit, "g")).toEqual({ backlog: 2, dead: 0, instances: 0 });
  });

  it.each([
    [undefined, 20_000],
    [300, 300],
  ])("with timeout %s aborts a hung handler after %i ms, and ends within 5 s more", async (timeout, ms) => {
    const calls: Context[] = [];
    const { bus } = defined((ctx) => calls.push(ctx) && forever());
    await bus.start();
    await bus.publish(Keyed, step);
    await tick();
    const stopped = watch(bus.stop({ timeout }));
    await tick(ms - 1);
    expect(calls[0].signal.aborted).toBe(false);
    await tick(1);
    expect(calls[0].signal.reason.code).toBe("BUS_STOPPED");
    await tick(5000);
    expect(stopped).toEqual({ done: true });
    expect(vi.getTimerCount()).toBe(0);
    await defined((ctx) => calls.push(ctx)).bus.start();
    await tick();
    expect(calls.map(({ attempt }) => attempt)).toEqual([1, 1]);
  });

  it("flushes publishes that nobody awaited", async () => {
    const { bus } = defined();
    await bus.start();
    const publisher = newBus();
    for (const n of range(5)) void publisher.publish(Keyed, { key: "a", n });
    await publisher.stop();
    await tick();
    expect(statusOf(bus).handled).toBe(5);
  });
});

describe.each([false, true])("pause (broadcast: %s)", (broadcast) => {
  it("resolves when running handlers are done, and keeps the rest for resume", async () => {
    const seen: unknown[] = [];
    const { bus, group } = defined(({ data }) => wait(100).then(() => seen.push(data)), { broadcast });
    await bus.start();
    await publishSteps(bus, ["a"], 3);
    await tick();
    const paused = watch(group.pause());
    await tick(99);
    expect(paused.done).toBe(false);
    await tick(1000);
    expect([paused.done, seen.length]).toEqual([true, 1]);
    await group.resume();
    await tick(1000);
    expect(seen).toEqual([1, 2, 3].map((n) => ({ key: "a", n })));
  });

  it("holds from before start", async () => {
    const { bus, group } = defined(undefined, { broadcast });
    await group.pause();
    await bus.start();
    await bus.publish(Keyed, step);
    await tick(1000);
    expect(statusOf(bus)).toMatchObject({ state: "paused", handled: 0 });
    await group.resume();
    await tick();
    expect(statusOf(bus)).toMatchObject({ state: "consuming", handled: 1 });
  });

  it("may be resumed under load before it has resolved", async () => {
    const { bus, group } = defined(() => wait(100), { broadcast });
    await bus.start();
    await publishSteps(bus, ["a"], 50);
    await tick(10);
    const paused = watch(group.pause());
    await tick(10);
    const resumed = watch(group.resume());
    await tick(200);
    expect([paused, resumed]).toEqual([{ done: true }, { done: true }]);
    await tick(5000);
    expect(statusOf(bus).handled).toBe(50);
  });
});

describe("resume in an outage", () => {
  async function resumedWhileCutOff() {
    const transport = new Line();
    const { bus, group } = defined(undefined, {}, newBus({ transport }));
    await bus.start();
    await group.pause();
    await bus.publish(Keyed, step);
    transport.cut();
    await group.resume();
    await tick(20_000);
    return { bus, transport };
  }

  it("takes effect once the broker is back", async () => {
    const { bus, transport } = await resumedWhileCutOff();
    expect(bus.health().problems).toContainEqual(expect.stringMatching(/"g".*line is down/));
    transport.mend();
    await tick(1000);
    expect(bus.health()).toMatchObject({ ok: true, groups: [{ state: "consuming", handled: 1 }] });
  });

  it("stops trying at a stop", async () => {
    const { bus } = await resumedWhileCutOff();
    await bus.stop();
    await tick();
    expect(vi.getTimerCount()).toBe(0);
  });
});

describe("health and stats", () => {
  it("health says whether the instance consumes, and why not", async () => {
    const transport = new Line();
    const { bus, group } = defined(undefined, {}, newBus({ transport }));
    const why = () => (bus.health().ok ? "ok" : bus.health().problems.join(" "));
    expect(why()).toMatch(/Not yet connected.*has not started/);
    await bus.start();
    expect(why()).toBe("ok");
    transport.cut();
    await tick(20_000);
    expect(why()).toMatch(/line is down/);
    transport.mend();
    await tick(2000);
    expect(why()).toBe("ok");
    expect(statusOf(bus).partitions).toEqual(range(16));
    await group.pause();
    expect(why()).toMatch(/"g".*paused/);
    await bus.stop();
    expect(why()).toMatch(/stopped/);
  });

  it("stats counts what runs or waits for a retry as backlog, for any bus of the namespace", async () => {
    const { bus } = defined(({ key }) => (key === "k0" ? forever() : key === "k1" && fail()));
    await bus.start();
    await publishSteps(bus, keysNamed(3), 2);
    await tick(500);
    const group = {
      name: "g",
      backlog: 4,
      at: expect.any(String),
      age: 500,
      stuckAge: 500,
      dead: 0,
      parked: { keys: 0, events: 0 },
      instances: 1,
      bindings: [Keyed.type],
      reports: [expect.anything()],
    };
    expect((await bus.stats()).groups).toMatchObject([{ ...group, local: { running: 1, waiting: 1, handled: 2 } }]);
    expect(await newBus().stats()).toEqual({ groups: [group] });
    expect(await newBus({ namespace: "other" }).stats()).toEqual({ groups: [] });
  });
});
