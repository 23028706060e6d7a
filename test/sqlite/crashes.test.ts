/** All that mostly waits, side by side. */
import { describe, expect, it, vi } from "vitest";
import { sleep } from "../../src/support/time.ts";
import { Keyed, Loose, latch, Rig, statsOf, until } from "../../src/testing/conformance/rig.ts";
import { sqlite } from "../../src/transports/sqlite/index.ts";
import { expectDemoPasses } from "../demo/run-demo.ts";
import { crashScenarios } from "../scenarios/crashes.ts";
import { faultScenarios } from "../scenarios/faults.ts";
import { expectLevelHeap } from "../scenarios/growth.ts";
import { type Stage, scenariosOn } from "../scenarios/stage.ts";
import { describeWith } from "../support/requires.ts";
import { launchSqlite } from "../support/sqlite-broker.ts";
import { hasSqlite, SqliteFolder, sqlOn } from "../support/sqlite-folder.ts";

vi.setConfig({ maxConcurrency: 8 });

const pathOf = ({ broker }: Stage) => broker.url.slice("sqlite:".length);

function rosterOf(stage: Stage) {
  const text = "SELECT value FROM records WHERE namespace = ? AND key = 'roster.g'";
  return JSON.parse(sqlOn(pathOf(stage), text, stage.namespace)[0].value);
}

describeWith("better-sqlite3", hasSqlite, "on SQLite", () => {
  // Three of these outlast a claim and the look that would find it lapsed.
  describe.concurrent("faults", () => faultScenarios(launchSqlite, { ackDeadline: 3500 }));
  describe.concurrent("crashes", () => crashScenarios(launchSqlite));

  describe.concurrent("a process's lease", () => {
    const scenario = scenariosOn(launchSqlite, "concurrent");

    scenario("is not waited out when the process is killed", async (stage) => {
      const victim = await stage.worker({ quirks: { loose: "hang" } });
      await stage.bus().publish(Loose, { key: "loose", n: 1 });
      await victim.until(() => victim.said("begin").length === 1);
      await victim.kill();
      sqlOn(pathOf(stage), "UPDATE claims SET expires = expires + 3600000 WHERE namespace = ?", stage.namespace);
      const heard: unknown[] = [];
      const heir = await stage.consumer("step.*", {}, (step) => heard.push(step));
      const { members, owners } = rosterOf(stage);
      expect(members).toHaveLength(1);
      expect(owners).toEqual(new Array(16).fill(members[0].id));
      await until(() => heard.length === 1);
      expect((await statsOf(heir, "g")).instances).toBe(1);
    });

    scenario("holds while the process is only frozen", async (stage) => {
      const frozen = await stage.worker();
      await stage.broker.betweenWrites?.(() => frozen.freeze());
      // With the same bindings, or its start would wait for the frozen one to learn of them.
      await stage.consumer("step.*", {}, () => {});
      const { members, owners } = rosterOf(stage);
      expect([members.length, owners]).toEqual([2, new Array(16).fill(members[0].id)]);
    });
  });

  describe.concurrent("a file that another writer keeps locked", () => {
    scenariosOn(launchSqlite, "concurrent")("is an outage that blocks no timer and loses nothing", async (stage) => {
      const heard: number[] = [];
      const bus = await stage.consumer(Keyed, {}, ({ n }) => heard.push(n));
      await stage.broker.stop("clean");
      const published = Promise.all([1, 2, 3].map((n) => bus.publish(Keyed, { key: "k", n })));
      let turns = 0;
      await until(() => ++turns && stage.codes().includes("UNAVAILABLE"));
      expect(turns).toBeGreaterThan(10);
      expect(bus.health().problems.join()).toContain("kept it locked");
      await stage.broker.start();
      await published;
      await until(() => heard.length === 3 && bus.health().ok);
      expect(heard).toEqual([1, 2, 3]);
    });
  });

  it.concurrent("a transaction that waits for a second one fails, and handlers wait out both at no cost", async () => {
    await using files = new SqliteFolder();
    const transport = sqlite(files.path);
    await using rig = new Rig(transport);
    const [attempts, locked] = [[] as number[], latch()];
    const bus = await rig.consumer(Keyed, { inbox: true }, async ({ n }, { tx, attempt }) => {
      attempts.push(attempt);
      if (n === 1) await tx.query("SELECT 1");
    });
    const outer = transport.store.transaction(async (tx) => {
      await tx.query("SELECT 1");
      locked.open();
      await until(() => attempts.length === 2);
      await sleep(100);
      await transport.store.transaction((inner) => inner.query("SELECT 2"));
    });
    await locked.opened;
    await Promise.all([1, 2].map((n) => bus.publish(Keyed, { key: `k${n}`, n })));
    await expect(outer).rejects.toMatchObject({
      code: "UNAVAILABLE",
      message: expect.stringContaining("pass its tx on"),
    });
    await until(() => bus.health().groups[0]?.handled === 2);
    expect([attempts, rig.errors]).toEqual([[1, 1], []]);
  });

  describe("in whole programs", () => {
    it("the heap levels off over many reads, keys and buses", async () => {
      await using files = new SqliteFolder();
      await expectLevelHeap(files.url, { reads: 1000, keys: 10_000, buses: 20 });
    });

    it("the demo keeps every ticket in order through a SIGKILL", async () => {
      await using files = new SqliteFolder();
      await expectDemoPasses(files.url);
    });
  });
});
