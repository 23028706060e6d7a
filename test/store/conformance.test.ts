import { afterAll, beforeAll, describe, it } from "vitest";
import { type StoreUnderTest, storeConformanceCases } from "../../src/testing/index.ts";
import { postgresStore } from "../../src/transports/postgres/index.ts";
import { expectHeldValueHoldsUpNoOther } from "../support/held-dedupe.ts";
import { postgresPath } from "../support/postgres-server.ts";
import { describeWith } from "../support/requires.ts";
import { Desk, usePostgres } from "./desk.ts";
import { KITS, type Kit } from "./orms.ts";
import { expectBurstOfTimersIsReadInParts, expectSagaReadsOnlyItsRows, sagasOnPostgres } from "./sagas.ts";

describeWith("postgres", postgresPath, "postgresStore", () => {
  const db = usePostgres();
  let desk: Desk;
  let orm: Kit;
  beforeAll(async () => {
    desk = await Desk.on(db.server, undefined, 30);
    orm = await KITS.TypeORM(desk.url);
  });
  afterAll(() => Promise.all([desk[Symbol.asyncDispose](), orm.close()]));

  const subjects = {
    pg: () => ({
      outside: desk.pool,
      async transaction(work) {
        const { tx, commit, rollback } = await desk.begin();
        await work(tx).then(commit, (error) => rollback().then(() => Promise.reject(error)));
      },
    }),
    "an ORM": () => ({
      orm: orm.adapt(orm.root),
      outside: orm.adapt(orm.root),
      transaction: (work) => orm.transaction((tx) => work(orm.adapt(tx))),
    }),
  } satisfies Record<string, () => Omit<StoreUnderTest, "store">>;

  describe.each(Object.entries(subjects))("with %s", (_, subject) => {
    for (const { name, run } of storeConformanceCases()) {
      it.concurrent(name, () => run({ store: postgresStore(desk.pool), ...subject() }));
    }
  });

  it.concurrent("lets other publishes pass one whose dedupe value an open transaction has", () =>
    expectHeldValueHoldsUpNoOther({ store: postgresStore(desk.pool), ...subjects.pg() }));

  it.each([false, true])(
    "reads no more for a saga's other keys, events and timers; analysed while small: %s",
    (analyse) => expectSagaReadsOnlyItsRows(db.server, analyse),
  );

  it("sends a burst of timers without reading them all, though it was analysed while nearly empty", () =>
    expectBurstOfTimersIsReadInParts(db.server));

  sagasOnPostgres(() => desk);
});
