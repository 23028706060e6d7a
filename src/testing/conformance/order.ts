import assert from "node:assert/strict";
import { partitionOf } from "../../event/partition.ts";
import type { Bus, Context } from "../../index.ts";
import { sleep } from "../../support/time.ts";
import { History } from "./history.ts";
import {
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
  untilSettled,
  Versioned,
} from "./rig.ts";

export const order: Cases = {
  async "keys stay in order across instances and retries"(rig) {
    const history = new History();
    const workers = new Set<number>();
    const keys = keysNamed(60);
    const join = (index: number): Promise<Bus> =>
      rig.consumer(Keyed, { retry: { delay: 2 } }, (step, ctx) =>
        history.run(step, async () => {
          workers.add(index);
          await sleep(step.n % 3);
          if (ctx.attempt < 3 && (step.n + step.key.length) % 7 === 0) throw new Error("flaky");
        }),
      );
    const buses = await Promise.all(range(3).map(join));
    await untilBalanced(buses);
    await publishSteps(rig.bus(), keys, 15);
    await until(() => history.count >= 900);
    history.assertExact(keys, 15);
    assert.equal(workers.size, 3);
  },

  async "parallelism is the number of keys, not of partitions"(rig) {
    const gate = latch();
    const bus = await rig.instance((bus) => bus.group("g", { concurrency: 50 }).on(Keyed, () => gate.opened), {
      partitions: 1,
    });
    await publishSteps(bus, keysNamed(80), 1);
    await until(() => bus.health().groups[0]?.running === 50);
    // A round trip, behind any read that would start more.
    await bus.stats();
    assert.equal(bus.health().groups[0]?.running, 50);
    gate.open();
  },

  async "a stuck key delays only itself, and past the window only its partition"(rig) {
    const history = new History();
    let stuck = true;
    const define = (bus: Bus): unknown =>
      bus.group("g", { retry: { attempts: Infinity, delay: 200, maxDelay: 200 } }).on(Keyed, (step) =>
        history.run(step, () => {
          if (stuck && step.key === "A" && step.n === 1) throw new Error("stuck");
        }),
      );
    const buses = await Promise.all([rig.instance(define), rig.instance(define)]);
    const keys = keysNamed(100);
    const elsewhere = keys.filter((key) => partitionOf(key, 16) !== partitionOf("A", 16));
    await publishSteps(buses[0], ["A"], 100);
    await publishSteps(buses[0], keys, 1);
    await until(() => history.count === 100);
    await Promise.all(range(2400, 101).map((n) => buses[0].publish(Keyed, { key: "A", n })));
    await Promise.all(keys.map((key) => buses[0].publish(Keyed, { key, n: 2 })));
    await until(() => elsewhere.every((key) => history.steps.get(key)?.length === 2));
    assert.equal(history.steps.get("A"), undefined);
    stuck = false;
    await untilCount(2700, () => history.count);
    history.assertExact(["A"], 2500);
    history.assertExact(keys, 2);
  },

  async "orderly joins and leaves never overlap, repeat or reorder a key"(rig) {
    const history = new History();
    const keys = keysNamed(48);
    const join = (): Promise<Bus> => rig.consumer(Keyed, {}, (step) => history.run(step, () => sleep(8)));
    const first = await join();
    let sent = 0;
    const publishMore = (): Promise<unknown> => {
      const steps = range(8, sent + 1);
      sent += 8;
      return Promise.all(steps.flatMap((n) => keys.map((key) => first.publish(Keyed, { key, n }))));
    };
    for (const _ of range(3)) {
      // The second leaves at once, so its keys go straight back.
      const [, stayer, leaver] = await Promise.all([publishMore(), join(), join()]);
      await Promise.all([publishMore(), leaver.stop()]);
      await untilBalanced([first, stayer]);
      await Promise.all([publishMore(), stayer.stop()]);
    }
    await until(() => history.count >= sent * keys.length);
    history.assertExact(keys, sent);
  },

  async "a stop finishes what runs, and hands the rest over with no attempt spent"(rig) {
    const history = new History();
    const followUps = new Set<string>();
    const attempts = new Set<number>();
    const keys = keysNamed(30);
    let startedAfterStop = 0;
    let stopping = false;
    const join = (leaver: boolean): Promise<Bus> => {
      const handler = async (step: Step, ctx: Context): Promise<void> => {
        if (leaver && stopping) startedAfterStop++;
        attempts.add(ctx.attempt);
        await history.run(ctx.key ? step : { key: `loose${step.n}`, n: 1 }, () => sleep(30));
        await ctx.send("after", Loose, { key: `${ctx.type} ${step.key}`, n: step.n });
      };
      return rig.instance((bus) => {
        bus.group("g", { concurrency: 8 }).on(Keyed, handler).on(Loose, handler);
        if (!leaver) bus.group("after").on(Loose, (step) => followUps.add(`${step.key} ${step.n}`), { bind: false });
      });
    };
    const stayer = await join(false);
    const leaver = await join(true);
    await untilBalanced([stayer, leaver]);
    await Promise.all([publishSteps(stayer, keys, 6), publishSteps(stayer, [""], 60, Loose)]);
    await until(() => leaver.health().groups[0]?.running === 8 || history.count >= 120);
    stopping = true;
    await leaver.stop();
    assert.equal(leaver.health().groups[0]?.running, 0);
    await untilCount(240, () => followUps.size);
    await untilSettled(stayer, "g");
    history.assertExact(keys, 6);
    assert.deepEqual([history.count, startedAfterStop, [...attempts]], [240, 0, [1]]);
  },

  async "a stop that runs out of time aborts the handler, and its event comes again"(rig) {
    const seen: string[] = [];
    const slow = await rig.consumer("step.*", {}, async (_, { type, signal }) => {
      await sleep(60_000, signal);
      seen.push(`aborted ${type}`);
    });
    await Promise.all([slow.publish(Keyed, { key: "k", n: 1 }), slow.publish(Loose, { key: "", n: 1 })]);
    await until(() => slow.health().groups[0]?.running === 2);
    await slow.stop({ timeout: 50 });
    await rig.consumer("step.*", {}, (_, ctx) => seen.push(`attempt ${ctx.attempt} ${ctx.type}`));
    await until(() => seen.length === 4);
    assert.deepEqual(seen.sort(), [
      "aborted step.keyed",
      "aborted step.loose",
      "attempt 1 step.keyed",
      "attempt 1 step.loose",
    ]);
  },

  async "a handler that outlasts its timeout holds its key, and its late result counts for nothing"(rig) {
    const logs: Record<string, string[]> = { returns: [], throws: [] };
    const bus = await rig.consumer(Keyed, { timeout: 300, retry: { delay: 1 } }, async ({ key, n }, ctx) => {
      logs[key]?.push(`start ${n}.${ctx.attempt}`);
      if (n > 1 || ctx.attempt > 1) return;
      await sleep(60_000, ctx.signal);
      await sleep(200);
      logs[key]?.push(`late, ${(ctx.signal.reason as { code: string }).code}`);
      if (key === "throws") throw new Error("late");
    });
    await publishSteps(bus, Object.keys(logs), 2);
    await until(() => Object.values(logs).flat().length >= 8);
    await untilSettled(bus, "g");
    const expected = ["start 1.1", "late, HANDLER_TIMEOUT", "start 1.2", "start 2.1"];
    assert.deepEqual(logs, { returns: expected, throws: expected });
  },

  async "with manual acks, an event that is not acked comes again"(rig) {
    const seen: string[] = [];
    const bus = await rig.instance((bus) =>
      bus
        .group("g", { ack: "manual", ackWait: 300, retry: { delay: 1 } })
        .on("step.*", (step, { attempt, ack, key }) => {
          seen.push(`${key ?? "loose"} ${(step as Step).n}.${attempt}`);
          // After the handler has returned, and before any timer: a stall could put `ackWait` ahead of a `setImmediate`.
          if (attempt > 1 || (step as Step).n > 1) queueMicrotask(() => process.nextTick(ack));
        }),
    );
    await Promise.all([publishSteps(bus, ["k"], 2), publishSteps(bus, [""], 1, Loose)]);
    await until(() => seen.length >= 5);
    await untilSettled(bus, "g");
    assert.deepEqual(
      seen.toSorted((a, b) => a.charCodeAt(0) - b.charCodeAt(0)),
      ["k 1.1", "k 1.2", "k 2.1", "loose 1.1", "loose 1.2"],
    );
  },

  async "an event that saved its version and then failed is still a retry for the next owner"(rig) {
    const attempts: number[] = [];
    const gate = { currentVersion: (): number | undefined => (attempts.length > 0 ? 1 : undefined), firstVersion: 1 };
    const saveAndFailTwice = (_: Step, { attempt }: Context): void => {
      if (attempts.push(attempt) <= 2) throw new Error("after saving");
    };
    const retry = { delay: (attempt: number): number => (attempt === 1 ? 1 : 60_000), maxDelay: 60_000 };
    const define = (bus: Bus): unknown => bus.group("g", { retry }).on(Versioned, saveAndFailTwice, gate);
    const first = await rig.instance(define);
    await first.publish(Versioned, { key: "k", n: 1 });
    await until(() => attempts.length === 2 && first.health().groups[0]?.running === 0);
    await first.stop();
    await untilSettled(await rig.instance(define), "g");
    assert.deepEqual(attempts, [1, 2, 3]);
  },

  async "the next owner runs such a retry before the early versions that precede it"(rig) {
    const applied: number[] = [];
    const gate = { currentVersion: (): number | undefined => applied.at(-1), firstVersion: 1 };
    const saveAndFailOnce = ({ n }: Step): void => {
      if (applied.push(n) === 1) throw new Error("after saving");
    };
    const retry = { delay: 60_000, maxDelay: 60_000 };
    const define = (bus: Bus): unknown => bus.group("g", { retry }).on(Versioned, saveAndFailOnce, gate);
    const first = await rig.instance(define);
    await Promise.all([...range(200, 2), 1].map((n) => first.publish(Versioned, { key: "k", n })));
    await until(() => applied.length === 1 && first.health().groups[0]?.running === 0);
    await first.stop();
    await untilSettled(await rig.instance(define), "g");
    assert.deepEqual(applied, [1, ...range(201, 1)]);
  },

  async "the version gate reads predecessors however many early versions it holds"(rig) {
    const applied: number[] = [];
    const gate = { currentVersion: (): number | undefined => applied.at(-1), firstVersion: 1 };
    const bus = await rig.instance((bus) => bus.group("g").on(Versioned, (step) => applied.push(step.n), gate));
    const versions = [...range(1500, 1).reverse(), 7, 1500];
    await Promise.all(versions.map((n) => bus.publish(Versioned, { key: "k", n })));
    await untilCount(1500, () => applied.length);
    await untilSettled(bus, "g");
    assert.deepEqual(applied, range(1500, 1));
    assert.equal((await statsOf(bus, "g")).dead, 0);
  },
};
