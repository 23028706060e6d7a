import { expect, it } from "vitest";
import { type LanebusError, PermanentError } from "../../src/index.ts";
import type { QueueReader } from "../../src/port/driver.ts";
import { Keyed, Loose, latch, Rig, range, until, untilDead, untilSettled } from "../../src/testing/conformance/rig.ts";
import { redis } from "../../src/transports/redis/index.ts";
import { Bulky } from "../scenarios/stage.ts";
import { TcpProxy } from "../support/proxy.ts";
import { driverAt, eventOf } from "../support/redis-broker.ts";
import { RedisServer } from "../support/redis-server.ts";

export function storageCases() {
  it("refuses publishes when it is full, retries and buries meanwhile, and frees its memory once drained", async () => {
    await using server = await RedisServer.launch(["maxmemory 6mb"]);
    await using rig = new Rig(redis(server.url));
    const gate = latch();
    let [handled, confirmed] = [0, 0];
    const bus = await rig.consumer(Bulky, { retry: { delay: 1 } }, async (text, { attempt }) => {
      await gate.opened;
      if (text === "bad" || (text === "flaky" && attempt === 1))
        throw text === "bad" ? new PermanentError("No") : new Error("No");
      handled++;
    });
    for (const text of ["bad", "flaky"]) await bus.publish(Bulky, text);
    const publish = () =>
      bus.publish(Bulky, "x".repeat(20_000)).then(
        () => void confirmed++,
        (error: LanebusError) => error,
      );
    let refusal: LanebusError | undefined;
    while (!refusal) refusal = await publish();
    expect([refusal.code, refusal.message]).toEqual(["BROKER_FULL", expect.stringContaining("maxmemory")]);
    await server.call("CONFIG", "SET", "maxmemory", "4mb");
    gate.open();
    await Promise.all([untilDead(bus, "g", 1), untilSettled(bus, "g")]);
    expect([handled, bus.health().ok]).toEqual([confirmed + 1, true]);
    await until(async () => !(await publish()));
  });

  it("trims settled events by age and by the memory budget, and no others", async () => {
    await using server = await RedisServer.launch();
    const driver = await driverAt(server.url, "n");
    await using _ = { [Symbol.asyncDispose]: driver.close };
    for (const n of range(10)) await driver.append([eventOf(`${n}`.repeat(900))]);
    const left = async () =>
      (await server.call<[string][]>("XRANGE", "lanebus:{n}:route:0", "-", "+")).map(([id]) => Number.parseInt(id, 10));
    const all = await left();
    const trim = (floor: number, olderThan: number, memoryBudget: number) =>
      driver.trim({ floors: [all[floor]], olderThan, memoryBudget }).then(left);
    expect(await trim(9, 0, Infinity)).toEqual(all);
    expect(await trim(1, 0, 0)).toEqual(all.slice(2));
    expect(await trim(9, 0, 5000)).toEqual(all.slice(5));
    expect(await trim(7, Date.now() + 1000, Infinity)).toEqual(all.slice(8));
  });

  it("keeps a queue's read within its bytes, and gives the rest next", async () => {
    await using server = await RedisServer.launch();
    const driver = await driverAt(server.url, "n");
    await using _ = { [Symbol.asyncDispose]: driver.close };
    const [queue, { signal }] = [driver.queue?.("g", 1), new AbortController()];
    await queue?.create([0]);
    await driver.append(range(5).map((n) => eventOf(`${n}`.repeat(1000))));
    const reader = (await queue?.open({ draining: signal, lost: signal })) as QueueReader;
    const read = async () =>
      (await reader.read({ events: 100, bytes: 1500 })).map(({ body }) => String(body)[0]).join("");
    expect([await read(), await read(), await read(), (await queue?.progress())?.pending]).toEqual([
      "01",
      "23",
      "4",
      5,
    ]);
    await reader.close();
  });

  it("has the server load few more large events than a read takes", async () => {
    await using server = await RedisServer.launch(["slowlog-log-slower-than 0"]);
    const driver = await driverAt(server.url, "n");
    await using _ = { [Symbol.asyncDispose]: driver.close };
    const [queue, { signal }] = [driver.queue?.("g", 1), new AbortController()];
    await queue?.create([0]);
    await driver.append(range(40).map(() => eventOf("x".repeat(1000))));
    const readers = [await driver.route(0).open(0, signal), await queue?.open({ draining: signal, lost: signal })];
    for (const reader of readers) {
      await server.call("SLOWLOG", "RESET");
      expect(await reader?.read({ events: 100, bytes: 4500 })).toHaveLength(5);
      const commands = (await server.call<unknown[][]>("SLOWLOG", "GET", -1)).map((entry) => String(entry[3]));
      const counts = commands.map((text) => Number(/^X(?:RANGE|READGROUP),.*,COUNT,(\d+)/.exec(text)?.[1] ?? 0));
      expect(counts.reduce((sum, count) => sum + count)).toBe(5);
      await reader?.close();
    }
  });

  it("stores a publish once whose answer was lost, and never one that is past its deadline", async () => {
    await using server = await RedisServer.launch();
    await using proxy = await TcpProxy.to(server);
    await using rig = new Rig(redis(proxy.url));
    const bus = rig.bus();
    const length = (namespace = rig.namespace) => server.call("XLEN", `lanebus:{${namespace}}:route:0`);
    await bus.publish(Loose, { key: "k", n: 1 });
    proxy.latency = 500;
    const published = bus.publish(Loose, { key: "k", n: 2 });
    await until(async () => Number(await length()) === 2);
    proxy.cut();
    proxy.latency = 0;
    await published;
    expect(await length()).toBe(2);

    const driver = await driverAt(server.url, "n");
    const late = driver.append([{ ...eventOf("late"), deadline: Date.now() - 1 }]).finally(driver.close);
    await expect(late).rejects.toMatchObject({ code: "UNAVAILABLE" });
    expect(await length("n")).toBe(0);
  });

  it("goes on after a restart that has forgotten everything, and after its scripts are flushed", async () => {
    await using server = await RedisServer.launch(["appendonly no"]);
    await using rig = new Rig(redis({ url: server.url, volatile: true }));
    const heard = new Set<string>();
    const bus = await rig.instance((bus) => {
      for (const name of ["g", "all"])
        bus
          .group(name, { broadcast: name === "all" })
          .on("step.*", (step, { type }) => heard.add(JSON.stringify([name, type, step])));
    });
    const faults = [
      () => server.call("SCRIPT", "FLUSH"),
      ...range(2).map(() => () => server.stop("kill").then(() => server.start())),
    ];
    for (const [n, fault] of faults.entries()) {
      await fault();
      await Promise.all([Keyed, Loose].map((event) => bus.publish(event, { key: "k", n })));
      await until(
        () => heard.size === 4 * (n + 1),
        () => [heard, rig.errors],
      );
    }
  });
}
