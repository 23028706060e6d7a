import { expect } from "vitest";
import { Keyed } from "../../src/testing/conformance/rig.ts";
import { StoreRig, type StoreUnderTest, step, undo } from "../../src/testing/store-conformance/rig.ts";

/** For a store in which others can write while a transaction is open. */
export async function expectHeldValueHoldsUpNoOther(subject: StoreUnderTest) {
  await using rig = new StoreRig(subject);
  const heard = await rig.listen();
  const [bus, impatient] = [rig.bus(), rig.bus({ publishTimeout: 100 })];
  for (const [value, end] of [
    ["kept", () => {}],
    ["undone", undo],
  ] as const) {
    let waiting: Promise<unknown> | undefined;
    let first: string | undefined;
    const holding = subject.transaction(async (tx) => {
      first = (await bus.publish(Keyed, step(1), { tx, dedupe: value })).id;
      waiting = bus.publish(Keyed, step(2), { dedupe: value });
      // One in the same call to the store, and one in a later call.
      for (const n of [3, 4]) await bus.publish(Keyed, step(n, "b"), { dedupe: `${value} ${n}` });
      const late = impatient.publish(Keyed, step(5), { dedupe: value });
      await expect(late).rejects.toMatchObject({
        code: "PUBLISH_TIMEOUT",
        message: expect.stringMatching(/open trans/),
      });
      end();
    });
    await (value === "kept" ? holding : expect(holding).rejects.toThrow("undo"));
    expect(await waiting).toMatchObject(value === "kept" ? { id: first, duplicate: true } : { duplicate: false });
    await rig.untilQuiet(bus);
    expect(heard.splice(0)).toEqual([3, 4, value === "kept" ? 1 : 2]);
  }
}
