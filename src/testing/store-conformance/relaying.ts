/** What a relay counts on, and which no single bus can show. */
import assert from "node:assert/strict";
import type { OutboxRow, RelayLease } from "../../index.ts";
import { until } from "../conformance/rig.ts";
import type { StoreCases, StoreRig } from "./rig.ts";

const leaseOf = (holder: string, duration = 60_000): RelayLease => ({ holder, targets: ["t"], duration });
const bodiesOf = (rows: readonly OutboxRow[]): string[] => rows.map(({ body }) => body);

/** A body's first letter is its key. */
async function stock({ subject, session }: StoreRig, bodies: readonly string[], target = "t"): Promise<void> {
  await session.ready();
  await subject.transaction(async (tx) => {
    for (const body of bodies) {
      const row = { type: "x", key: body[0], to: undefined, delay: undefined, body, token: body };
      await session.outbox.write(tx, [target], row);
    }
  });
}

export const relaying: StoreCases = {
  async "one relay at a time has the lease, and only while rows are due"(rig) {
    const { outbox } = rig.session;
    await stock(rig, ["z1"], "another");
    assert.deepEqual(await outbox.claim(leaseOf("idle")), []);
    await stock(rig, ["a1", "a2"]);
    const rivals = [leaseOf("one"), leaseOf("two")];
    const claims = await Promise.all(rivals.map((lease) => outbox.claim(lease)));
    assert.equal(claims.flat().length, 1);
    const winner = rivals[claims.findIndex((terms) => terms.length > 0)] as RelayLease;
    const [first] = (await outbox.read(winner, 10, [])).rows as [OutboxRow];
    assert.equal(await outbox.settle(winner, [first.id], true), true);
    assert.deepEqual(await outbox.claim(leaseOf("next")), claims.flat(), "a lease that was given back keeps its term");
    assert.deepEqual(bodiesOf((await outbox.read(leaseOf("next"), 10, [])).rows), ["a2"]);
  },

  async "a relay whose lease has passed to another deletes nothing, and its term is named"(rig) {
    const { outbox } = rig.session;
    await stock(rig, ["a1"]);
    const [late, heir] = [leaseOf("late", 50), leaseOf("heir")];
    const [lapsed] = await outbox.claim(late);
    const ids = (await outbox.read(late, 10, [])).rows.map(({ id }) => id);
    let terms: string[] = [];
    await until(async () => {
      terms = await outbox.claim(heir);
      return terms.length > 0;
    });
    assert.deepEqual(terms.slice(1), [lapsed]);
    assert.notEqual(terms[0], lapsed);
    assert.equal(await outbox.settle(late, ids, true), false);
    assert.deepEqual([(await outbox.stats()).depth, await outbox.claim(leaseOf("third"))], [1, []]);
  },

  async "a read leaves out what is behind a stuck row, and the keys behind the front take turns"(rig) {
    const { outbox } = rig.session;
    const lease = leaseOf("only");
    await stock(rig, ["a1", "a2", "a3", "a4", "b1", "c1", "b2", "b3", "d1"]);
    const front = await outbox.read(lease, 3, []);
    assert.deepEqual([bodiesOf(front.rows), front.isFull], [["a1", "a2", "a3"], true]);
    const stuck = front.rows.slice(0, 1);
    const all = await outbox.read(lease, 100, stuck);
    assert.deepEqual([bodiesOf(all.rows), all.isFull], [["a1", "b1", "c1", "b2", "b3", "d1"], false]);
    const behind = await outbox.readBehind(lease, 6, [], front.rows, undefined);
    assert.deepEqual(bodiesOf(behind.rows), ["b1", "c1", "b2", "d1"]);
    const seen = new Set<string>();
    let cursor: string | undefined;
    for (let turn = 0; turn < 4; turn++) {
      const next = await outbox.readBehind(lease, 1, [], front.rows, cursor);
      for (const body of bodiesOf(next.rows)) seen.add(body);
      cursor = next.cursor;
    }
    assert.deepEqual([...seen].sort(), ["b1", "c1", "d1"]);
  },

  async "a namespace is cleared apart from the others"(rig) {
    const { session, subject, namespace } = rig;
    const other = subject.store.session(`${namespace}-other`, false);
    try {
      await stock(rig, ["a1"]);
      await session.inbox.enter("g", "first");
      assert.deepEqual(await other.users(), { targets: [], groups: [] });
      await other.clear();
      assert.deepEqual(await session.users(), { targets: ["t"], groups: ["g"] });
      await session.clear();
      assert.deepEqual(await session.users(), { targets: [], groups: [] });
    } finally {
      await other.close();
    }
  },
};
