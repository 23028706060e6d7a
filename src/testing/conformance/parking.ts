import assert from "node:assert/strict";
import { type Bus, defineEvent, type GroupOptions, PermanentError } from "../../index.ts";
import {
  type Cases,
  Keyed,
  keysNamed,
  publishSteps,
  type Rig,
  range,
  type Step,
  until,
  untilBalanced,
  untilDead,
  untilParked,
  untilSettled,
  Versioned,
} from "./rig.ts";

/** Instances of group "g" that fail each step in `broken`, written as "k 2", for good. */
class Ledger {
  readonly broken = new Set<string>();
  readonly #handled = new Map<string, number[]>();
  readonly #rig: Rig;

  constructor(rig: Rig, ...broken: string[]) {
    this.#rig = rig;
    for (const step of broken) this.broken.add(step);
  }

  instance(options: GroupOptions = {}): Promise<Bus> {
    return this.#rig.consumer(Keyed, options, ({ key, n }) => {
      if (this.broken.has(`${key} ${n}`)) throw new PermanentError("no");
      this.of(key).push(n);
    });
  }

  of(key: string): number[] {
    if (!this.#handled.has(key)) this.#handled.set(key, []);
    return this.#handled.get(key) as number[];
  }

  async expect(key: string, steps: number[]): Promise<void> {
    await until(() => this.of(key).length >= steps.length);
    assert.deepEqual(this.of(key), steps);
  }
}

export const parking: Cases = {
  async "a dead letter parks its key alone, and a replay runs it in its place"(rig) {
    const ledger = new Ledger(rig, "k 2");
    const bus = await ledger.instance();
    const letters = rig.bus().deadLetters("g");
    await publishSteps(bus, ["k", ...keysNamed(40)], 5);
    await Promise.all([untilParked(bus, "g", { keys: 1, events: 3 }), untilSettled(bus, "g")]);
    for (const key of keysNamed(40)) await ledger.expect(key, range(5, 1));
    const shown = async (): Promise<unknown[]> =>
      (await letters.list()).map(({ event, parked, behind }) => [event.data, parked, behind]);
    assert.deepEqual(await shown(), [[{ key: "k", n: 2 }, true, 3]]);
    assert.match(rig.errors[0]?.message ?? "", /key "k" is parked.*replay or drop/);

    assert.equal(await letters.replay("all"), 1);
    await bus.publish(Keyed, { key: "k", n: 6 });
    await until(() => bus.health().groups[0]?.dead === 2);
    await untilParked(bus, "g", { keys: 1, events: 4 });
    assert.deepEqual([await shown(), ledger.of("k")], [[[{ key: "k", n: 2 }, true, 4]], [1]]);

    ledger.broken.clear();
    await letters.replay("all");
    await bus.publish(Keyed, { key: "k", n: 7 });
    await ledger.expect("k", range(7, 1));
    await Promise.all([untilParked(bus, "g", { keys: 0, events: 0 }), untilSettled(bus, "g"), untilDead(bus, "g", 0)]);
  },

  async "a drop frees the events behind the letter, which may park the key again"(rig) {
    const ledger = new Ledger(rig, "k 2", "k 4", "alone 1");
    const bus = await ledger.instance();
    await Promise.all([publishSteps(bus, ["k"], 6), publishSteps(bus, ["alone"], 1)]);
    await untilParked(bus, "g", { keys: 2, events: 4 });
    assert.equal(await bus.deadLetters("g").drop("all"), 2);
    await untilParked(bus, "g", { keys: 1, events: 2 });
    assert.deepEqual(ledger.of("k"), [1, 3]);
    assert.equal(await bus.deadLetters("g").drop({ key: "k" }), 1);
    await bus.publish(Keyed, { key: "alone", n: 2 });
    await Promise.all([ledger.expect("k", [1, 3, 5, 6]), ledger.expect("alone", [2])]);
    await Promise.all([untilSettled(bus, "g"), untilDead(bus, "g", 0)]);
  },

  async "parked keys stay so through restarts and rebalances, and keep their order when freed under traffic"(rig) {
    const keys = keysNamed(24);
    const ledger = new Ledger(rig, ...keys.map((key) => `${key} 2`));
    const publisher = rig.bus();
    let steps = 0;
    const publishMore = async (count: number): Promise<void> => {
      for (const n of range(count, steps + 1))
        await Promise.all(keys.map((key) => publisher.publish(Keyed, { key, n })));
      steps += count;
    };
    const first = await ledger.instance();
    await publishMore(5);
    await untilParked(publisher, "g", { keys: 24, events: 24 * 3 });
    await first.stop();
    await publishMore(5);
    const second = await ledger.instance();
    const [third] = await Promise.all([ledger.instance(), publishMore(10)]);
    await untilBalanced([second, third]);
    await untilParked(publisher, "g", { keys: 24, events: 24 * 18 });
    for (const key of keys) assert.deepEqual(ledger.of(key), [1]);
    ledger.broken.clear();
    await Promise.all([
      publishMore(30),
      publisher
        .deadLetters("g")
        .replay("all")
        .then(() => second.stop()),
    ]);
    for (const key of keys) await ledger.expect(key, range(50, 1));
    await Promise.all([untilParked(third, "g", { keys: 0, events: 0 }), untilSettled(third, "g")]);
  },

  async "a key that is freed while no instance runs catches up with no further event"(rig) {
    const ledger = new Ledger(rig, "k 1");
    let isStuck = true;
    const first = await ledger.instance();
    await publishSteps(first, ["k"], 4);
    await untilParked(first, "g", { keys: 1, events: 3 });
    await first.stop();
    await rig.bus().deadLetters("g").replay("all");
    const second = await rig.consumer(Keyed, { retry: { delay: 20_000 } }, () => {
      isStuck = false;
      throw new Error("not yet");
    });
    await until(() => !isStuck);
    await second.stop();
    ledger.broken.clear();
    await ledger.instance();
    await ledger.expect("k", range(4, 1));
  },

  async "more events than a window, and large ones, wait behind a letter whole"(rig) {
    const Padded = defineEvent<Step & { pad: string }>("padded", { key: ({ key }) => key });
    const padOf = (n: number): string => "é\u0000".repeat(n % 1000 === 0 ? 100_000 : 1);
    const seen: number[] = [];
    let isBroken = true;
    const bus = await rig.consumer(Padded, {}, ({ n, pad }, ctx) => {
      if (isBroken) throw new PermanentError("no");
      seen.push(pad === padOf(n) && ctx.attempt === 1 ? n : -n);
    });
    await Promise.all(range(3000, 1).map((n) => bus.publish(Padded, { key: "k", n, pad: padOf(n) })));
    await untilParked(bus, "g", { keys: 1, events: 2999 });
    isBroken = false;
    await bus.deadLetters("g").replay("all");
    await until(() => seen.length >= 3000);
    assert.deepEqual(seen, range(3000, 1));
  },

  async "a missing version passes the letter that waited for it, and frees the key"(rig) {
    const seen: number[] = [];
    const gate = { currentVersion: () => seen.at(-1), firstVersion: 1, gapTimeout: 200 };
    const bus = await rig.instance((bus) => bus.group("g").on(Versioned, ({ n }) => void seen.push(n), gate));
    for (const n of [1, 3]) await bus.publish(Versioned, { key: "k", n });
    await untilDead(bus, "g", 1);
    for (const n of [4, 5]) await bus.publish(Versioned, { key: "k", n });
    await untilParked(bus, "g", { keys: 1, events: 2 });
    await bus.publish(Versioned, { key: "k", n: 2 });
    await until(() => seen.length >= 5);
    assert.deepEqual(seen, range(5, 1));
    await Promise.all([untilParked(bus, "g", { keys: 0, events: 0 }), untilDead(bus, "g", 0)]);
  },

  async "parkKeys: false lets a key go on, and frees those that were parked"(rig) {
    const ledger = new Ledger(rig, "k 2", "k 4");
    const first = await ledger.instance();
    await publishSteps(first, ["k"], 5);
    await untilParked(first, "g", { keys: 1, events: 3 });
    await first.stop();
    const second = await ledger.instance({ parkKeys: false });
    await ledger.expect("k", [1, 3, 5]);
    await Promise.all([untilParked(second, "g", { keys: 0, events: 0 }), untilDead(second, "g", 2)]);
    ledger.broken.clear();
    await second.deadLetters("g").replay("all");
    await ledger.expect("k", [1, 3, 5, 2, 4]);
  },

  async "a fallback that resolves, a filter and a broadcast group park nothing"(rig) {
    const groups: Record<string, GroupOptions> = {
      fallback: { fallback() {} },
      filter: { filter: ({ data }) => (data as Step).n !== 2 },
      broadcast: { broadcast: true },
    };
    const seen: string[] = [];
    const bus = await rig.instance((bus) => {
      for (const [name, options] of Object.entries(groups))
        bus
          .group(name, options)
          .on(Keyed, ({ n }) => (n === 2 ? Promise.reject(new PermanentError("no")) : seen.push(`${name} ${n}`)));
    });
    await publishSteps(bus, ["k"], 3);
    await until(() => seen.length === 6);
    const [letter] = await bus.deadLetters("broadcast").list();
    assert.deepEqual([letter?.parked, letter?.behind], [false, 0]);
  },

  async "a group that is deleted forgets its parked keys"(rig) {
    const ledger = new Ledger(rig, "k 1");
    const first = await ledger.instance();
    await publishSteps(first, ["k"], 3);
    await untilParked(first, "g", { keys: 1, events: 2 });
    await first.deleteGroup("g");
    const second = await ledger.instance();
    await second.publish(Keyed, { key: "k", n: 4 });
    await ledger.expect("k", [4]);
    await untilParked(second, "g", { keys: 0, events: 0 });
  },
};
