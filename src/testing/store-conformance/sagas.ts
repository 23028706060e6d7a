import assert from "node:assert/strict";
import type { Bus, NewTimer, SagaStep, SagaTable, StepResult } from "../../index.ts";
import { Keyed, keysNamed, Loose, publishSteps, range, until } from "../conformance/rig.ts";
import { type StoreCases, type StoreRig, step, undo } from "./rig.ts";

const OWNER = { group: "s", incarnation: "" };
const HOUR = 3_600_000;

const eventOf = (id: string): SagaStep["event"] => ({ source: "test", type: "t", id });
const timerOf = (name: string, due: NewTimer["due"]): NewTimer => ({ name, id: name, due, type: "t", body: name });

function stepOf(key: string, changes: Partial<SagaStep>): SagaStep {
  const nothing = { fence: undefined, event: undefined, expected: undefined, clear: [], set: [], publishes: [] };
  return { ...nothing, key, version: "v1", state: "1", ...changes };
}

/** Changes all that a step can. */
function fullStep(key: string, changes: Partial<SagaStep>): SagaStep {
  const row = { type: "t", key, to: undefined, delay: undefined, body: key, token: key };
  const set = [timerOf("t", { after: HOUR })];
  return stepOf(key, { event: eventOf(key), set, publishes: [{ targets: ["x"], row }], ...changes });
}

async function outboxBodies({ session }: StoreRig): Promise<string[]> {
  const { rows } = await session.outbox.read({ holder: "h", targets: ["x"], duration: 1 }, 100, []);
  return rows.map(({ body }) => body);
}

function sendDue({ session }: StoreRig, resendAfter = HOUR): ReturnType<SagaTable["sendDue"]> {
  return session.sagas.sendDue({ saga: "s", target: "x", token: "t", resendAfter });
}

export const sagas: StoreCases = {
  async "a step that is stale or a duplicate changes nothing, and the others of its commit go through"(rig) {
    const { sagas } = rig.session;
    const [old, fence] = [
      { partition: 3, holder: "old" },
      { partition: 3, holder: "new" },
    ];
    await sagas.takeFence("s", old);
    await sagas.commit(OWNER, [stepOf("moved", { event: eventOf("seen"), fence: old }), stepOf("there", {})]);
    await sagas.takeFence("s", fence);
    const steps: [SagaStep, StepResult][] = [
      [fullStep("fenced", { fence: old }), "stale"],
      [fullStep("moved", { fence, expected: "v0", version: "v2" }), "stale"],
      [fullStep("there", { fence, version: "v2" }), "stale"],
      [fullStep("gone", { fence, expected: "v1" }), "stale"],
      [fullStep("repeat", { fence, event: eventOf("seen") }), "duplicate"],
      [fullStep("moved", { fence, expected: "v1", version: undefined, event: eventOf("seen") }), "duplicate"],
      [fullStep("good", { fence, version: "v2" }), "committed"],
    ];
    const results = await sagas.commit(
      OWNER,
      steps.map(([each]) => each),
    );
    assert.deepEqual(
      results,
      steps.map(([, result]) => result),
    );
    const keys = ["fenced", "moved", "there", "gone", "repeat", "good"];
    const records = await sagas.load(
      OWNER,
      keys.map((key) => ({ key, partition: 3, event: eventOf(key) })),
    );
    assert.deepEqual(
      records.map(({ version, timers, isHandled, holder }) => `${version} ${timers.length} ${isHandled} ${holder}`),
      ["undefined 0 false", "v1 0 false", "v1 0 false", "undefined 0 false", "undefined 0 false", "v2 1 true"].map(
        (text) => `${text} new`,
      ),
    );
    assert.deepEqual(await outboxBodies(rig), ["good"]);
  },

  async "of steps that race for a key, one commits"(rig) {
    const { sagas } = rig.session;
    for (const [expected, version] of [
      [undefined, "v1"],
      ["v1", "v2"],
    ]) {
      const results = await Promise.all(range(4).map(() => sagas.commit(OWNER, [stepOf("a", { expected, version })])));
      assert.deepEqual(results.flat().sort(), ["committed", "stale", "stale", "stale"]);
    }
  },

  async "a step in an inbox's transaction commits with it, and a new fence waits for that"(rig) {
    const { sagas, inbox } = rig.session;
    const fence = { partition: 0, holder: "first" };
    await sagas.takeFence("s", fence);
    for (const commits of [false, true]) {
      const transaction = await inbox.begin(OWNER, rig.subject.orm);
      try {
        await transaction.record([]);
        assert.deepEqual(await sagas.commit(OWNER, [fullStep("a", { fence })], transaction.client), ["committed"]);
        if (!commits) continue;
        const seen = sagas.takeFence("s", { ...fence, holder: "next" }).then(() => sagas.load(OWNER, [{ key: "a" }]));
        assert.deepEqual(await outboxBodies(rig), []);
        await transaction.commit();
        assert.equal((await seen)[0]?.version, "v1");
      } finally {
        await transaction.discard();
      }
    }
    assert.deepEqual(await outboxBodies(rig), ["a"]);
  },

  async "keys and states stay as they were given"(rig) {
    const keys = ["\0'\\", "\ud800", "\ud801", "\u0001".repeat(1024), "é😀"];
    const states = keys.map((key) => JSON.stringify({ key }));
    await rig.session.sagas.commit(
      OWNER,
      keys.map((key, index) => stepOf(key, { state: states[index] })),
    );
    const records = await rig.session.sagas.load(
      OWNER,
      keys.map((key) => ({ key })),
    );
    assert.deepEqual(
      records.map(({ state }) => state),
      states,
    );
  },

  async "due timers go to the outbox in order and once, however many callers race"(rig) {
    const set = [timerOf("c", { at: 1000 }), timerOf("b", { at: 2000 }), timerOf("a", { at: 2000 })];
    const others = [timerOf("cleared", { at: 0 }), timerOf("later", { after: HOUR / 2 })];
    await rig.session.sagas.commit(OWNER, [stepOf("k", { set: [...set, ...others] })]);
    await rig.session.sagas.commit(OWNER, [stepOf("k", { expected: "v1", clear: ["cleared"] })]);
    await until(async () => (await Promise.all(range(3).map(() => sendDue(rig)))).some(({ sent }) => sent > 0));
    assert.deepEqual(await outboxBodies(rig), ["c", "a", "b"]);
    const { sent, nextIn } = await sendDue(rig);
    assert.ok(sent === 0 && nextIn > HOUR / 4 && nextIn <= HOUR / 2 + 1, `${sent} sent, and the next in ${nextIn}`);
  },

  async "timers that are sent again keep their order"(rig) {
    await rig.session.sagas.commit(OWNER, [stepOf("k", { set: [timerOf("b", { at: 1 }), timerOf("a", { at: 2 })] })]);
    await until(async () => (await sendDue(rig, 1)) && (await outboxBodies(rig)).length === 4);
    assert.deepEqual(await outboxBodies(rig), ["b", "a", "b", "a"]);
  },

  async "a timer is sent again until it is stopped, and stays set"(rig) {
    const { sagas } = rig.session;
    await sagas.commit(OWNER, [stepOf("k", { set: [timerOf("t", { after: 0 })] })]);
    await sagas.stopSending("s", "k", "another id");
    await until(async () => (await sendDue(rig, 1)) && (await outboxBodies(rig)).length === 2);
    await sagas.stopSending("s", "k", "t");
    await until(async () => (await sendDue(rig, 1)).nextIn === Infinity);
    assert.equal((await outboxBodies(rig)).length, 2);
    assert.equal((await sagas.load(OWNER, [{ key: "k" }]))[0]?.timers[0]?.isStopped, true);
  },

  async "a saga commits each step once, and nothing of an attempt that fails"(rig) {
    const heard = await rig.listen(Loose.type);
    const bus = await rig.instance((bus) =>
      bus
        .saga<number[]>("s", { inbox: rig.subject.orm as never, retry: { delay: 1 }, breaker: false })
        .on(Keyed, async ({ key, n }, ctx) => {
          ctx.state ??= [];
          ctx.state.push(n);
          await ctx.publish(Loose, step(n, key));
          if (key === "k0" && !rig.subject.orm) await ctx.tx.query("SELECT 1");
          if (n === 2 && ctx.attempt === 1) undo();
        }),
    );
    const keys = keysNamed(4);
    await publishSteps(bus, keys, 3);
    for (const _ of range(2)) await bus.publish(Keyed, step(4, "k1"), { id: "same" });
    await rig.untilQuiet(bus);
    const states = await Promise.all(keys.map(async (key) => String((await bus.inspect("s", key))?.state)));
    assert.deepEqual([states, heard.length], [["1,2,3", "1,2,3,4", "1,2,3", "1,2,3"], 13]);
  },

  async "a timer outlives its instance, and an ended key or a deleted saga leaves nothing"(rig) {
    const fired: unknown[] = [];
    const define = (bus: Bus): unknown =>
      bus
        .saga<number>("s")
        .on(Keyed, ({ n }, ctx) => {
          ctx.state = n;
          ctx.setTimer("soon", n);
          ctx.setTimer("late", HOUR);
        })
        .onTimer("late", undo)
        .onTimer("soon", (ctx) => {
          fired.push([ctx.key, ctx.state]);
          ctx.state = undefined;
        });
    const first = await rig.instance(define);
    await Promise.all([first.publish(Keyed, step(200)), first.publish(Keyed, step(HOUR, "b"))]);
    await until(() => first.health().groups[0]?.handled);
    await first.stop();
    const heir = await rig.instance(define);
    await until(async () => fired.length > 0 && (await heir.inspect("s", "a")) === undefined);
    await rig.untilQuiet(heir);
    assert.deepEqual([fired, (await heir.inspect("s", "b"))?.timers.length], [[["a", 200]], 2]);
    assert.deepEqual((await rig.session.users()).groups, ["s"]);
    await heir.deleteGroup("s");
    assert.deepEqual([await heir.inspect("s", "b"), (await rig.session.users()).groups], [undefined, []]);
    assert.deepEqual(await sendDue(rig), { sent: 0, nextIn: Infinity });
  },
};
