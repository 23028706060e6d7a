import { expect, it } from "vitest";
import { type Bus, type Group, memory } from "../../src/index.ts";
import { Keyed, Loose, range, until, untilSettled } from "../../src/testing/conformance/rig.ts";
import { eventStore } from "../../src/transports/eventstore/index.ts";
import { postgresStore } from "../../src/transports/postgres/index.ts";
import { printMigrations } from "../../src/transports/postgres/storage/migrate.ts";
import { STORE_MIGRATIONS } from "../../src/transports/postgres/store/migrations.ts";
import { Scene } from "../eventstore/scene.ts";
import { postgresPath } from "../support/postgres-server.ts";
import { describeWith } from "../support/requires.ts";
import { expectDeletedGroupsIdsDoNotCount, inboxGroup, isHandled } from "./deleted-group.ts";
import { Desk, usePostgres } from "./desk.ts";

/** What 0.1.0 runs for an event. It calls the handler if this adds a row. */
const recordAsReleased = ({ namespace }: Desk, id: string) =>
  `INSERT INTO lanebus.inbox VALUES ('${namespace}', 'g', sha256('${id}'), now() + interval '1 day') ON CONFLICT DO NOTHING RETURNING 1`;

describeWith("postgres", postgresPath, "what the inbox takes for a repeat", () => {
  const db = usePostgres();

  it.concurrent.each(["on", "onBatch"])("is the same source, type and id, with %s", async (how) => {
    await using desk = await Desk.on(db.server);
    const seen: string[] = [];
    const see = ({ source, type }: { source: string; type: string }) => seen.push(`${source} ${type}`);
    const define = (bus: Bus) => {
      const group = bus.group("g", { inbox: true, ordered: false });
      if (how === "on") group.on("*", (_, ctx) => see(ctx));
      else group.onBatch("*", (_, { events }) => events.map(see), { size: 8, wait: 60_000 });
    };
    const bus = await desk.instance(define);
    const senders = ["a", "b", "a", "b"].map((service) => desk.bus({ service }));
    const id = "\0long".repeat(20);
    await Promise.all(
      senders.flatMap((sender) => [Keyed, Loose].map((event) => sender.publish(event, { key: "a", n: 1 }, { id }))),
    );
    await untilSettled(bus, "g");
    expect(seen.sort()).toEqual(["a step.keyed", "a step.loose", "b step.keyed", "b step.loose"]);
    expect(bus.health().groups).toMatchObject([{ handled: 4, duplicates: 4 }]);
  });

  it.concurrent("is an id that 0.1.0 has stored, or is storing, and 0.1.0 knows ours", async () => {
    await using desk = await Desk.on(db.server);
    const bus = await desk.instance(inboxGroup);
    const { tx, commit } = await desk.begin();
    await tx.query(recordAsReleased(desk, "old"));
    const racing = isHandled(bus, "old");
    await until(() => desk.count("pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"));
    await commit();
    expect([await racing, await isHandled(bus, "old"), await isHandled(bus, "new")]).toEqual([false, false, true]);
    expect(await desk.rows(recordAsReleased(desk, "new"))).toEqual([]);
  });

  it.concurrent("is an id that 0.1.0 was storing while its table was upgraded", async () => {
    await using desk = await Desk.on(db.server);
    await desk.rows(printMigrations("lanebus", { ...STORE_MIGRATIONS, steps: STORE_MIGRATIONS.steps.slice(0, 2) }));
    const { tx, commit } = await desk.begin();
    await tx.query(recordAsReleased(desk, "old"));
    const starting = desk.instance(inboxGroup);
    await until(() => desk.count("pg_locks WHERE relation = 'lanebus.inbox'::regclass AND NOT granted"));
    await commit();
    const bus = await starting;
    expect([await isHandled(bus, "old"), await isHandled(bus, "new")]).toEqual([false, true]);
    expect(await desk.count("lanebus.inbox")).toBe(2);
  });

  it.concurrent.each([
    ["first", [1000, 1], [false, true]],
    ["second", [1, 1000], [true, false]],
  ])("is an event until its own expiry, when the %s of two with one id lasts longer", async (_, hours, areNew) => {
    await using desk = await Desk.on(db.server);
    const sessionFor = (hour: number) =>
      postgresStore(desk.pool, { inboxRetention: hour * 3_600_000 }).session(desk.namespace, false);
    const { inbox, sagas } = sessionFor(1);
    const owner = await inbox.enter("g", undefined);
    const isNew = async (type: number) => {
      const event = { source: "s", type: `t${type}`, id: "shared" };
      const [loaded] = await sagas.load(owner, [{ key: "a", event }]);
      const transaction = await sessionFor(hours[type] ?? 1).inbox.begin(owner, undefined);
      const recorded = await transaction.record([event]);
      await transaction.commit();
      expect(loaded?.isHandled).toBe(recorded.size === 0);
      return recorded.size === 1;
    };
    for (const type of range(3)) expect([await isNew(type), await isNew(type)]).toEqual([true, false]);
    await desk.rows("UPDATE lanebus.inbox SET expires_at = expires_at - interval '2 hours'");
    await inbox.sweep();
    expect(await desk.rows(recordAsReleased(desk, "shared"))).toEqual([]);
    expect([await isNew(0), await isNew(1)]).toEqual(areNew);
  });

  it.concurrent("is no id of a deleted group", async () => {
    await using desk = await Desk.on(db.server);
    await expectDeletedGroupsIdsDoNotCount(desk);
  });

  it.concurrent("is an id from before the broker lost its records, but not from before a deletion", async () => {
    await using desk = await Desk.on(db.server);
    const afresh = () => desk.instance(inboxGroup, { transport: memory() });
    const first = await desk.instance(inboxGroup);
    await isHandled(first, "first");
    await desk.rows(recordAsReleased(desk, "old"));
    expect(await isHandled(await afresh(), "first")).toBe(false);
    await desk.bus({ store: undefined }).deleteGroup("g");
    const second = await desk.instance(inboxGroup);
    expect([await isHandled(second, "second"), await isHandled(second, "old")]).toEqual([true, true]);
    const third = await afresh();
    expect([await isHandled(third, "first"), await isHandled(third, "second")]).toEqual([true, false]);
    await second.deleteGroup("g");
    expect(await desk.count("lanebus.inbox")).toBe(0);
  });

  it.concurrent("is no id that a deleted group commits late", async () => {
    await using desk = await Desk.on(db.server);
    const { inbox } = postgresStore(desk.pool).session(desk.namespace, false);
    const begin = async (incarnation?: string) => inbox.begin(await inbox.enter("g", incarnation), undefined);
    const events = [{ source: "s", type: "t", id: "1" }];
    const late = await begin();
    await late.record(events);
    await inbox.enter("g", "second");
    await late.commit();
    const again = await begin("second");
    const recorded = await again.record(events);
    await again.discard();
    expect(recorded).toEqual(new Set([0]));
  });

  it.concurrent("follows a group that was replaced while this instance was paused", async () => {
    await using desk = await Desk.on(db.server);
    let group: Group | undefined;
    const paused = await desk.instance((bus) => (group = inboxGroup(bus)));
    await group?.pause();
    await desk.bus({ store: undefined }).deleteGroup("g");
    const other = await desk.instance(inboxGroup);
    await isHandled(other, "1");
    await other.stop();
    await group?.resume();
    expect(await isHandled(paused, "1")).toBe(false);
  });

  it.concurrent("is no id of a deleted group on Event Store", async () => {
    await using scene = await Scene.set();
    await using desk = await Desk.on(db.server, eventStore({ url: scene.url, pollInterval: 30 }));
    await scene.write(range(3));
    for (const _ of range(2)) {
      const options = { inbox: true, external: scene.stream, from: "beginning" } as const;
      const bus = await desk.instance((bus) => bus.group("g", options).on("*", () => {}));
      await until(() => bus.health().groups.some(({ handled, duplicates }) => handled + duplicates === 3));
      expect(bus.health().groups).toMatchObject([{ handled: 3 }]);
      await bus.stop();
      await desk.bus({ store: undefined }).deleteGroup("g");
    }
  });
});
