import { expect, it } from "vitest";
import { Keyed, Loose, range, until } from "../../src/testing/conformance/rig.ts";
import { postgres } from "../../src/transports/postgres/index.ts";
import { Desk, numbers, usePostgres } from "../store/desk.ts";
import { postgresPath, sql } from "../support/postgres-server.ts";
import { describeWith } from "../support/requires.ts";
import { commandOn, jsonLines, Run } from "./run.ts";

describeWith("postgres", postgresPath, "the command and the outbox", () => {
  const db = usePostgres();

  /** Three events in the outbox for a group that does not exist. */
  async function refuseThree(desk: Desk, options = {}) {
    const bus = await desk.instance(() => {}, options);
    await desk.commit(async (tx) => {
      for (const n of [1, 2, 3]) await bus.send("later", Keyed, { key: "a", n }, { tx });
    });
    await until(async () => (await bus.stats()).outbox?.refused === 3);
  }

  it.concurrent("lists, drops and replays refused events, in the schema that the URL names", async () => {
    const url = await db.server.createDatabase();
    await using desk = new Desk(url, postgres({ url, schema: "events" }));
    await refuseThree(desk, { store: undefined });
    const { run } = commandOn(`${url}?schema=public&lanebus_schema=events`, desk.namespace);
    const [table, json, unasked, plain] = await Promise.all([
      run("refused", "list", "--limit", "1"),
      run("refused", "list", "--json"),
      run("refused", "drop", "--all"),
      commandOn(url, desk.namespace).run("refused", "list"),
    ]);
    expect(table.stdout).toMatch(/^ID +REFUSED AT +TYPE +KEY +SENT TO +ERROR\n\d+ +\S+Z +step.keyed +a +later +.+\n$/);
    expect(unasked).toMatchObject({ code: 2, stderr: expect.stringMatching(/3 refused events .* add --yes/) });
    expect(plain.code).toBe(3);
    const refused = jsonLines(json.stdout);
    expect(numbers(refused.map(({ event }) => event.data))).toEqual([1, 2, 3]);
    const dropped = await run("refused", "drop", refused[1].id, "999999", "--yes");
    expect(dropped).toMatchObject({ code: 3, stdout: "Dropped 1 refused event.\n" });
    const heard = await desk.listen("later");
    expect((await run("refused", "replay", "--all", "--json")).stdout).toBe('{"replayed":2}\n');
    await until(() => heard.length === 2);
    expect(numbers(heard)).toEqual([1, 3]);
    expect(await sql(url, "SELECT FROM pg_namespace WHERE nspname = 'lanebus'")).toEqual([]);
  });

  it.concurrent("shows a key of a saga, and the schedules", async () => {
    const url = await db.server.createDatabase();
    await using desk = new Desk(url, postgres(url));
    const bus = desk.bus({ store: undefined });
    bus.schedule("yearly", { cron: "0 0 1 1 *" }, Loose, () => ({ key: "", n: 0 }));
    bus
      .saga("s")
      .onTimer("late", () => {})
      .on(Keyed, (_, ctx) => {
        ctx.state = { note: "\u202e" };
        ctx.setTimer("late", new Date("2099-01-01"));
      });
    await bus.start();
    await bus.publish(Keyed, { key: "a", n: 1 });
    await until(() => bus.inspect("s", "a"));
    const { run } = commandOn(url, desk.namespace);
    const [key, absent, schedules] = await Promise.all([
      run("saga", "s", "a"),
      run("saga", "s", "b", "--json"),
      run("schedules"),
    ]);
    expect(key.stdout).toBe('{\n  "note": "\\u202e"\n}\n\nTIMER  DUE AT\nlate   2099-01-01T00:00:00Z\n');
    expect(absent).toMatchObject({ code: 3, stderr: expect.stringContaining("NOT_FOUND") });
    const [found, asJson, nothing] = await Promise.all([run("key", "a"), run("key", "a", "--json"), run("key", "b")]);
    expect(found.stdout).toContain(`Saga state:\n${key.stdout}`);
    expect(JSON.parse(asJson.stdout).groups).toMatchObject([{ group: "s", saga: { state: { note: "\u202e" } } }]);
    expect(nothing.stdout).toMatch(/^Nothing was found of key "b"\.\n/);
    expect(schedules.stdout).toMatch(/^SCHEDULE .+ NEXT\nyearly +0 0 1 1 \* +UTC +- +\d+-01-01T00:00:00Z\n$/);
  });

  it.concurrent("drops the refused events that it asked about, and none that was refused later", async () => {
    const url = await db.server.createDatabase();
    await using desk = new Desk(url, postgres(url));
    await refuseThree(desk, { store: undefined });
    const { env } = commandOn(url, desk.namespace);
    const terminal = { ...env, NODE_OPTIONS: "--import=data:text/javascript,process.stdin.isTTY=true" };
    const asking = await new Run(["refused", "drop", "--all"], terminal).untilSays("3 refused events");
    const refused = desk.bus({ store: undefined }).refused();
    const [{ id = "" } = {}] = await refused.list();
    await refused.replay([id]);
    await until(async () => (await refused.list()).length === 3);
    expect(await asking.finish("y\n")).toMatchObject({ code: 0, stdout: "Dropped 2 refused events.\n" });
    expect(await refused.list()).toMatchObject([{ id }]);
  });

  it.concurrent("reads large refused events a few at a time, and lists them all", async () => {
    const url = await db.server.createDatabase();
    await using desk = new Desk(url, postgres(url));
    const bus = await desk.instance(() => {});
    await desk.commit(async (tx) => {
      for (const n of range(12)) await bus.send("later", Loose, { key: "x".repeat(999_000), n }, { tx });
    });
    await desk.untilRelayed();
    const page = await bus.refused().list();
    expect([page.length, (await bus.refused().list({ after: page.at(-1)?.id })).length]).toEqual([9, 3]);
    const { run } = commandOn(url, desk.namespace);
    const outputs = await Promise.all(["9", "12", "50"].map((limit) => run("refused", "list", "--limit", limit)));
    expect(outputs.map(({ stdout }) => stdout.match(/^\d+ /gm)?.length)).toEqual([9, 12, 12]);
    expect(outputs.map(({ stdout, stderr }) => /There are more/.test(stdout + stderr))).toEqual([true, false, false]);
  });

  it.concurrent("reads a store that is apart from the broker, and creates nothing in a wrong one", async () => {
    const broker = await db.server.createDatabase();
    await using desk = await Desk.on(db.server, postgres(broker));
    await refuseThree(desk);
    const { run } = commandOn(broker, desk.namespace);
    const [groups, mistyped, foreign] = await Promise.all([
      run("groups", "--store", desk.url),
      run("refused", "list", "--store", `${desk.url}?lanebus_schema=typo`),
      run("refused", "list", "--store", "mysql://db.invalid"),
    ]);
    expect(groups.stdout).toContain("3 refused");
    expect(mistyped).toMatchObject({ code: 3, stderr: expect.stringContaining('no outbox in schema "typo"') });
    expect(foreign.code).toBe(2);
    expect(await desk.count("pg_namespace WHERE nspname = 'typo'")).toBe(0);
  });
});
