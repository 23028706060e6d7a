import { isDeepStrictEqual } from "node:util";
import { expect } from "vitest";
import { type Bus, type LanebusError, PermanentError } from "../../src/index.ts";
import { sleep } from "../../src/support/time.ts";
import { History } from "../../src/testing/conformance/history.ts";
import {
  Keyed,
  keysNamed,
  Loose,
  latch,
  publishSteps,
  range,
  type Step,
  statsOf,
  until,
  untilBalanced,
  untilParked,
  untilSettled,
} from "../../src/testing/conformance/rig.ts";
import { expectCleanExit } from "./exit.ts";
import { Bulky, expectNoSkips, type Launch, nameOf, SLACK, Stage, scenariosOn, steadily } from "./stage.ts";

const PUBLISH_TIMEOUT = 2000;

/** A broker that is new, down, restarting or full. They take turns on one broker. */
export function outageScenarios(launch: Launch) {
  const scenario = scenariosOn(launch, "sequential");

  // First, while the broker has never seen a bus.
  scenario("ten instances that start together on an empty broker create one of everything", async (stage) => {
    const history = new History();
    const keys = keysNamed(40);
    const define = (bus: Bus) => bus.group("g").on(Keyed, (step) => history.run(step));
    const join = () => stage.instance(define, { transport: stage.broker.transport() });
    const buses = await Promise.all(range(10).map(join));
    await publishSteps(buses[0] as Bus, keys, 5);
    await until(() => history.count >= 200);
    await untilBalanced(buses);
    history.assertExact(keys, 5);
    expect(stage.errors).toEqual([]);
    expect((await buses[0]?.stats())?.groups.map(({ name }) => name)).toEqual(["g"]);

    const alone = new Stage(stage.broker);
    await alone.instance(define);
    const resourcesOf = async ({ namespace }: Stage) =>
      (await stage.broker.resources?.(namespace))?.map((name) => name.replaceAll(namespace, "")).sort();
    const [crowded, single] = await Promise.all([resourcesOf(stage), resourcesOf(alone)]);
    await alone[Symbol.asyncDispose]();
    expect(crowded).toEqual(single);
  });

  scenario("publishes in an outage wait, time out or overflow, and all that resolve arrive", async (stage) => {
    const history = new History();
    const handle = (step: Step) =>
      nameOf(step) === nameOf({ key: "parked", n: 1 }) ? Promise.reject(new PermanentError("No")) : history.run(step);
    await stage.instance((bus) => bus.group("g").on(Keyed, handle));
    const hasty = stage.bus({ publishTimeout: PUBLISH_TIMEOUT });
    const patient = stage.bus({ publishTimeout: 100_000 });
    const outcomes = new Map<number, { code: string; took: number }>();
    const had = (code: string) => [...outcomes].filter(([, outcome]) => outcome.code === code).map(([n]) => n);
    await patient.publish(Keyed, { key: "patient", n: 1 });
    const finish = steadily(20, async (n) => {
      const calledAt = performance.now();
      const code = await hasty.publish(Keyed, { key: "hasty", n }).then(
        () => "stored",
        (error: LanebusError) => error.code,
      );
      outcomes.set(n, { code, took: performance.now() - calledAt });
    });
    await until(() => had("stored").length >= 10);

    // Last before the kill, since RabbitMQ forgets a queue that is under a second old, and parking creates one.
    await publishSteps(patient, ["parked"], 3);
    await untilParked(patient, "g", { keys: 1, events: 2 });
    await stage.broker.stop("kill");
    const waiting = Promise.all(range(49, 2).map((n) => patient.publish(Keyed, { key: "patient", n })));
    await until(() => had("PUBLISH_TIMEOUT").length > 0);
    const flooding = stage.bus({ publishTimeout: 100_000 });
    const text = "x".repeat(500_000);
    const refusals: string[] = [];
    for (let count = 0; count < 200 && refusals.length === 0; count++) {
      flooding.publish(Bulky, text).catch((error: LanebusError) => refusals.push(error.code));
      await sleep(2);
    }
    expect(refusals[0]).toBe("PUBLISH_OVERFLOW");
    await flooding.stop();

    const storedBefore = had("stored").length;
    await stage.broker.start();
    await waiting;
    await until(() => had("stored").length >= storedBefore + 10);
    const calls = await finish();
    await until(() => outcomes.size === calls);
    expect(had("stored").length + had("PUBLISH_TIMEOUT").length).toBe(calls);
    expect(Math.max(...[...outcomes.values()].map(({ took }) => took))).toBeLessThan(PUBLISH_TIMEOUT + SLACK);
    const missing = () => had("stored").filter((n) => !history.steps.get("hasty")?.includes(n));
    await until(() => missing().length === 0 && history.steps.get("patient")?.includes(50), missing);
    expectNoSkips(history.steps.get("patient"), 50);
    await patient.deadLetters("g").drop("all");
    await until(() => history.steps.get("parked")?.includes(3));
    expect([...new Set(history.steps.get("parked"))]).toEqual([2, 3]);
    const arrivals = [...new Set(history.steps.get("hasty"))];
    expect(arrivals.filter((n) => outcomes.get(n)?.code === "stored")).toEqual(had("stored").sort((a, b) => a - b));
  });

  scenario("groups and a tail resume unaided after five restarts, and leave nothing behind", async (stage) => {
    const { broker, namespace } = stage;
    const histories = { a: new History(), b: new History(), broadcast: new History() };
    const bus = await stage.instance(
      (bus) => {
        for (const [name, history] of Object.entries(histories))
          bus.group(name, { broadcast: name === "broadcast" }).on("step.*", (step) => history.run(step as Step));
      },
      { hooks: { onError: undefined } },
    );
    const keys = keysNamed(40);
    const tailed = new Set<unknown>();
    const tail = await bus.tail(Bulky.type);
    void (async () => {
      for await (const { data } of tail) tailed.add(data);
    })();
    let round = 0;
    const expectDelivery = async () => {
      const n = ++round;
      await until(
        () => bus.health().ok,
        () => bus.health(),
      );
      await Promise.all([
        ...keys.map((key) => bus.publish(Keyed, { key, n })),
        bus.publish(Loose, { key: "loose", n }),
      ]);
      const arrived = ({ steps }: History) => [...keys, "loose"].every((key) => steps.get(key)?.includes(n));
      await until(() => Object.values(histories).every(arrived));
      // A tail may be back a moment later than the groups.
      await until(() => bus.publish(Bulky, String(n)).then(() => tailed.has(String(n))));
    };
    await expectDelivery();
    await sleep(500);
    const before = await broker.census(namespace);

    for (const how of ["clean", "kill", "kill while it reconnects", "clean"]) {
      await broker.stop(how === "clean" ? "clean" : "kill");
      await until(() => !bus.health().ok);
      await broker.start();
      if (how === "kill while it reconnects") {
        await until(async () => bus.health().ok || (await broker.census(namespace)).connections > 0);
        await broker.stop("kill");
        await until(() => !bus.health().ok);
        await broker.start();
      }
      await expectDelivery();
    }
    for (const { steps } of Object.values(histories)) for (const key of keys) expectNoSkips(steps.get(key), round);
    let after = before;
    await until(
      async () => {
        after = await broker.census(namespace);
        // A pool may have shrunk.
        return isDeepStrictEqual({ ...after, connections: Math.max(after.connections, before.connections) }, before);
      },
      () => ({ before, after }),
    );
  });

  scenario("a replay that restarts cut short loses no letter, and reaches no other group", async (stage) => {
    const proxy = await stage.proxy();
    const [healthy, replayed] = [new History(), new Set<string>()];
    const attempts = new Set<number>();
    const keys = keysNamed(50);
    let broken = true;
    const define = (bus: Bus) => {
      bus.group("healthy").on(Keyed, (step) => healthy.run(step));
      bus.group("failing", { parkKeys: false }).on(Keyed, (step, { attempt }) => {
        if (broken) throw new PermanentError("Broken");
        if (replayed.size === 0) proxy.swallow();
        replayed.add(nameOf(step));
        attempts.add(attempt);
      });
    };
    const first = await stage.instance(define);
    await publishSteps(first, keys, 12);
    await until(async () => healthy.count === 600 && (await statsOf(first, "failing")).dead === 600);
    await untilSettled(first, "failing");
    broken = false;
    const operator = stage.bus({ transport: stage.broker.transport(proxy.url), publishTimeout: PUBLISH_TIMEOUT });
    const cutShort = Promise.allSettled([operator.deadLetters("failing").replay("all")]);
    await until(() => replayed.size > 0);
    await first.stop();
    await stage.broker.stop("clean");
    proxy.cut();
    await operator.stop();
    expect((await cutShort)[0].status).toBe("rejected");
    await stage.broker.start();

    const second = await stage.instance(define);
    await second.deadLetters("failing").replay("all");
    await Promise.all(keys.map((key) => second.publish(Keyed, { key, n: 13 })));
    await until(
      () => replayed.size === 650 && healthy.count >= 650,
      () => [replayed.size, healthy.count],
    );
    await untilSettled(second, "healthy");
    healthy.assertExact(keys, 13);
    expect([[...attempts], (await statsOf(second, "failing")).dead]).toEqual([[1], 0]);
  });

  for (const ending of ["the alarm clears", "the bus stops"]) {
    scenario(`a full broker refuses publishes while consuming goes on, until ${ending}`, async (stage, { skip }) => {
      if (!stage.broker.raiseAlarm) return skip("This broker has no alarm");
      const history = new History();
      const gate = latch();
      const keys = keysNamed(10);
      const loose = range(100).map(String);
      const bus = await stage.instance(
        (bus) => bus.group("g").on("step.*", (step) => history.run(step as Step, () => gate.opened)),
        { publishTimeout: PUBLISH_TIMEOUT },
      );
      await Promise.all([publishSteps(stage.bus(), keys, 10), publishSteps(stage.bus(), loose, 1, Loose)]);
      const clear = await stage.broker.raiseAlarm(stage.namespace);
      try {
        let refusal: LanebusError | undefined;
        // A broker may learn of its own alarm a moment late.
        await until(async () => {
          const calledAt = performance.now();
          refusal = await bus.publish(Bulky, "").then(
            () => undefined,
            (error) => error,
          );
          expect(performance.now() - calledAt).toBeLessThan(PUBLISH_TIMEOUT + SLACK);
          return refusal;
        });
        expect(refusal?.message).toMatch(/full|alarm|blocked/);
        gate.open();
        await until(() => history.count === 200 && bus.health().groups[0]?.handled === 200);
        history.assertExact(keys, 10);
        if (ending === "the bus stops") {
          const refused = bus.publish(Bulky, "").catch((error: LanebusError) => error.code);
          const calledAt = performance.now();
          await bus.stop({ timeout: 0 });
          expect(performance.now() - calledAt).toBeLessThan(5000 + SLACK);
          expect(await refused).toMatch(/BROKER_FULL|PUBLISH_TIMEOUT|BUS_STOPPED/);
        }
      } finally {
        await clear();
      }
      const publisher = stage.bus();
      await untilSettled(publisher, "g");
      if (ending === "the bus stops") return;
      await until(() => bus.publish(Loose, { key: "after", n: 1 }).catch(() => false));
      await until(() => history.steps.has("after"));
    });
  }

  // Last, since it leaves the broker down.
  scenario("a process exits by itself after stop, though the broker is down", (stage) =>
    expectCleanExit(stage, stage.broker.url, () => stage.broker.stop("kill")),
  );
}
