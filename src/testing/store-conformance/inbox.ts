import assert from "node:assert/strict";
import type { Bus, Context } from "../../index.ts";
import { sleep } from "../../support/time.ts";
import { Keyed, Loose, latch, range, type Step, until, Versioned } from "../conformance/rig.ts";
import { type StoreCases, step, undo } from "./rig.ts";

/** What a handler publishes shows whether its transaction committed, on any store. */
const echo = ({ n }: Step, ctx: Context): Promise<unknown> => ctx.publish(Loose, step(n));
const countsOf = (bus: Bus): number[] =>
  bus.health().groups.flatMap(({ handled, duplicates }) => [handled, duplicates]);

export const inbox: StoreCases = {
  async "a group handles an id once, even when copies race"(rig) {
    const heard = await rig.listen(Loose.type);
    const slowEcho = (data: Step, ctx: Context): Promise<unknown> => sleep(20).then(() => echo(data, ctx));
    const bus = await rig.instance((bus) => ["g", "h"].map((name) => bus.group(name, rig.inbox).on(Keyed, slowEcho)));
    await Promise.all(range(4).map((copy) => bus.publish(Keyed, step(1, `key${copy}`), { id: "same" })));
    await rig.untilQuiet(bus);
    assert.deepEqual(
      [heard, countsOf(bus)],
      [
        [1, 1],
        [1, 3, 1, 3],
      ],
    );
  },

  async "an event that only shares an id is no repeat"(rig) {
    const bus = await rig.instance((bus) => bus.group("g", rig.inbox).on("*", () => {}));
    for (const publisher of [bus, rig.bus({ service: "other" }), bus]) {
      for (const event of [Keyed, Loose]) await publisher.publish(event, step(1), { id: "same" });
    }
    await rig.untilQuiet(bus);
    assert.deepEqual(countsOf(bus), [4, 2]);
  },

  async "an attempt that fails leaves neither its events nor its id"(rig) {
    const heard = await rig.listen(Loose.type);
    const bus = await rig.withInbox(async (_, ctx) => {
      await echo(step(ctx.attempt), ctx);
      if (ctx.attempt < 3) undo();
    });
    await bus.publish(Keyed, step(0));
    await rig.untilQuiet(bus);
    assert.deepEqual([heard, countsOf(bus)], [[3], [1, 0]]);
  },

  async "an aborted handler commits nothing, and holds up no copy while it goes on"(rig) {
    const heard = await rig.listen(Loose.type);
    const [written, goOn] = [latch(), latch()];
    let late: PromiseSettledResult<unknown>[] | undefined;
    const first = await rig.withInbox(async (_, ctx) => {
      await echo(step(1), ctx);
      written.open();
      await goOn.opened;
      late = await Promise.allSettled([echo(step(2), ctx)]);
    });
    await first.publish(Keyed, step(0));
    await written.opened;
    await first.stop({ timeout: 0 });
    const heir = await rig.withInbox((_, ctx) => echo(step(3), ctx));
    await until(() => heard.length > 0).finally(goOn.open);
    await until(() => late);
    await rig.untilQuiet(heir);
    assert.deepEqual([heard, late?.[0]?.status], [[3], "rejected"]);
  },

  async "a handler's transaction is of no use once it has ended"(rig) {
    let kept: Context | undefined;
    const bus = await rig.withInbox((_, ctx) => {
      kept = ctx;
    });
    await bus.publish(Keyed, step(1));
    await rig.untilQuiet(bus);
    await assert.rejects(echo(step(2), kept as Context), /transaction/);
  },

  async "a batch gets only what is new, and records no event that the version gate holds back"(rig) {
    const applied: number[] = [];
    const readers = new Set<unknown>();
    const currentVersion = (_: string, { tx }: { tx: unknown }): number | undefined => {
      readers.add(tx);
      return applied.at(-1);
    };
    const bus = await rig.instance((bus) =>
      bus.group("g", rig.inbox).onBatch(
        Versioned,
        (steps, { tx }) => {
          assert.ok(tx && readers.has(tx));
          applied.push(...steps.map(({ n }) => n));
        },
        { currentVersion, firstVersion: 1, wait: 10 },
      ),
    );
    for (const versions of [
      [1, 1, 3],
      [2, 1],
    ]) {
      await Promise.all(versions.map((n) => bus.publish(Versioned, step(n), { id: `id${n}` })));
      await until(() => applied.length > 0);
    }
    await rig.untilQuiet(bus);
    assert.deepEqual([applied, rig.errors], [[1, 2, 3], []]);
  },

  async "a group that is created again starts with no ids, though whoever deleted it had no store"(rig) {
    const counts: number[][] = [];
    for (const deletes of [false, true, false]) {
      const bus = await rig.withInbox(() => {});
      await bus.publish(Keyed, step(1), { id: "same" });
      await rig.untilQuiet(bus);
      counts.push(countsOf(bus));
      await bus.stop();
      if (deletes) await rig.bus({ store: undefined }).deleteGroup("g");
    }
    assert.deepEqual(counts, [
      [1, 0],
      [0, 1],
      [1, 0],
    ]);
    await rig.bus().deleteGroup("g");
    assert.deepEqual((await rig.session.users()).groups, []);
  },
};
