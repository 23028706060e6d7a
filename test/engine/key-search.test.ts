import { expect, it } from "vitest";
import { memory, PermanentError } from "../../src/index.ts";
import {
  Keyed,
  keysNamed,
  Loose,
  latch,
  publishSteps,
  Rig,
  until,
  untilDead,
  untilParked,
} from "../../src/testing/conformance/rig.ts";
import { memoryStore } from "../../src/testing/index.ts";

const fail = () => Promise.reject(new Error("down"));

it("counts a key's events in each group's backlog, by the group's own bindings", async () => {
  await using rig = new Rig(memory());
  const bus = rig.bus();
  bus.group("all").on("*", () => {});
  bus.group("keyed").on(Keyed, () => {});
  bus.group("other").on("other", () => {});
  bus.group("unordered", { ordered: false }).on(Keyed, () => {});
  await bus.setup();
  await publishSteps(bus, [...keysNamed(200), "7"], 30);
  await bus.publish(Loose, { key: "k1", n: 1 }, { key: 7 });
  expect(
    (await bus.findKey(7)).map(({ group, state, waiting, isComplete }) => [group, state, waiting, isComplete]),
  ).toEqual([
    ["all", "waiting", 31, true],
    ["keyed", "waiting", 30, true],
    ["other", "idle", 0, true],
    ["unordered", "idle", 0, false],
  ]);
  expect(await bus.findKey("k1")).toMatchObject([{ waiting: 30 }, { waiting: 30 }, {}, {}]);
  await expect(bus.findKey("")).rejects.toMatchObject({ code: "INVALID_KEY" });
});

it("finds retrying keys past the 20 that are reported, and says so when an instance holds too many to tell", async () => {
  await using rig = new Rig(memory());
  const bus = await rig.consumer(Keyed, { retry: { delay: 3_600_000 } }, ({ key }) =>
    key.startsWith("k") ? fail() : 0,
  );
  const keys = keysNamed(520);
  // Partitions are read in any order, so the keys that are searched for fail at known places.
  for (const [from, to] of [
    [0, 20],
    [20, 101],
    [101, 519],
    [519, 520],
  ]) {
    // Successes in between keep the breaker closed.
    for (const key of keys.slice(from, to)) await publishSteps(bus, [key, "fine"], 1);
    await until(() => bus.health().groups[0]?.waiting === to);
  }
  const found = await Promise.all([0, 100, 519].map(async (index) => (await bus.findKey(`k${index}`))[0]));
  expect(found.map(({ state, stuck }) => [state, stuck?.error])).toEqual([
    ["retrying", "down"],
    ["retrying", undefined],
    ["unknown", undefined],
  ]);
  expect((await bus.stats()).groups[0]?.reports[0]).not.toHaveProperty("inHand");
});

it("calls a key parked until an instance has read its replay, and lists only the first of many letters", async () => {
  await using rig = new Rig(memory());
  const refuse = () => Promise.reject(new PermanentError("no"));
  const bus = await rig.instance((bus) => {
    bus.group("g").on(Keyed, refuse);
    bus.group("h", { parkKeys: false }).on(Keyed, refuse);
  });
  await publishSteps(bus, ["k"], 25);
  await Promise.all([untilParked(bus, "g", { keys: 1, events: 24 }), untilDead(bus, "h", 25)]);
  await bus.stop();
  const tool = rig.bus();
  await tool.deadLetters("g").drop("all");
  const [g, h] = await tool.findKey("k");
  expect([g.state, g.waiting, g.dead]).toEqual(["parked", 24, 0]);
  expect([h.state, h.dead, h.letters.length]).toEqual(["idle", 25, 20]);
});

it("calls a key running while an instance that is stopping finishes it", async () => {
  await using rig = new Rig(memory());
  const done = latch();
  const leaving = await rig.instance((bus) => bus.group("g").on(Keyed, () => done.opened), { partitions: 1 });
  await publishSteps(leaving, ["k"], 3);
  await until(() => leaving.health().groups[0]?.running);
  const next = await rig.consumer(Keyed, {}, () => {});
  void leaving.stop();
  await until(() => next.health().groups[0]?.partitions.length);
  const [found] = await next.findKey("k");
  expect([found.state, found.waiting, found.instance]).toEqual(["running", 2, undefined]);
  done.open();
  await expect.poll(() => next.findKey("k")).toMatchObject([{ state: "idle" }]);
});

it("gives the key's state in each saga", async () => {
  await using rig = new Rig(memory());
  const define = (bus) =>
    bus.saga("checkout").on(Keyed, ({ n }, ctx) => {
      ctx.state = { n };
    });
  const bus = await rig.instance(define, { store: memoryStore() });
  await publishSteps(bus, ["k"], 2);
  await expect
    .poll(() => bus.findKey("k"))
    .toMatchObject([{ group: "checkout", saga: { state: { n: 2 }, timers: [] } }]);
  expect((await bus.findKey("other"))[0]).not.toHaveProperty("saga");
});
