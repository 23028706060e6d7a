import assert from "node:assert/strict";
import type { Published, Reservation } from "../../index.ts";
import { ignore } from "../../support/async.ts";
import { Keyed, Loose, range, until } from "../conformance/rig.ts";
import { type StoreCases, step, undo } from "./rig.ts";

export const dedupe: StoreCases = {
  async "of publishes that race with one dedupe value, one goes out, and the others get its id"(rig) {
    const heard = await rig.listen();
    const [first, second] = [rig.bus(), rig.bus()];
    const results: Published[] = [];
    const options = { dedupe: "\0'é" };
    await Promise.all([
      ...[first, second, first].map(async (bus) => results.push(await bus.publish(Keyed, step(1), options))),
      ...range(2).map(() =>
        rig.subject.transaction(async (tx) => {
          results.push(await second.publish(Keyed, step(1), { ...options, tx }));
        }),
      ),
    ]);
    assert.equal((await first.publish(Loose, step(2), options)).duplicate, false);
    await rig.untilQuiet(first);
    assert.deepEqual(
      [heard.sort(), new Set(results.map(({ id }) => id)).size, results.filter(({ duplicate }) => duplicate).length],
      [[1, 2], 1, 4],
    );
    assert.equal((await rig.session.outbox.stats()).delayed, 0);
  },

  async "a dedupe value keeps call order in a transaction, and is free again after a rollback"(rig) {
    const heard = await rig.listen();
    const bus = rig.bus();
    const undone = rig.subject.transaction((tx) => bus.publish(Keyed, step(0), { tx, dedupe: "x" }).then(undo));
    await assert.rejects(undone, /undo/);
    await rig.subject.transaction(async (tx) => {
      const values = ["x", undefined, "x", "y", undefined];
      await Promise.all(values.map((value, n) => bus.publish(Keyed, step(n + 1), { tx, dedupe: value })));
    });
    await rig.untilQuiet(bus);
    assert.deepEqual(heard, [1, 2, 4, 5]);
  },

  async "a claim that comes after its transaction has ended takes nothing"(rig) {
    const { outbox } = rig.session;
    const claim = { name: "x", id: "late", window: 60_000 };
    let kept: Reservation | undefined;
    await rig.subject
      .transaction(async (tx) => {
        kept = await outbox.reserve(tx, ["x"]);
        undo();
      })
      .catch(ignore);
    await assert.rejects((kept as Reservation).dedupe(claim));
    await rig.subject.transaction(async (tx) => {
      const reservation = await outbox.reserve(tx, ["x"]);
      assert.equal(await reservation.dedupe(claim), undefined);
      await reservation.cancel();
    });
  },

  async "a standby row that is postponed waits longer, and never shorter"(rig) {
    const { outbox } = rig.session;
    const add = async (name: string, delay: number): Promise<readonly string[]> => {
      const row = { type: "t", key: undefined, to: undefined, body: "{}", token: name, delay };
      const [result] = await outbox.dedupe([{ name, id: name, window: 60_000, standby: { targets: ["x"], row } }]);
      return (result as { rows: readonly string[] }).rows;
    };
    await outbox.postpone(await add("long", 600_000), 1);
    await outbox.postpone(await add("postponed", 1000), 600_000);
    await add("left", 1000);
    await until(async () => (await outbox.stats()).depth > 0);
    assert.equal((await outbox.stats()).delayed, 2);
  },

  async "a dedupe value is free after its window, and a sweep spares those within theirs"(rig) {
    const [brief, lasting] = [rig.bus({ dedupeWindow: 20 }), rig.bus()];
    await lasting.publish(Keyed, step(1), { dedupe: "lasting" });
    await brief.publish(Keyed, step(1), { dedupe: "brief" });
    await until(async () => !(await brief.publish(Keyed, step(1), { dedupe: "brief" })).duplicate);
    await rig.session.outbox.sweep();
    assert.equal((await brief.publish(Keyed, step(1), { dedupe: "lasting" })).duplicate, true);
    await rig.session.clear();
    assert.equal((await brief.publish(Keyed, step(1), { dedupe: "lasting" })).duplicate, false);
  },
};
