import assert from "node:assert/strict";
import { defineEvent, type Middleware } from "../../index.ts";
import { sleep } from "../../support/time.ts";
import { Keyed, latch, range, type Step, until, untilCount } from "../conformance/rig.ts";
import { type StoreCases, step, undo } from "./rig.ts";

export const outbox: StoreCases = {
  async "an event goes out if its transaction commits, and not before"(rig) {
    const heard = await rig.listen();
    const bus = rig.bus();
    const failed = rig.subject.transaction((tx) => bus.publish(Keyed, step(0), { tx }).then(undo));
    await assert.rejects(failed, /undo/);
    const [written, mayCommit] = [latch(), latch()];
    const slow = rig.subject.transaction(async (tx) => {
      await bus.publish(Keyed, step(2, "slow"), { tx });
      written.open();
      await mayCommit.opened;
    });
    await written.opened;
    try {
      await rig.subject.transaction(async (tx) => void (await bus.publish(Keyed, step(1), { tx })));
      await rig.untilQuiet(bus);
      assert.deepEqual(heard, [1]);
    } finally {
      mayCommit.open();
    }
    await slow;
    await rig.untilQuiet(bus);
    assert.deepEqual(heard, [1, 2]);
  },

  async "a client that is in no transaction is refused"(rig) {
    const bus = rig.bus();
    await assert.rejects(bus.publish(Keyed, step(1), { tx: rig.subject.outside }), { code: "INVALID_OPTION" });
    assert.equal((await rig.session.outbox.stats()).depth, 0);
  },

  async "events keep the order of the calls, though middleware holds some up and stops others"(rig) {
    const heard = await rig.listen();
    const publish: Middleware["publish"] = async ({ data }, next) => {
      const { n } = data as Step;
      if (n < 2) await sleep(20);
      if (n !== 1) await next();
    };
    const bus = rig.bus({ middleware: { publish } });
    await rig.subject.transaction(async (tx) => {
      await Promise.all(range(4).map((n) => bus.publish(Keyed, step(n), { tx })));
    });
    await rig.untilQuiet(bus);
    assert.deepEqual(heard, [0, 2, 3]);
  },

  async "keys and data stay as they are"(rig) {
    const Text = defineEvent<string>("text", { key: (text) => text });
    const texts = ["it's \\ $$ ? $1 :name --", "nul \0 é 😀"];
    const heard: unknown[] = [];
    const bus = await rig.instance((bus) => bus.group("g").on(Text, (text, { key }) => heard.push(text, key)));
    for (const [index, text] of texts.entries()) {
      await rig.subject.transaction(async (tx) => void (await bus.publish(Text, text, { tx })));
      await untilCount(2 * index + 2, () => heard.length);
    }
    assert.deepEqual(heard, [texts[0], texts[0], texts[1], texts[1]]);
  },

  async "a delayed event waits in the outbox, and its key goes on"(rig) {
    const heard = await rig.listen();
    const bus = rig.bus();
    const since = performance.now();
    await rig.subject.transaction(async (tx) => {
      for (const delay of [3_600_000, 300, 0]) await bus.publish(Keyed, step(delay), { tx, delay });
    });
    await until(() => heard.includes(300));
    assert.ok(performance.now() - since >= 299);
    await rig.untilQuiet(bus);
    assert.deepEqual(heard.toSorted(), [0, 300]);
    assert.deepEqual((await bus.stats()).outbox, { depth: 0, age: 0, delayed: 1, refused: 0 });
  },

  async "an event that the broker refuses is kept, to be replayed or dropped"(rig) {
    const bus = await rig.instance(() => {});
    const refused = bus.refused();
    const refuse = async (n: number): Promise<void> => {
      await rig.subject.transaction(async (tx) => void (await bus.send("audit", Keyed, step(n), { tx })));
      await until(async () => (await bus.stats()).outbox?.refused === n);
    };
    for (const n of [1, 2]) await refuse(n);
    const { count, asOf } = await refused.snapshot();
    await refuse(3);
    const [first] = await refused.list({ limit: 1 });
    assert.deepEqual(
      [count, first?.event.data, first?.group, first?.error.code],
      [2, step(1), "audit", "UNKNOWN_GROUP"],
    );
    const rest = await refused.list({ after: first?.id });
    assert.deepEqual(
      rest.map(({ event }) => event.data),
      [step(2), step(3)],
    );
    const heard = await rig.listen();
    assert.deepEqual([await refused.drop([first?.id ?? "", "none"]), await refused.replay({ asOf })], [1, 1]);
    await rig.untilQuiet(bus);
    assert.deepEqual([heard, await refused.drop("all")], [[2], 1]);
  },
};
