import { expect, it, vi } from "vitest";
import { CrashGuard } from "../../src/consume/execute/crash-guard.ts";
import { type Bus, type Context, PermanentError } from "../../src/index.ts";
import { sleep } from "../../src/support/time.ts";
import { MemoryLog } from "../../src/transports/memory/driver.ts";
import { Line } from "./faulty-broker.ts";
import {
  codes,
  fail,
  forever,
  Keyed,
  keysNamed,
  lettersOf,
  newBus,
  publishSteps,
  started,
  statsOf,
  tick,
  useRig,
  wait,
} from "./rig.ts";

useRig();

it("aborts the handlers of an instance that is cut off before its keys move, within 10 s", async () => {
  const log = new MemoryLog();
  const line = new Line(log);
  const trace: string[] = [];
  const hold = async ({ n }: { n: number }, { signal }: Context) => {
    await sleep(60_000, signal);
    trace.push(`${n} ${signal.reason.code}`);
  };
  const first = await started((bus) => bus.group("g").on(Keyed, hold), { transport: line });
  const published = publishSteps(first, ["a"], 2);
  await tick(1000);
  await published;
  line.cut();
  await started((bus) => bus.group("g").on(Keyed, ({ n }) => trace.push(`${n} moved`)), { transport: new Line(log) });
  await tick(10_000);
  expect(trace).toEqual(["1 OWNERSHIP_LOST", "1 moved", "2 moved"]);
  expect(codes()).toContain("OWNERSHIP_LOST");
});

it("keeps an event, and its key's later ones, until its dead letter is stored", async () => {
  const log = new MemoryLog();
  const store = log.deadLetters("g");
  const add = store.add;
  store.add = async () => fail("disk full");
  const bus = await started(
    (bus) => bus.group("g", { retry: { attempts: 1 } }).on(Keyed, ({ n }) => n === 1 && fail()),
    {
      transport: new Line(log),
    },
  );
  await publishSteps(bus, ["a"], 2);
  await tick(30_000);
  expect(await statsOf(bus, "g")).toMatchObject({ backlog: 2, dead: 0 });
  store.add = add;
  await tick(1100);
  expect(await statsOf(bus, "g")).toMatchObject({ backlog: 0, dead: 1 });
  expect(await lettersOf(bus)).toMatchObject([{ attempts: 1, behind: 1 }]);
});

it("makes a dead letter of an event that keeps killing its instance, and not of its neighbours", async () => {
  const log = new MemoryLog();
  const handled = new Set<string>();
  const observer = newBus({ transport: new Line(log), partitions: 1 });
  await publishSteps(observer, keysNamed(8), 1);
  let deaths = 0;
  for (let instances = 0; instances === deaths && instances < 20; instances++) {
    const transport = new Line(log);
    let dead = false;
    const handler = async ({ key }: { key: string }) => {
      await sleep(key === "k3" ? 5 : 10);
      if (dead) return;
      if (key !== "k3") return handled.add(key);
      dead = true;
      deaths++;
      transport.cut();
    };
    await started((bus) => bus.group("g", { from: "beginning" }).on(Keyed, handler), { transport });
    await tick(75_000);
  }
  expect(deaths).toBe(5);
  expect(await lettersOf(observer)).toMatchObject([{ reason: "crashed", event: { key: "k3" } }]);
  expect([...handled].sort()).toEqual(keysNamed(8).filter((key) => key !== "k3"));
});

it.each([
  [7500, 5000],
  [60_000, 90_000],
])("gives up on no event while something else kills the process every %i ms", async (life, work) => {
  const log = new MemoryLog();
  const observer = newBus({ transport: new Line(log), partitions: 1 });
  await publishSteps(observer, ["slow"], 2);
  const handled: number[] = [];
  const launch = async () => {
    const transport = new Line(log);
    const handler = async ({ n }: { n: number }, { signal }: Context) => {
      await sleep(work, signal);
      if (!signal.aborted) handled.push(n);
    };
    const bus = await started((bus) => bus.group("g", { from: "beginning" }).on(Keyed, handler), { transport });
    return () => {
      transport.cut();
      void bus.stop({ timeout: 0 });
    };
  };
  for (let lives = 0; lives < 12; lives++) {
    const kill = await launch();
    await tick(lives === 0 ? 1000 : life);
    kill();
  }
  expect(handled).toEqual([]);
  expect(codes()).toContain("CRASHED");
  await launch();
  await tick(75_000 + 2 * work);
  expect([handled, await lettersOf(observer)]).toEqual([[1, 2], []]);
});

it.each([1, 2])("gives up on an event that costs its instance the lease each time (%i running)", async (instances) => {
  const log = new MemoryLog();
  const handled: number[] = [];
  let starts = 0;
  const observer = newBus({ transport: new Line(log) });
  for (let index = 0; index < instances; index++) {
    const transport = new Line(log);
    // To the broker, a blocked event loop is a line that is down for as long.
    const blocking = async ({ n }: { n: number }) => {
      if (n > 1) return handled.push(n);
      starts++;
      transport.cut();
      await sleep(8000);
      transport.mend();
    };
    await started((bus) => bus.group("g").on(Keyed, blocking), { transport });
  }
  await publishSteps(observer, ["a"], 2);
  await tick(300_000);
  expect(await lettersOf(observer)).toMatchObject([{ reason: "crashed", event: { data: { n: 1 } } }]);
  expect([starts, handled]).toEqual([5, []]);
});

it("stops watching once a route has gone on, and still finds a culprit further down", async () => {
  const log = new MemoryLog();
  const observer = newBus({ transport: new Line(log), partitions: 1 });
  await publishSteps(observer, ["a"], 12);
  const watch = vi.spyOn(CrashGuard.prototype, "watch");
  const handled = new Set<number>();
  let deaths = 0;
  for (let lives = 0; lives === deaths && lives < 20; lives++) {
    const transport = new Line(log);
    let dead = false;
    const handler = async ({ n }: { n: number }) => {
      await sleep(1000);
      if (dead) return;
      if (lives >= 2 && n !== 11) return handled.add(n);
      dead = true;
      deaths++;
      transport.cut();
    };
    await started((bus) => bus.group("g", { from: "beginning" }).on(Keyed, handler), { transport });
    await tick(90_000);
  }
  const watched = new Set(watch.mock.calls.map(([job]) => (job.event.data as { n: number }).n));
  watch.mockRestore();
  expect([1, 5, 8, 10, 11].filter((n) => watched.has(n))).toEqual([1, 5, 11]);
  expect(await lettersOf(observer)).toMatchObject([{ reason: "crashed", event: { data: { n: 11 } } }]);
  expect([...handled]).toEqual([1, 2, 3, 4, 5, 6, 7, 8, 9, 10]);
});

/** Starts an instance, and another each time that one has called `die`. Gives the number of deaths. */
async function restartAfterDeaths(log: MemoryLog, define: (bus: Bus, die: () => void) => unknown, life = 90_000) {
  let deaths = 0;
  for (let lives = 0; lives === deaths && lives < 12; lives++) {
    const transport = new Line(log);
    const die = () => {
      deaths = lives + 1;
      transport.cut();
      void bus.stop({ timeout: 0 });
    };
    const bus = newBus({ transport });
    define(bus, die);
    await bus.start();
    await tick(life);
  }
  return deaths;
}

it("gives up on an event whose fallback keeps killing its instance", async () => {
  const log = new MemoryLog();
  const observer = newBus({ transport: new Line(log), partitions: 1 });
  await publishSteps(observer, ["a"], 1);
  const deaths = await restartAfterDeaths(log, (bus, die) =>
    bus
      .group("g", { from: "beginning", fallback: () => wait(5).then(die).then(forever) })
      .on(Keyed, () => Promise.reject(new PermanentError("no"))),
  );
  expect(deaths).toBe(5);
  expect(await lettersOf(observer)).toMatchObject([{ reason: "crashed" }]);
});

it("finds the culprit among suspects that never end, and blames none of those", async () => {
  const log = new MemoryLog();
  const observer = newBus({ transport: new Line(log), partitions: 1 });
  await publishSteps(observer, ["hangs", "hangs too", "kills"], 1);
  await restartAfterDeaths(
    log,
    (bus, die) =>
      bus
        .group("g", { from: "beginning" })
        .on(Keyed, ({ key }) => (key === "kills" ? wait(5).then(die).then(forever) : forever())),
    120_000,
  );
  expect(await lettersOf(observer)).toMatchObject([{ reason: "crashed", event: { key: "kills" } }]);
});

it("lets a suspect that hangs hold up another group's suspect briefly, and its other keys not at all", async () => {
  const log = new MemoryLog();
  const observer = newBus({ transport: new Line(log), partitions: 1 });
  await publishSteps(observer, ["suspect", "other"], 1);
  const handled: string[] = [];
  let lives = 0;
  await restartAfterDeaths(log, (bus, die) => {
    const dies = ++lives <= 3;
    bus.group("hangs", { from: "beginning", concurrency: 1 }).on(Keyed, forever);
    bus
      .group("g", { from: "beginning", concurrency: 1 })
      .on(Keyed, ({ key }) => (dies ? wait(1000).then(die).then(forever) : handled.push(key)));
  });
  expect(handled).toEqual(["other", "suspect"]);
});
