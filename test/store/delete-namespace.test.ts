import { expect, it } from "vitest";
import { type Bus, memory } from "../../src/index.ts";
import { Keyed, Rig, until } from "../../src/testing/conformance/rig.ts";
import { postgres } from "../../src/transports/postgres/index.ts";
import { namespaceRows } from "../support/postgres-rows.ts";
import { postgresPath, sql } from "../support/postgres-server.ts";
import { describeWith } from "../support/requires.ts";
import { Desk, usePostgres } from "./desk.ts";

const refusal = (reason: RegExp) => ({ code: "CONFLICT", message: expect.stringMatching(reason) });

/** Passes one event through the outbox and an inbox, and stops. */
async function trade(desk: Desk, namespace = desk.namespace) {
  const bus = await desk.instance((bus) => bus.group("g", { inbox: true }).on(Keyed, () => {}), { namespace });
  await desk.commitStep(bus, "a", 1);
  await until(() => bus.health().groups[0]?.handled === 1);
  await desk.untilRelayed();
  await bus.stop();
}

const groupsOf = async (bus: Bus) => (await bus.stats().finally(() => bus.stop())).groups.map(({ name }) => name);

describeWith("postgres", postgresPath, "deleteNamespace and the store", () => {
  const db = usePostgres();

  it.concurrent("deletes the namespace's rows, however many, and no other's", async () => {
    await using desk = await Desk.on(db.server);
    await trade(desk, "other");
    const others = await namespaceRows(desk.url);
    await trade(desk);
    const fill = "INSERT INTO lanebus.inbox SELECT $1, 'g', int4send(n), 'infinity' FROM generate_series(1, 12000) n";
    await sql(desk.url, fill, [desk.namespace]);
    await desk.bus().deleteNamespace();
    expect(others).toContain("inbox other");
    expect(await namespaceRows(desk.url)).toEqual(others);
  });

  it.concurrent("deletes nothing while the outbox holds events, unless it is told to", async () => {
    await using desk = await Desk.on(db.server);
    await trade(desk);
    await desk.stock(["a"], 2);
    await expect(desk.bus().deleteNamespace()).rejects.toMatchObject(refusal(/2 due, 0 delayed and 0 refused/));
    expect([await desk.count("lanebus.outbox"), await groupsOf(desk.bus())]).toEqual([2, ["g"]]);
    await desk.bus().deleteNamespace({ storeRows: "delete" });
    expect(await namespaceRows(desk.url)).toEqual([]);
  });

  it.concurrent("can keep the rows, and delete them once the broker has forgotten the namespace", async () => {
    await using desk = await Desk.on(db.server);
    await trade(desk);
    const rows = await namespaceRows(desk.url);
    await desk.bus().deleteNamespace({ storeRows: "keep" });
    await expect(desk.bus().deleteNamespace()).rejects.toMatchObject({ code: "UNKNOWN_NAMESPACE" });
    expect(await namespaceRows(desk.url)).toEqual(rows);
    await desk.bus().deleteNamespace({ storeRows: "delete" });
    expect(await namespaceRows(desk.url)).toEqual([]);
  });

  it.concurrent("on PostgreSQL, spares the rows of a namespace of the same name on another broker", async () => {
    await using desk = await Desk.on(db.server, memory());
    await trade(desk);
    const rows = await namespaceRows(desk.url);
    const onPostgres = () => desk.bus({ transport: postgres(desk.url), store: undefined });
    const old = onPostgres();
    await old.setup();
    await expect(old.deleteNamespace()).rejects.toMatchObject(refusal(/inbox of group "g"/));
    const namesake = onPostgres();
    namesake.group("g").on(Keyed, () => {});
    await namesake.setup();
    await expect(namesake.deleteNamespace()).rejects.toMatchObject(refusal(/outbox for another broker/));
    await onPostgres().deleteNamespace({ storeRows: "keep" });
    expect(await namespaceRows(desk.url)).toEqual(rows);
  });

  it.concurrent("is refused while a bus that only publishes is connected, but outwaits a dead one", async () => {
    const url = await db.server.createDatabase();
    await using rig = new Rig(postgres(url));
    const publisher = rig.bus();
    await publisher.publish(Keyed, { key: "a", n: 1 });
    const readLeader = "SELECT value FROM lanebus.ledger WHERE key = 'keeper'";
    await until(async () => (await sql(url, readLeader)).length > 0);
    await expect(rig.bus().deleteNamespace()).rejects.toMatchObject(refusal(/a bus that is still connected/));
    const [{ value }] = await sql(url, readLeader);
    await publisher.stop();
    await sql(url, "UPDATE lanebus.ledger SET value = $1 WHERE key = 'keeper'", [value]);
    await rig.bus().deleteNamespace();
    expect(await namespaceRows(url)).toEqual([]);
  });
});
