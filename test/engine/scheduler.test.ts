import { expect, it, vi } from "vitest";
import { Scheduler } from "../../src/consume/schedule/scheduler.ts";
import { PermanentError } from "../../src/index.ts";
import { Keyed, Loose, newBus, range, rig, statsOf, tick, useRig, Versioned, wait } from "./rig.ts";

useRig();

function randomFrom(seed: number) {
  let state = seed * 7919;
  const below = (limit: number) => {
    state = (state * 48_271) % 2_147_483_647;
    return state % limit;
  };
  return { below, oneIn: (odds: number) => below(odds) === 0 };
}

const isFiltered = ({ key, n }) => key[0] !== "v" && n % 5 === 3;
const isPoison = ({ key, n }) => key[0] !== "v" && n % 17 === 11;

it.each(range(Number(process.env.FUZZ_SCALE ?? 1) * 12, 1))(
  "keeps order and its counts through every kind of wait at once (seed %i)",
  async (seed) => {
    const { below, oneIn } = randomFrom(seed);
    const opened = vi.spyOn(Scheduler.prototype, "open");
    const [published, handled] = [new Map<string, number[]>(), new Map<string, number[]>()];
    const busy = new Set<string>();
    const overlaps: string[] = [];
    let isDown = false;

    const handle = async (steps) => {
      const keys = new Set<string>(steps.map(({ key }) => key).filter((key) => key !== "loose"));
      for (const key of keys) busy.has(key) ? overlaps.push(key) : busy.add(key);
      if (oneIn(2)) await wait(below(30));
      for (const key of keys) busy.delete(key);
      if (isDown || oneIn(10)) throw new Error("boom");
      if (steps.some(isPoison)) throw new PermanentError("poison");
      for (const { key, n } of steps) handled.set(key, [...(handled.get(key) ?? []), n]);
    };
    const gate = { currentVersion: (key) => handled.get(key)?.at(-1), firstVersion: 0, gapTimeout: 3_000_000 };
    const groups = range(1 + below(2)).map(() => {
      const group = newBus({ partitions: 4 }).group("g", {
        concurrency: [1, 2, 8, 32][below(4)],
        rateLimit: oneIn(2) ? { max: 3 + below(40), per: 50 + below(1500) } : undefined,
        retry: { attempts: Infinity, delay: 20, maxDelay: 500 },
        filter: ({ data }) => (oneIn(5) ? wait(below(10)).then(() => !isFiltered(data)) : !isFiltered(data)),
      });
      for (const [event, options] of [[Keyed], [Loose], [Versioned, gate]]) {
        if (oneIn(2)) group.on(event, (step) => handle([step]), options);
        else group.onBatch(event, handle, { size: 2 + below(20), wait: below(100), ...options });
      }
      return group;
    });
    await Promise.all(rig.buses.map((bus) => bus.start()));

    const bus = newBus();
    const publish = (event, key: string, count: number) => {
      const steps = range(count, published.get(key)?.length);
      published.set(key, [...(published.get(key) ?? []), ...steps]);
      for (const n of event === Versioned ? steps.toReversed() : steps) void bus.publish(event, { key, n });
    };
    const hasOutage = oneIn(2);
    for (const round of range(25)) {
      publish(Keyed, `k${below(14)}`, below(6));
      publish(Loose, "loose", below(4));
      publish(Versioned, `v${below(5)}`, below(4));
      isDown = hasOutage && round >= 8 && round < 18;
      const group = groups[below(groups.length)];
      if (oneIn(5)) await Promise.all([group.pause({ timeout: 0 }), tick(1 + below(300))]).then(() => group.resume());
      await tick(isDown ? 2000 : below(200));
    }
    let dropped = 0;
    for (let left = 200; left > 0; left--) {
      const { backlog, dead } = await statsOf(bus, "g");
      if (backlog + dead === 0) break;
      dropped += await bus.deadLetters("g").drop("all");
      await tick(5000);
    }

    const steps = [...published].flatMap(([key, all]) => all.map((n) => ({ key, n })));
    handled.get("loose")?.sort((a, b) => a - b);
    for (const [key, all] of published) {
      expect(handled.get(key) ?? []).toEqual(all.filter((n) => !isFiltered({ key, n }) && !isPoison({ key, n })));
    }
    expect(dropped).toBe(steps.filter((step) => isPoison(step) && !isFiltered(step)).length);
    expect(overlaps).toEqual([]);
    for (const [{ counts, jobs, bytes, slots, earlyBytes, diverted }] of opened.mock.calls) {
      const held = { ...counts, done: 0, jobs, bytes, slots, earlyBytes, diverted: diverted.events };
      expect(Object.entries(held).filter(([, count]) => count !== 0)).toEqual([]);
    }
  },
);
