import { describe, expect, it } from "vitest";
import { partitionOf } from "../../src/event/partition.ts";
import { defineEvent, type GroupOptions, PermanentError, RetryableError } from "../../src/index.ts";
import {
  fail,
  Keyed,
  keysNamed,
  Loose,
  lettersOf,
  publishSteps,
  range,
  rig,
  started,
  statusOf,
  tick,
  useRig,
} from "./rig.ts";

useRig();

describe.each([
  ["keyed events", Keyed],
  ["unkeyed events", Loose],
])("the breaker, with %s", (_, Event) => {
  /** Every event fails once a second, and would be a dead letter after 20 s. */
  async function outage(count: number, options: GroupOptions = {}) {
    const database = { up: false };
    const calls: { key: string; attempt: number }[] = [];
    const bus = await started((bus) =>
      bus.group("g", { retry: { delay: () => 1000 }, ...options }).on(Event, ({ key }, { attempt }) => {
        calls.push({ key, attempt });
        if (key === "doomed") throw new PermanentError("no");
        if (key === "limited") throw new RetryableError("later", { delay: 60_000 });
        if (!database.up && key !== "healthy") fail();
      }),
    );
    await publishSteps(bus, keysNamed(count), 1, Event);
    const callsIn = async (ms: number) => {
      calls.length = 0;
      await tick(ms);
      return [...calls];
    };
    return { bus, database, callsIn, publish: (key: string) => bus.publish(Event, { key, n: 1 }) };
  }

  it("opens when ten have failed for 10 s, and then tries one a second, in turn, spending no attempts", async () => {
    const { bus, callsIn } = await outage(10);
    await tick(9900);
    expect(statusOf(bus).breaker).toBe("closed");
    await tick(600);
    expect(statusOf(bus).breaker).toBe("open");
    await tick(20_000);
    const calls = await callsIn(40_000);
    expect(calls).toHaveLength(40);
    for (const key of keysNamed(10)) expect(calls.filter((call) => call.key === key)).toHaveLength(4);
    expect(new Set(calls.map(({ attempt }) => attempt))).toEqual(new Set([11]));
    expect(await lettersOf(bus)).toEqual([]);
  });

  it("tries the newest first", async () => {
    const { callsIn, publish } = await outage(10);
    await tick(30_500);
    for (const key of ["x", "y", "z"]) await publish(key).then(() => tick(1));
    expect((await callsIn(3000)).map(({ key }) => key)).toEqual(["z", "y", "x"]);
  });

  it("closes at the first success, and works off all that waited", async () => {
    const { bus, database } = await outage(200);
    await tick(120_000);
    database.up = true;
    await tick(2100);
    expect(statusOf(bus)).toMatchObject({ breaker: "closed", handled: 200, dead: 0, waiting: 0 });
    expect(rig.logs).toEqual([expect.stringMatching(/one a second/), expect.stringMatching(/full speed/)]);
  });

  it("lets a healthy event past bad ones within a second", async () => {
    const { bus, publish } = await outage(100);
    await tick(15_000);
    await publish("healthy");
    await tick(1000);
    expect(statusOf(bus)).toMatchObject({ breaker: "closed", handled: 1 });
  });

  it("is not kept open by a stream of events that the filter drops", async () => {
    const { bus, database, publish } = await outage(10, {
      filter: ({ key, data }) => !`${key}${JSON.stringify(data)}`.includes("noise"),
    });
    await tick(15_000);
    database.up = true;
    for (let n = 0; n < 30; n++) await publish(`noise${n}`).then(() => tick(100));
    expect(statusOf(bus)).toMatchObject({ breaker: "closed", handled: 10, filtered: 30 });
  });

  it("waits as long as a RetryableError asks", async () => {
    const { callsIn, publish } = await outage(10);
    await tick(15_000);
    await publish("limited");
    const callsOfLimited = async (ms: number) => (await callsIn(ms)).filter(({ key }) => key === "limited").length;
    expect([await callsOfLimited(60_000), await callsOfLimited(15_000)]).toEqual([1, 1]);
  });

  it("lets a healthy type past one that fails 50 times a second", async () => {
    const handler = (_, ctx) => ctx.type === Event.type && fail();
    const bus = await started((bus) => bus.group("g").on("step.*", handler));
    const failFor = async (ms: number) => {
      for (let n = 0; n < ms / 100; n++)
        await publishSteps(
          bus,
          keysNamed(5).map((key) => `${key}.${Date.now()}`),
          1,
          Event,
        ).then(() => tick(100));
    };
    await failFor(12_000);
    expect(statusOf(bus).breaker).toBe("open");
    await bus.publish(defineEvent("step.ping"), {});
    await tick();
    await failFor(1000);
    expect(statusOf(bus).handled).toBe(1);
  });

  /** All keys are on one partition, whose window is 256 events. */
  async function brokenBesideHealthy(options: GroupOptions = {}) {
    const Healthy = defineEvent<{ key: string }>("healthy", Event === Keyed ? { key: ({ key }) => key } : {});
    const database = { up: false };
    const bus = await started(
      (bus) =>
        bus
          .group("g", { retry: { delay: () => 5000 }, ...options })
          .on(Event, () => database.up || fail())
          .on(Healthy, () => {}),
      { partitions: 64 },
    );
    let tried = 0;
    const newKey = () => {
      while (partitionOf(`k${++tried}`, 64) > 0);
      return `k${tried}`;
    };
    const publishBroken = (count: number) => publishSteps(bus, range(count).map(newKey), 1, Event);
    await publishBroken(12);
    await tick(16_000);
    return { bus, database, publishBroken, publishHealthy: () => bus.publish(Healthy, { key: newKey() }) };
  }

  it("judges each handler by itself, however many events the broken one has", async () => {
    const { bus, database, publishBroken, publishHealthy } = await brokenBesideHealthy();
    expect(statusOf(bus).breaker).toBe("open");
    await publishHealthy();
    await tick();
    expect(statusOf(bus)).toMatchObject({ breaker: "open", handled: 1 });
    const count = Event === Keyed ? 700 : 5000;
    await publishBroken(count);
    await publishHealthy();
    await tick(3000);
    expect(statusOf(bus)).toMatchObject({ breaker: "open", handled: 2, dead: 0 });
    expect(bus.health().ok).toBe(true);
    database.up = true;
    await tick(20_000);
    expect(statusOf(bus)).toMatchObject({ breaker: "closed", handled: count + 14, dead: 0 });
  });

  it.runIf(Event === Keyed)("gives up when it has no more room, if it holds up a handler that works", async () => {
    const { bus, publishBroken, publishHealthy } = await brokenBesideHealthy({
      retry: { attempts: 4, delay: () => 5000 },
    });
    await publishHealthy();
    await publishBroken(1500);
    await publishHealthy();
    const problems = new Set<string>();
    for (let left = 600; left > 0 && (statusOf(bus).handled < 2 || !bus.health().ok); left--) {
      await tick(250);
      for (const problem of bus.health().problems) problems.add(problem);
    }
    expect([...problems]).toEqual([expect.stringMatching(/is full of events that fail/)]);
    expect([statusOf(bus).handled, bus.health().ok]).toEqual([2, true]);
    expect(rig.logs.at(-1)).toMatch(/holding up handlers that work/);
  });

  it("is shown as closed once it holds nothing", async () => {
    const { bus } = await outage(10, { ttl: 20_000 });
    await tick(15_000);
    expect(statusOf(bus).breaker).toBe("open");
    await tick(20_000);
    expect(statusOf(bus)).toMatchObject({ breaker: "closed", expired: 10 });
  });

  it("still gives up on a permanent error", async () => {
    const { bus, publish } = await outage(10);
    await tick(15_000);
    await publish("doomed");
    await tick(1000);
    expect(statusOf(bus)).toMatchObject({ breaker: "open", dead: 1 });
  });

  it("lets attempts run out after an hour", async () => {
    const { bus } = await outage(10);
    await tick(3_600_000);
    expect(statusOf(bus)).toMatchObject({ breaker: "open", dead: 0 });
    await tick(30_000);
    expect(statusOf(bus)).toMatchObject({ breaker: "closed", dead: 10 });
    expect(rig.logs.at(-1)).toMatch(/failing for an hour/);
  });

  it.each([
    ["for nine events", 9, {}],
    ["when it is off", 50, { breaker: false }],
  ])("stays closed %s", async (_, count, options) => {
    const { bus } = await outage(count, options);
    await tick(20_000);
    expect(statusOf(bus)).toMatchObject({ breaker: "closed", dead: count, failed: 20 * count });
  });

  it("stays closed while other events succeed", async () => {
    const { bus, publish } = await outage(20);
    for (let n = 0; n < 4; n++) await tick(5000).then(() => publish("healthy"));
    expect(statusOf(bus).dead).toBe(20);
    expect(rig.logs).toEqual([]);
  });

  it("hands what it holds to the next instance at a stop", async () => {
    const { bus } = await outage(30);
    await tick(15_000);
    await bus.stop();
    const next = await started((bus) => bus.group("g").on(Event, () => {}));
    await tick(1000);
    expect(statusOf(next).handled).toBe(30);
  });
});
