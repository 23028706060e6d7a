import { expect } from "vitest";
import { partitionOf } from "../../src/event/partition.ts";
import { PermanentError } from "../../src/index.ts";
import { sleep } from "../../src/support/time.ts";
import { History } from "../../src/testing/conformance/history.ts";
import {
  Keyed,
  keysNamed,
  Loose,
  publishSteps,
  range,
  type Step,
  statsOf,
  until,
  untilCount,
  untilSettled,
} from "../../src/testing/conformance/rig.ts";
import { expectCleanExit } from "./exit.ts";
import { expectNoSkips, type Launch, nameOf, SLACK, scenariosOn, TAKEOVER_TIME, type Worker } from "./stage.ts";

/** Processes that die, freeze, exit or have the wrong time. They share one broker. */
export function crashScenarios(launch: Launch) {
  const scenario = scenariosOn(launch, "concurrent");

  for (const [kind, event] of Object.entries({
    keyed: Keyed,
    unkeyed: Loose,
    "unkeyed, in batches": Loose,
  })) {
    scenario(`an event that kills the process becomes a dead letter, and no other does (${kind})`, async (stage) => {
      const bus = stage.bus();
      bus.group("g").on("step.*", () => {});
      await bus.setup();
      const neighbours = keysNamed(200).filter((key) => partitionOf(key, 16) === partitionOf("poison", 16));
      const keys = [
        ...neighbours.slice(0, 3),
        "poison",
        ...neighbours.slice(3, 6),
        ...keysNamed(10).map((k) => `x${k}`),
      ];
      await publishSteps(bus, keys, 3, event);
      const workers: Worker[] = [];
      const handled = () => new Set(workers.flatMap((worker) => worker.said("end") as Step[]).map(nameOf));
      const unhandled = event === Keyed ? 3 : 1;
      const done = async () => handled().size === keys.length * 3 - unhandled && (await statsOf(bus, "g")).dead > 0;
      do {
        expect(workers.length).toBeLessThan(8);
        const worker = stage.spawn({
          group: { retry: { attempts: 3 } },
          quirks: { poison: "crash" },
          batched: kind.endsWith("batches"),
        });
        workers.push(worker);
        await worker.until(async () => worker.exit !== undefined || (await done()));
      } while (workers.at(-1)?.exit !== undefined);
      await untilSettled(bus, "g");
      const letters = await bus.deadLetters("g").list();
      expect(letters.map(({ event, reason }) => [event.data, reason])).toEqual([[{ key: "poison", n: 1 }, "crashed"]]);
      await until(async () => (await bus.stats()).groups[0]?.parked.events === unhandled - 1);
      expect(new Set(workers.slice(0, -1).map((worker) => worker.exit))).toEqual(new Set(["SIGKILL"]));
    });
  }

  scenario("a replay that is killed midway loses nothing, and the next one goes ahead", async (stage) => {
    const seen = new Set<string>();
    let broken = true;
    const bus = await stage.instance((bus) =>
      bus
        .group("failing")
        .on(Keyed, (step) => (broken ? Promise.reject(new PermanentError("No")) : seen.add(nameOf(step)))),
    );
    await publishSteps(bus, keysNamed(300), 2);
    await until(async () => (await statsOf(bus, "failing")).dead === 300);
    broken = false;
    const worker = await stage.worker();
    worker.tell({ dieReplaying: "failing" });
    await worker.until(() => worker.exit === "SIGKILL");
    const signal = AbortSignal.timeout(TAKEOVER_TIME + SLACK);
    expect(await bus.deadLetters("failing").replay("all", { signal })).toBe(300);
    await until(() => seen.size === 600);
  });

  for (const [when, pause] of Object.entries({ "at once": 0, "after the lease": TAKEOVER_TIME })) {
    scenario(`a killed instance's key resumes at its first unfinished event, replaced ${when}`, async (stage) => {
      // Its acks go past the unfinished events of "k", and the broker has them before the kill.
      const other = keysNamed(200).find((key) => partitionOf(key, 16) === partitionOf("k", 16)) as string;
      const victim = await stage.worker({ quirks: { k: "hang", loose: "hang" } });
      const bus = stage.bus();
      await Promise.all([publishSteps(bus, ["k", other], 5), bus.publish(Loose, { key: "loose", n: 1 })]);
      await victim.until(() => victim.said("begin").length === 7 && victim.said("end").length === 5);
      await until(async () => (await statsOf(bus, "g")).backlog <= 6);
      await victim.kill();
      await Promise.all(range(5, 6).flatMap((n) => ["k", other].map((key) => bus.publish(Keyed, { key, n }))));
      await sleep(pause);
      const history = new History();
      const replacedAt = performance.now();
      await stage.instance((bus) => bus.group("g").on("step.*", (step) => history.run(step as Step)));
      await until(() => history.steps.has("k") && history.steps.has("loose"));
      expect(performance.now() - replacedAt).toBeLessThan(TAKEOVER_TIME + SLACK);
      await untilSettled(bus, "g");
      history.assertExact(["k"], 10);
      expectNoSkips([...range(5, 1), ...(history.steps.get(other) ?? [])], 10);
    });
  }

  scenario("an instance frozen past its lease aborts, starts nothing it held, and undoes nothing", async (stage) => {
    const quirks = { hangs: "hang", wakes: "await-thaw", loose: "await-thaw" } as const;
    const frozen = await stage.worker({ group: { concurrency: 3 }, quirks });
    const keys = ["hangs", "wakes"];
    const publisher = stage.bus();
    await publishSteps(publisher, keys, 5);
    await publisher.publish(Loose, { key: "loose", n: 1 });
    await frozen.until(() => frozen.said("begin").length === 3);
    await publisher.publish(Loose, { key: "waiting", n: 1 });
    await (stage.broker.betweenWrites?.(() => frozen.freeze()) ?? frozen.freeze());
    const history = new History();
    const heir = await stage.instance((bus) => bus.group("g").on("step.*", (step) => history.run(step as Step)));
    await until(
      () => history.count === 12,
      () => history.steps,
    );
    await untilSettled(publisher, "g");
    frozen.thaw();
    await frozen.until(() => frozen.said("aborted").some(({ key }) => key === "hangs"));
    expect(frozen.said("aborted").find(({ key }) => key === "hangs")?.code).toBe("OWNERSHIP_LOST");
    await heir.stop();
    await Promise.all(keys.map((key) => publisher.publish(Keyed, { key, n: 6 })));
    await frozen.until(() => frozen.said("end").filter(({ n }) => n === 6).length === 2);
    await untilSettled(publisher, "g");
    history.assertExact(keys, 5);
    expect((frozen.said("begin").slice(3) as Step[]).map(nameOf).sort()).toEqual(["hangs.6", "wakes.6"]);
  });

  scenario("clocks that are ten minutes out change no delay, expiry, lease or order", async (stage) => {
    const wait = 1500;
    const quirks = { retried: { retryAfter: wait }, "loose-retried": { retryAfter: wait } };
    const workers = await Promise.all(
      [600_000, -600_000].map((skew) => stage.worker({ skew, quirks, group: { ttl: 120_000 } })),
    );
    const said = (what: Parameters<Worker["said"]>[0], key?: string) =>
      workers
        .flatMap((worker) => worker.said(what))
        .filter((report) => key === undefined || report.key === key)
        .sort((a, b) => a.at - b.at);
    const keys = [...keysNamed(24), "retried"];
    for (const n of range(4, 1)) {
      const worker = workers[n % 2] as Worker;
      for (const key of keys) worker.tell({ publish: { key, n }, options: { ttl: 120_000 } });
      await worker.until(() => said("published").length === n * keys.length);
    }
    for (const [index, worker] of workers.entries()) {
      worker.tell({ publish: { key: `delayed${index}`, n: 1 }, options: { delay: wait, ttl: 120_000 } });
      worker.tell({ publish: { key: "loose-retried", n: index + 1 } });
    }
    await until(
      () => said("end").length >= 4 * keys.length + 4,
      () => [said("end").length, said("error")],
    );
    for (const key of keys) expect(said("end", key).map(({ n }) => n)).toEqual(range(4, 1));
    // Timers and the broker's clock are each right to a few milliseconds only.
    const atLeast = wait - 100;
    for (const key of ["delayed0", "delayed1"])
      expect(Number(said("begin", key)[0]?.at) - Number(said("publishing", key)[0]?.at)).toBeGreaterThan(atLeast);
    for (const key of Object.keys(quirks)) {
      const [first, second] = said("begin", key).filter(({ n }) => n === 1);
      expect(Number(second?.at) - Number(first?.at)).toBeGreaterThan(atLeast);
    }
    expect(said("error").filter(({ code }) => code !== "HANDLER_FAILED")).toEqual([]);
    expect(await statsOf(stage.bus(), "g")).toMatchObject({ dead: 0, instances: 2 });
  });

  scenario("a step of a consumer's or a publisher's clock expires no fresh event", async (stage) => {
    const group = { ttl: 600_000 };
    const seen: number[] = [];
    const bus = await stage.instance((bus) => bus.group("h", group).on(Loose, ({ n }) => seen.push(n)));
    const worker = await stage.worker({ group });
    for (const [index, skew] of [3_600_000, -7_200_000].entries()) {
      const n = index + 1;
      worker.tell({ skew });
      worker.tell({ publish: { key: "loose", n } });
      await until(() => seen.includes(n));
      await bus.publish(Keyed, { key: "k", n });
      await worker.until(() => worker.said("end").length === 2 * n);
    }
    expect([seen, worker.said("error")]).toEqual([[1, 2], []]);
  });

  scenario("a process exits by itself after stop", (stage) => expectCleanExit(stage, stage.broker.url, () => {}));

  scenario("a process exits by itself after stop, though its traffic is swallowed", async (stage) => {
    const proxy = await stage.proxy();
    await expectCleanExit(stage, proxy.url, () => proxy.swallow({ newOnesToo: true }));
  });

  scenario("a process exits by itself after stop, while it redials a broker that says nothing", async (stage) => {
    const proxy = await stage.proxy();
    await expectCleanExit(stage, proxy.url, async () => {
      proxy.cut();
      proxy.swallow({ newOnesToo: true });
      await untilCount(proxy.accepted + 1, () => proxy.accepted);
    });
  });
}
