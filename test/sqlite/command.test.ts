import { readdirSync } from "node:fs";
import { afterAll, expect, it } from "vitest";
import { Keyed, Rig, until } from "../../src/testing/conformance/rig.ts";
import { sqlite, sqliteStore } from "../../src/transports/sqlite/index.ts";
import { itServesOperators } from "../cli/on-broker.ts";
import { commandOn, jsonLines } from "../cli/run.ts";
import { describeWith } from "../support/requires.ts";
import { hasSqlite, SqliteFolder } from "../support/sqlite-folder.ts";

describeWith("better-sqlite3", hasSqlite, "the command on SQLite", () => {
  const files = new SqliteFolder();
  afterAll(() => files[Symbol.asyncDispose]());

  itServesOperators(
    () => files.url,
    async () => readdirSync(files.folder),
  );

  it.concurrent("finds a store in a file of the user's, by --store or by the URL", async () => {
    const path = `${files.folder}/c++ & app.db`;
    const store = sqliteStore(path);
    await using rig = new Rig(sqlite(files.path));
    const bus = await rig.instance(() => {}, { store });
    await store.transaction((tx) => bus.send("nobody", Keyed, { key: "a", n: 1 }, { tx }));
    await until(async () => (await bus.stats()).outbox?.refused === 1);
    const results = await Promise.all([
      commandOn(files.url, rig.namespace).run("refused", "list", "--json", "--store", `sqlite:${path}`),
      commandOn(`${files.url}?store=${path.replace("&", "%26")}`, rig.namespace).run("refused", "list", "--json"),
    ]);
    for (const { stdout } of results) expect(jsonLines(stdout)).toMatchObject([{ group: "nobody" }]);
  });
});
