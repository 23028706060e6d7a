import assert from "node:assert/strict";
import { defineEvent } from "../../index.ts";
import { History } from "./history.ts";
import { type Cases, Keyed, keysNamed, publishSteps, type Step, statsOf, untilCount } from "./rig.ts";

const Revised = defineEvent<Step>(Keyed.type, { key: (step) => step.key, revision: 2, upcast: { 1: (old) => old } });

export const revisions: Cases = {
  async "a newer revision goes, in its key's order, to the instance that knows it"(rig) {
    const keys = keysNamed(8);
    const history = new History();
    const seenByOld: number[] = [];
    const options = { partitions: 4 };
    const bus = await rig.instance(
      (old) => old.group("g").on(Keyed, (step, ctx) => history.run(step, () => seenByOld.push(ctx.revision))),
      options,
    );
    await publishSteps(bus, keys, 1);
    await Promise.all(keys.map((key) => bus.publish(Revised, { key, n: 2 })));
    await Promise.all(keys.map((key) => bus.publish(Keyed, { key, n: 3 })));
    await untilCount(keys.length, () => history.count);
    // The old instance stays, as beside a canary.
    await rig.instance((next) => next.group("g").on(Revised, (step) => history.run(step)), options);
    await untilCount(3 * keys.length, () => history.count);
    history.assertExact(keys, 3);
    assert.deepEqual(new Set(seenByOld), new Set([1]));
    assert.equal((await statsOf(bus, "g")).dead, 0);
  },
};
