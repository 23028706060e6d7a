import assert from "node:assert/strict";
import type { Bus } from "../../index.ts";
import { Loose, range, until } from "../conformance/rig.ts";
import { type StoreCases, step } from "./rig.ts";

const HOUR = 3_600_000;

export const schedules: StoreCases = {
  async "of writes that race for a schedule, one wins, and only its events go out"(rig) {
    const { schedules, outbox } = rig.session;
    const row = { type: "t", key: undefined, to: undefined, delay: undefined, body: "b", token: "t" };
    const first = { name: "n", cron: "* * * * *", timezone: "UTC", next: 2000, version: "v1" };
    const second = { ...first, next: 1_800_000_001_000, last: 2000, version: "v2" };
    const race = async (...args: [typeof first, string | undefined]): Promise<number> =>
      (await Promise.all(range(3).map(() => schedules.write(...args, [{ targets: ["x"], row }])))).filter(Boolean)
        .length;
    assert.deepEqual([await race(first, undefined), await race(second, "v1")], [1, 1]);
    assert.deepEqual([(await schedules.read()).schedules, (await schedules.read("other")).schedules], [[second], []]);
    assert.deepEqual([await schedules.remove("n"), await schedules.remove("n")], [true, false]);
    assert.deepEqual([await race(second, "v2"), (await outbox.stats()).depth], [0, 2]);
  },

  async "copies of a schedule publish each tick once, and deleting the namespace ends it"(rig) {
    const heard = await rig.listen();
    const { schedules } = rig.session;
    const hour = Math.floor((await schedules.read()).now / HOUR);
    const stored = { name: "n", cron: "0 * * * *", timezone: "UTC", next: (hour - 4) * HOUR, version: "v" };
    await schedules.write(stored, undefined, []);
    const define = (bus: Bus): void =>
      bus.schedule("n", { cron: stored.cron, missed: "all" }, Loose, (due) => step(due.getTime() / HOUR - hour));
    const [bus] = (await Promise.all(range(3).map(() => rig.instance(define)))) as [Bus];
    await until(() => heard.includes(0));
    await rig.untilQuiet(bus);
    assert.deepEqual(heard.filter((n) => n <= 0).sort(), [-1, -2, -3, -4, 0]);
    await rig.session.clear();
    assert.deepEqual(await bus.schedules(), []);
  },
};
