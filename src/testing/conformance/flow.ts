import assert from "node:assert/strict";
import { type Bus, PermanentError } from "../../index.ts";
import {
  type Cases,
  Keyed,
  keysNamed,
  Loose,
  publishSteps,
  range,
  type Step,
  statsOf,
  until,
  untilBalanced,
  untilCount,
  untilParked,
  untilSettled,
} from "./rig.ts";

export const flow: Cases = {
  async "batches keep each key's order, and a bad event takes no other with it"(rig) {
    const keys = keysNamed(12);
    const saved: Step[] = [];
    let largest = 0;
    const save = (steps: Step[]): void => {
      if (steps.some(({ key, n }) => key === "k3" && n === 7)) throw new PermanentError("bad");
      largest = Math.max(largest, steps.length);
      saved.push(...steps);
    };
    const define = (bus: Bus): unknown =>
      bus.group("g", { retry: { attempts: 1 } }).onBatch(Keyed, save, { size: 16, wait: 100 });
    const bus = await rig.instance(define);
    await untilBalanced([bus, await rig.instance(define)]);
    await publishSteps(bus, keys, 20);
    await untilParked(bus, "g", { keys: 1, events: 13 });
    const letters = await bus.deadLetters("g").list();
    await bus.deadLetters("g").drop("all");
    await until(() => saved.length >= 239);
    await untilSettled(bus, "g");
    for (const key of keys) {
      const expected = range(20, 1).filter((n) => key !== "k3" || n !== 7);
      assert.deepEqual(
        saved.flatMap((step) => (step.key === key ? step.n : [])),
        expected,
      );
    }
    assert.ok(largest > 1 && largest <= 16, `the largest batch had ${largest}`);
    assert.deepEqual(
      letters.map(({ event, attempts }) => [event.data, attempts]),
      [[{ key: "k3", n: 7 }, 1]],
    );
  },

  async "a backlog of events with no key fills batches past the concurrency"(rig) {
    const sizes: number[] = [];
    const bus = rig.bus();
    bus.group("g", { concurrency: 1 }).onBatch(Loose, (steps) => sizes.push(steps.length), { size: 25, wait: 60_000 });
    await bus.setup();
    await publishSteps(bus, ["a"], 100, Loose);
    await bus.start();
    await untilCount(4, () => sizes.length);
    assert.deepEqual(sizes, [25, 25, 25, 25]);
  },

  async "a rate-limited instance keeps to its limit, and leaves events with no key to the others"(rig) {
    const handled = { limited: 0, free: 0 };
    const limited = await rig.consumer(Loose, { rateLimit: { max: 3, per: 3_600_000 } }, () => handled.limited++);
    await publishSteps(limited, ["a"], 60, Loose);
    // The broker has its acks, and so any read that it made with them.
    await until(async () => (await statsOf(limited, "g")).backlog <= 57);
    await rig.consumer(Loose, {}, () => handled.free++);
    await untilCount(57, () => handled.free);
    assert.deepEqual(handled, { limited: 3, free: 57 });
  },
};
