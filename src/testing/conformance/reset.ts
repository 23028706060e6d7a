import assert from "node:assert/strict";
import { type Bus, PermanentError } from "../../index.ts";
import { endsWithin, sleep } from "../../support/time.ts";
import { History } from "./history.ts";
import {
  ascending,
  type Cases,
  Keyed,
  keysNamed,
  Loose,
  latch,
  publishSteps,
  range,
  type Step,
  statsOf,
  until,
  untilBalanced,
  untilCount,
  untilDead,
  untilParked,
  untilSettled,
} from "./rig.ts";

const SMALL = { partitions: 2 };
const NONE_PARKED = { keys: 0, events: 0 };

async function publishAll(bus: Bus, event: typeof Keyed, key: string, numbers: readonly number[]): Promise<void> {
  await Promise.all(numbers.map((n) => bus.publish(event, { key, n })));
}

/** A time that is after what was published before, and before what is published next, on a broker whose clock is right. */
async function aMomentBetween(): Promise<Date> {
  await sleep(300);
  const moment = new Date();
  await sleep(300);
  return moment;
}

export const resetToNow: Cases = {
  async "a reset to now skips the backlog of a group that is not running, and says how much first"(rig) {
    const seen: number[] = [];
    const bus = rig.bus(SMALL);
    bus.group("g").on("step.*", (step) => seen.push((step as Step).n));
    bus.group("other").on("step.*", () => {});
    await bus.setup();
    await Promise.all([publishAll(bus, Keyed, "a", [1, 2, 3]), publishAll(bus, Loose, "a", [4, 5])]);
    const summary = { repeat: 0, skip: 5, parked: NONE_PARKED, dead: 0 };
    assert.deepEqual(await bus.resetGroup("g", { from: "now", dryRun: true }), summary);
    assert.deepEqual(await bus.resetGroup("g", { from: "now" }), summary);
    assert.deepEqual([(await statsOf(bus, "g")).backlog, (await statsOf(bus, "other")).backlog], [0, 5]);
    await Promise.all([publishAll(bus, Keyed, "a", [6]), publishAll(bus, Loose, "a", [7])]);
    await bus.start();
    await untilCount(2, () => seen.length);
    await untilSettled(bus, "g");
    assert.deepEqual(ascending(seen), [6, 7]);
    await assert.rejects(bus.resetGroup("nobody", { from: "now" }), { code: "UNKNOWN_GROUP" });
  },

  async "a reset to now frees a running group's parked and failing keys, and keeps its dead letters"(rig) {
    const seen: string[] = [];
    let isBroken = true;
    const handle = ({ key, n }: Step): void => {
      if (isBroken && n === 1) throw key === "parked" ? new PermanentError("no") : new Error("not yet");
      seen.push(`${key} ${n}`);
    };
    const define = (bus: Bus): unknown => bus.group("g", { retry: { delay: 60_000 } }).on(Keyed, handle);
    await untilBalanced([await rig.instance(define, SMALL), await rig.instance(define, SMALL)], SMALL.partitions);
    const admin = rig.bus();
    await publishSteps(admin, ["parked", "failing"], 3);
    await untilParked(admin, "g", { keys: 1, events: 2 });
    await until(async () => (await statsOf(admin, "g")).backlog === 3);

    const summary = await admin.resetGroup("g", { from: "now" });
    assert.deepEqual(summary, { repeat: 0, skip: 5, parked: { keys: 1, events: 2 }, dead: 1 });
    isBroken = false;
    await Promise.all(["parked", "failing"].map((key) => publishAll(admin, Keyed, key, [4])));
    await untilCount(2, () => seen.length);
    await untilParked(admin, "g", NONE_PARKED);
    const letters = await admin.deadLetters("g").list();
    assert.deepEqual(
      letters.map(({ event, parked, error }) => [event.data, parked, error.message]),
      [[{ key: "parked", n: 1 }, false, "no"]],
    );
    await admin.deadLetters("g").replay("all");
    await untilCount(3, () => seen.length);
    assert.deepEqual(seen.toSorted(), ["failing 4", "parked 1", "parked 4"]);
  },

  async "a letter that is made while the group stops for a reset parks nothing afterwards"(rig) {
    const seen: number[] = [];
    const mayFail = latch();
    const handle = async ({ n }: Step): Promise<void> => {
      if (seen.push(n) > 1) return;
      await mayFail.opened;
      throw new PermanentError("no");
    };
    const bus = await rig.instance((each) => each.group("g").on(Keyed, handle), SMALL);
    await publishAll(bus, Keyed, "a", [1]);
    await untilCount(1, () => seen.length);
    const reset = bus.resetGroup("g", { from: "now" });
    await until(() => bus.health().problems.join().includes("reset"));
    mayFail.open();
    await reset;
    const letters = bus.deadLetters("g");
    assert.deepEqual(
      (await letters.list()).map(({ parked }) => parked),
      [false],
    );
    await letters.replay("all");
    await untilCount(2, () => seen.length);
  },

  async "a reset waits for a handler that has outlived its instance's partitions"(rig) {
    const log: string[] = [];
    const mayEnd = latch();
    const handle = async ({ n }: Step): Promise<void> => {
      log.push(`start ${n}`);
      if (n === 1) await mayEnd.opened;
      log.push(`end ${n}`);
    };
    const define = (bus: Bus): unknown => bus.group("g").on(Keyed, handle);
    const leaving = await rig.instance(define, { partitions: 1 });
    await publishAll(leaving, Keyed, "a", [1]);
    await untilCount(1, () => log.length);
    const next = await rig.instance(define);
    void leaving.stop({ timeout: 60_000 });
    await until(() => leaving.health().groups[0]?.partitions.length === 0);
    const reset = next.resetGroup("g", { from: "now" }).then(() => publishAll(next, Keyed, "a", [2]));
    if (await endsWithin(1000, reset)) await untilCount(3, () => log.length);
    mayEnd.open();
    await reset;
    await untilCount(4, () => log.length);
    assert.deepEqual(log, ["start 1", "end 1", "start 2", "end 2"]);
  },

  async "a broadcast group has no position to reset"(rig) {
    const bus = await rig.instance((each) => each.group("g", { broadcast: true }).on(Keyed, () => {}), SMALL);
    await assert.rejects(bus.resetGroup("g", { from: "now" }), { code: "UNSUPPORTED" });
  },

  async "stats give the age of the oldest event of a backlog"(rig) {
    const done = latch();
    const bus = await rig.instance((each) => each.group("g").on(Keyed, ({ n }) => n === 2 && done.opened), SMALL);
    const age = async (): Promise<number | undefined> => (await bus.stats()).groups[0]?.age;
    await publishAll(bus, Keyed, "a", [1]);
    await until(async () => (await age()) === 0);
    const publishedAt = performance.now();
    await publishAll(bus, Keyed, "a", [2]);
    await sleep(600);
    await publishAll(bus, Keyed, "a", [3]);
    const found = (await age()) ?? 0;
    assert.ok(found > 300 && found < performance.now() - publishedAt + 1000, `age ${found}`);
    done.open();
    await until(async () => (await age()) === 0);
  },
};

export const resetToPast: Cases = {
  async "a reset reads history again in each key's order, once the running handlers have ended"(rig) {
    const keys = keysNamed(6);
    const history = new History();
    const [isSlow, mayEnd] = [latch(), latch()];
    const work = ({ key, n }: Step): unknown => {
      if (key !== "k0" || n !== 5) return;
      isSlow.open();
      return mayEnd.opened;
    };
    const define = (bus: Bus): unknown => bus.group("g").on(Keyed, (step) => history.run(step, () => work(step)));
    const buses = [await rig.instance(define, SMALL), await rig.instance(define, SMALL)];
    await untilBalanced(buses, SMALL.partitions);
    const admin = rig.bus();
    await publishSteps(admin, keys, 5);
    await isSlow.opened;
    await until(async () => (await statsOf(admin, "g")).backlog === 1);

    const reset = admin.resetGroup("g", { from: "beginning" });
    await until(() => buses.some((bus) => !bus.health().ok));
    // Longer than a handover waits for a handler.
    await sleep(1200);
    assert.equal(history.count, 29);
    mayEnd.open();
    assert.deepEqual(await reset, { repeat: 29, skip: 0, parked: NONE_PARKED, dead: 0 });
    await Promise.all(keys.map((key) => publishAll(admin, Keyed, key, [6])));
    await untilCount(66, () => history.count);
    await untilSettled(admin, "g");
    for (const key of keys) assert.deepEqual(history.steps.get(key), [...range(5, 1), ...range(6, 1)]);
    assert.deepEqual(history.overlaps, []);
    await until(() => buses.every((bus) => bus.health().ok));
  },

  async "a reset repeats what was sent to the group, but not its retries and replays"(rig) {
    const seen: number[] = [];
    let isBroken = true;
    const bus = await rig.instance(
      (each) =>
        each.group("g", { retry: { delay: 1 } }).on("step.*", (data, { attempt }) => {
          const { n } = data as Step;
          if (isBroken && n === 1) throw new PermanentError("no");
          if (isBroken && n === 4 && attempt === 1) throw new Error("not yet");
          seen.push(n);
        }),
      SMALL,
    );
    await publishAll(bus, Keyed, "a", [1, 2]);
    await bus.send("g", Keyed, { key: "a", n: 3 });
    await publishAll(bus, Loose, "a", [4]);
    await untilParked(bus, "g", { keys: 1, events: 2 });
    await until(() => seen.includes(4));
    isBroken = false;
    await bus.deadLetters("g").replay("all");
    await untilCount(4, () => seen.length);
    await untilSettled(bus, "g");

    seen.length = 0;
    assert.equal((await bus.resetGroup("g", { from: "beginning" })).repeat, 4);
    await untilCount(4, () => seen.length);
    await untilSettled(bus, "g");
    assert.deepEqual([seen.filter((n) => n < 4), seen.length, (await statsOf(bus, "g")).dead], [[1, 2, 3], 4, 0]);
  },

  async "after a reset, the old letter of a parked key does not run behind the events that were read again"(rig) {
    const seen: number[] = [];
    let isBroken = true;
    const handle = ({ n }: Step): unknown =>
      isBroken && n === 2 ? Promise.reject(new PermanentError("no")) : seen.push(n);
    const bus = await rig.instance((each) => each.group("g").on(Keyed, handle), SMALL);
    await publishSteps(bus, ["a"], 3);
    await untilParked(bus, "g", { keys: 1, events: 1 });
    isBroken = false;
    await bus.resetGroup("g", { from: "beginning" });
    await untilCount(4, () => seen.length);
    assert.equal(await bus.deadLetters("g").replay({ parked: false }), 1);
    await untilDead(bus, "g", 1);
    assert.equal((await bus.deadLetters("g").list())[0]?.reason, "late-replay");
    assert.deepEqual(seen, [1, 1, 2, 3]);
  },

  async "a reset to a time skips what is before it, and repeats what is after it"(rig) {
    const seen = { behind: [] as number[], current: [] as number[] };
    const [behind, current] = (["behind", "current"] as const).map((name) => {
      const bus = rig.bus(SMALL);
      bus.group(name).on("step.*", (step) => seen[name].push((step as Step).n));
      return bus;
    }) as [Bus, Bus];
    await Promise.all([behind.setup(), current.start()]);
    await Promise.all([publishAll(current, Keyed, "a", [1, 2]), publishAll(current, Loose, "a", [3])]);
    const from = await aMomentBetween();
    await Promise.all([publishAll(current, Keyed, "a", [4]), publishAll(current, Loose, "a", [5])]);
    await untilSettled(current, "current");
    const age = (await current.stats()).groups.find(({ name }) => name === "behind")?.age ?? 0;
    assert.ok(age > 300 && age < 60_000, `age ${age}`);

    const move = async (group: string, options: { from: Date; dryRun?: boolean }): Promise<number[]> =>
      current.resetGroup(group, options).then(({ repeat, skip }) => [repeat, skip]);
    assert.deepEqual(await move("behind", { from: new Date(Date.now() + 5000), dryRun: true }), [0, 5]);
    assert.deepEqual(await move("current", { from: new Date(0), dryRun: true }), [5, 0]);
    assert.deepEqual(await move("behind", { from }), [0, 3]);
    assert.deepEqual(await move("current", { from }), [2, 0]);
    await behind.start();
    await untilCount(9, () => seen.behind.length + seen.current.length);
    await Promise.all([untilSettled(current, "behind"), untilSettled(current, "current")]);
    assert.deepEqual(ascending(seen.behind), [4, 5]);
    assert.deepEqual(ascending(seen.current), [1, 2, 3, 4, 4, 5, 5]);
  },

  async "a reset moves a group with ordered: false"(rig) {
    const seen: number[] = [];
    const bus = await rig.instance(
      (each) => each.group("g", { ordered: false }).on(Keyed, ({ n }) => seen.push(n)),
      SMALL,
    );
    await publishSteps(bus, keysNamed(4), 2);
    await untilSettled(bus, "g");
    assert.equal((await bus.resetGroup("g", { from: "beginning" })).repeat, 8);
    await untilCount(16, () => seen.length);
    await untilSettled(bus, "g");
    assert.equal(seen.length, 16);
  },
};

export const noResetToPast: Cases = {
  async "a reset to the past is refused"(rig) {
    const bus = await rig.instance((each) => each.group("g").on(Keyed, () => {}), SMALL);
    for (const from of ["beginning", new Date()] as const)
      await assert.rejects(bus.resetGroup("g", { from }), { code: "UNSUPPORTED" });
  },
};
