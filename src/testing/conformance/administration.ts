import assert from "node:assert/strict";
import { type Bus, defineEvent, PermanentError } from "../../index.ts";
import { sleep } from "../../support/time.ts";
import { History } from "./history.ts";
import {
  ascending,
  type Cases,
  Keyed,
  keysNamed,
  Loose,
  Price,
  publishSteps,
  type Rig,
  range,
  type Step,
  statsOf,
  until,
  untilBalanced,
  untilCount,
  untilDead,
  untilSettled,
} from "./rig.ts";

const Added = defineEvent<Step>("added");

async function keepsAtMost(rig: Rig, count: number): Promise<boolean> {
  const probe = rig.bus();
  probe.group("probe", { from: "beginning" }).on("*", () => {});
  await probe.setup();
  const { backlog } = await statsOf(probe, "probe");
  await probe.deleteGroup("probe");
  await probe.stop();
  // The probe's own backlog holds the deletion up, so leave it a gap.
  if (backlog > count) await sleep(700);
  return backlog <= count;
}

export const administration: Cases = {
  async "stats count each group's backlog and live instances"(rig) {
    const define = (bus: Bus): unknown => bus.group("g").on(Keyed, () => {});
    const buses = await Promise.all([rig.instance(define), rig.instance(define)]);
    const observer = rig.bus();
    await until(async () => (await statsOf(observer, "g")).instances === 2);
    await publishSteps(observer, keysNamed(10), 2);
    await until(() => buses.reduce((sum, bus) => sum + (bus.health().groups[0]?.handled ?? 0), 0) === 20);
    await Promise.all(buses.map((bus) => bus.stop()));
    await Promise.all([publishSteps(observer, keysNamed(10), 3), publishSteps(observer, keysNamed(10), 1, Loose)]);
    await observer.publish(Added, { key: "", n: 1 }, { key: "k1" });
    await until(async () => (await statsOf(observer, "g")).backlog === 30);
    const groups = (await observer.stats()).groups.map(({ at: _, age: __, stuckAge: ___, ...counts }) => counts);
    assert.deepEqual(groups, [
      {
        name: "g",
        backlog: 30,
        dead: 0,
        parked: { keys: 0, events: 0 },
        instances: 0,
        bindings: ["step.keyed"],
        reports: [],
      },
    ]);
  },

  async "a rolling deploy gives the work to the instances that know every type"(rig) {
    const seen = new Set<string>();
    const old = (bus: Bus): unknown => bus.group("g").on(Keyed, (step) => seen.add(`keyed ${step.key}`));
    const renewed = (bus: Bus): unknown =>
      bus
        .group("g")
        .on(Keyed, (step) => seen.add(`keyed ${step.key}`))
        .on(Added, (step) => seen.add(`added ${step.key}`));
    const publisher = rig.bus();
    const publishMix = (round: number): Promise<unknown> =>
      Promise.all(
        range(20).flatMap((index) => [
          publisher.publish(Keyed, { key: `${round}.${index}`, n: 1 }),
          publisher.publish(Added, { key: `${round}.${index}`, n: 1 }, index % 2 ? { key: index } : {}),
        ]),
      );
    let oldBus = await rig.instance(old);
    const newBus = await rig.instance(renewed);
    await publishMix(1);
    await oldBus.stop();
    oldBus = await rig.instance(old);
    await publishMix(2);
    await untilCount(80, () => seen.size);
    // With only the old one left, new types wait.
    await newBus.stop();
    await publishMix(3);
    await untilCount(100, () => seen.size);
    await rig.instance(renewed);
    await untilCount(120, () => seen.size);
    assert.equal((await statsOf(oldBus, "g")).dead, 0);
  },

  async "a newer shape that an old instance cannot read is kept, for its successor to replay"(rig) {
    const seen: unknown[] = [];
    const old = await rig.consumer(Price, {}, (price) => seen.push(price));
    for (const price of [{ cents: 100 }, 2]) await old.publish(defineEvent("price"), price, { key: "k" });
    await untilDead(old, "g", 1);
    await old.stop();
    const successor = await rig.consumer("price", {}, (price) => seen.push(price));
    assert.equal(await successor.deadLetters("g").replay("all"), 1);
    await until(() => seen.length === 2);
    assert.deepEqual(seen, [{ cents: 100 }, 2]);
  },

  async "a binding added by setup is collected at once, though old instances are reading"(rig) {
    const seen: number[] = [];
    const define = (bus: Bus): unknown =>
      bus
        .group("g")
        .on(Keyed, () => {})
        .on(Added, (step) => seen.push(step.n));
    let markers = 0;
    await rig.consumer(Keyed, {}, () => markers++);
    const next = rig.bus();
    define(next);
    await next.setup();
    await Promise.all(range(20).map((n) => next.publish(Added, { key: "", n }, n % 2 ? { key: n } : {})));
    // Once the old instance has handled these, it has read past the new type's events.
    await publishSteps(next, keysNamed(40), 1);
    await untilCount(40, () => markers);
    await next.start();
    await untilCount(20, () => seen.length);
    assert.deepEqual(ascending(seen), range(20));
  },

  async "unbind stops collecting, and keeps what was collected"(rig) {
    const seen: number[] = [];
    const first = rig.bus();
    first
      .group("g")
      .on(Keyed, () => {})
      .on("wide.*", () => {});
    await first.setup();
    await first.publish(Keyed, { key: "k", n: 1 });
    await first.unbind("g", Keyed);
    await first.publish(Keyed, { key: "k", n: 2 });
    await first.send("g", Keyed, { key: "k", n: 3 });
    await until(async () => (await statsOf(first, "g")).backlog === 2);
    await assert.rejects(first.unbind("g", "wide.one"), { code: "INVALID_OPTION" });
    await assert.rejects(first.unbind("nobody", Keyed), { code: "UNKNOWN_GROUP" });
    await first.unbind("g", "wide.*");
    assert.deepEqual((await first.stats()).groups[0]?.bindings, []);
    await rig.instance((bus) => bus.group("g").on(Keyed, (step) => seen.push(step.n), { bind: false }));
    await until(() => seen.includes(3));
    assert.deepEqual(seen, [1, 3]);
  },

  async "deleteGroup removes the backlog and dead letters, and running instances say so"(rig) {
    const running = await rig.consumer("step.*", { retry: { delay: 60_000 } }, (step) => {
      throw step.n === 1 ? new PermanentError("dead") : new Error("later");
    });
    const admin = rig.bus();
    await publishSteps(admin, ["k"], 3);
    await untilDead(admin, "g", 1);
    await admin.deleteGroup("g");
    await until(() => !running.health().ok);
    await assert.rejects(admin.send("g", Keyed, { key: "k", n: 0 }), { code: "UNKNOWN_GROUP" });
    await assert.rejects(admin.deleteGroup("g"), { code: "UNKNOWN_GROUP" });
    await running.stop();
    assert.deepEqual((await admin.stats()).groups, []);
    const seen: number[] = [];
    await rig.consumer(Keyed, {}, (step) => seen.push(step.n));
    await admin.publish(Keyed, { key: "k", n: 9 });
    await until(() => seen.length > 0);
    assert.deepEqual([seen, (await statsOf(admin, "g")).dead], [[9], 0]);
  },

  async "deleteGroup removes the events that were sent to the group with a delay"(rig) {
    const admin = rig.bus({ partitions: 1 });
    admin.group("g").on(Keyed, () => {});
    await admin.setup();
    const delay = 3000;
    for (const n of [1, 2]) await admin.send("g", Keyed, { key: "k", n }, { delay });
    const dueAt = performance.now() + delay;
    await admin.deleteGroup("g");
    const seen: number[] = [];
    await rig.consumer(Keyed, {}, (step) => seen.push(step.n));
    await admin.send("g", Keyed, { key: "k", n: 3 }, { delay: Math.max(0, dueAt - performance.now()) + 300 });
    await until(() => seen.includes(3));
    assert.deepEqual(seen, [3]);
  },

  async "safe options may change under a backlog, and unsafe ones are refused"(rig) {
    const history = new History();
    const first = rig.bus({ partitions: 4 });
    first.group("g", { concurrency: 1 }).on(Keyed, () => {});
    await first.setup();
    await publishSteps(first, keysNamed(20), 3);
    await assert.rejects(rig.bus({ partitions: 8 }).start(), {
      code: "CONFLICT",
      message: /partitions: 4.*8.*new namespace/,
    });
    await assert.rejects(rig.bus({ partitions: 8 }).publish(Keyed, { key: "k0", n: 0 }), { code: "CONFLICT" });
    const unordered = rig.consumer(Keyed, { ordered: false }, () => {});
    await assert.rejects(unordered, { code: "CONFLICT", message: /ordered: true.*ordered: false.*deleteGroup/ });
    const options = { concurrency: 9, retry: { attempts: 1 }, fallback: (step: unknown) => history.run(step as Step) };
    const second = await rig.consumer(Keyed, options, () => Promise.reject(new Error("no")));
    await until(() => history.count >= 60);
    history.assertExact(keysNamed(20), 3);
    assert.deepEqual(second.health().groups[0]?.partitions, range(4));
  },

  async "ten instances start at once on an empty broker, and ten more under load"(rig) {
    const history = new History();
    const keys = keysNamed(40);
    const join = (): Promise<Bus> => rig.consumer(Keyed, {}, (step) => history.run(step, () => sleep(2)));
    const first = await Promise.all(range(10).map(join));
    const [second] = await Promise.all([Promise.all(range(10).map(join)), publishSteps(rig.bus(), keys, 20)]);
    await until(() => history.count >= 800);
    await untilBalanced([...first, ...second]);
    await untilSettled(first[0] as Bus, "g");
    history.assertExact(keys, 20);
    await until(async () => (await statsOf(first[0] as Bus, "g")).instances === 20);
    assert.deepEqual(rig.errors, []);
  },
};

/** For brokers that keep events after they are settled. */
export const retention: Cases = {
  async "a new group can start from the beginning"(rig) {
    const history = new History();
    const publisher = rig.bus();
    await Promise.all([publishSteps(publisher, keysNamed(5), 4), publishSteps(publisher, ["loose"], 1, Loose)]);
    await rig.consumer("step.*", { from: "beginning" }, (step) => history.run(step));
    await until(() => history.count === 21);
    history.assertExact(keysNamed(5), 4);
  },

  async "connecting lengthens retention and never shortens it, and setRetention does both"(rig) {
    const week = 7 * 86_400_000;
    const connect = (retention?: number): Promise<number> => rig.bus({ retention }).retention();
    const kept = [];
    for (const wish of [undefined, 1000, week + 1, Infinity, week, undefined]) kept.push(await connect(wish));
    assert.deepEqual(kept, [week, week, week + 1, Infinity, Infinity, Infinity]);
    assert.equal(rig.errors.length, 2);
    assert.match(String(rig.errors[1]), /keeps retention: Infinity, though this bus asks for 604800000/);
    await assert.rejects(rig.bus().setRetention(-1), { code: "INVALID_OPTION" });
    for (const retention of [1000, Infinity]) {
      await rig.bus().setRetention(retention);
      assert.equal(await connect(), retention);
    }
  },

  async "of buses that connect together, the longest retention holds"(rig) {
    await Promise.all([1000, 2000, 9000, 3000, 0].map((retention) => rig.bus({ retention }).setup()));
    assert.equal(await rig.bus().retention(), 9000);
  },

  async "retention deletes what is settled, and never a backlog"(rig) {
    const history = new History();
    const keys = keysNamed(10);
    const [leader, offline] = [rig.bus({ retention: 0 }), rig.bus()];
    leader.group("fast").on("step.*", () => {});
    await leader.setup();
    // Only "fast" needs this one, so its going shows that a deletion has run and passed over the backlog.
    await leader.publish(Keyed, { key: "k0", n: 0 });
    offline.group("slow").on("step.*", (step) => history.run(step as Step));
    await offline.setup();
    await Promise.all([publishSteps(leader, keys, 5), publishSteps(leader, ["loose"], 1, Loose)]);
    await leader.start();
    await untilSettled(leader, "fast");
    await until(() => keepsAtMost(rig, 51));
    await offline.start();
    await untilCount(51, () => history.count);
    history.assertExact(keys, 5);
    await until(() => keepsAtMost(rig, 0));
  },

  async "a group that hears none of the traffic does not hold retention back"(rig) {
    const bus = await rig.instance((bus) => bus.group("g").on(Added, () => {}), { retention: 0, partitions: 1 });
    for (const event of [Keyed, Keyed, Loose]) await publishSteps(bus, keysNamed(100), 1, event);
    await untilSettled(bus, "g");
    await publishSteps(bus, keysNamed(10), 1);
    await until(() => keepsAtMost(rig, 0));
  },
};

/** For brokers that keep only what is not settled. */
export const noRetention: Cases = {
  async "retention and starting from the beginning are refused"(rig) {
    await assert.rejects(rig.bus({ retention: 1000 }).start(), { code: "UNSUPPORTED" });
    await assert.rejects(rig.bus().setRetention(1000), { code: "UNSUPPORTED" });
    await assert.rejects(
      rig.consumer("*", { from: "beginning" }, () => {}),
      { code: "UNSUPPORTED" },
    );
  },
};
