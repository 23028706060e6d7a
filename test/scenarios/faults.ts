import { expect } from "vitest";
import { partitionOf } from "../../src/event/partition.ts";
import { type Bus, RetryableError } from "../../src/index.ts";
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
  untilSettled,
} from "../../src/testing/conformance/rig.ts";
import { FULL } from "./size.ts";
import { Bulky, expectNoSkips, type Launch, nameOf, SLACK, scenariosOn, TAKEOVER_TIME } from "./stage.ts";

/** Every broker's leases and ack deadlines are 6 s or more, and are renewed with three quarters of that left. */
const SOONEST_LAPSE = 4500;

export interface FaultOptions {
  /** How long the broker waits for a sign of life before it gives an event to another. Omit if it cannot be put off. */
  ackDeadline?: number;
}

/** Bad links, bad messages and bad administrators. They share one broker. */
export function faultScenarios(launch: Launch, { ackDeadline }: FaultOptions = {}) {
  const scenario = scenariosOn(launch, "concurrent");

  for (const [kind, event] of ackDeadline === undefined ? [] : Object.entries({ keyed: Keyed, unkeyed: Loose })) {
    scenario(`events that wait or run past the ack deadline are handled once (${kind})`, async (stage) => {
      const deadline = ackDeadline as number;
      const attempts: string[] = [];
      const ordinary = keysNamed(100);
      const times: Record<string, number> = { long: 3 * deadline };
      for (const key of FULL ? ordinary : ordinary.slice(0, 3)) times[key] = deadline / 3;
      const define = (bus: Bus) =>
        bus.group("g", { concurrency: 1 }).on(event, async (step, { attempt }) => {
          attempts.push(`${step.key} ${attempt}`);
          await sleep(times[step.key] ?? 0);
          if (step.key === "retried" && attempt === 1) throw new RetryableError("Not yet", { delay: 1.5 * deadline });
        });
      // One partition, so that keyed events queue in one instance while the other stands idle.
      const [bus] = await Promise.all(range(2).map(() => stage.instance(define, { partitions: 1 })));
      const keys = ["retried", "long", ...ordinary];
      for (const key of keys) await bus?.publish(event, { key, n: 1 });
      await sleep(3 * deadline);
      for (const count of range(keys.length + 1, 1)) await until(() => attempts.length >= count);
      await untilSettled(bus as Bus, "g");
      expect(attempts.sort()).toEqual([...keys.map((key) => `${key} 1`), "retried 2"].sort());
      expect(stage.codes()).toEqual(["HANDLER_FAILED"]);
    });
  }

  scenario("a stop hands over what it had fetched sooner than a lease or an ack deadline could", async (stage) => {
    const history = new History();
    const gate = latch();
    const keys = keysNamed(30);
    const define = (bus: Bus) =>
      bus.group("g", { concurrency: 2 }).on("step.*", (step) => history.run(step as Step, () => gate.opened));
    const buses = await Promise.all([stage.instance(define), stage.instance(define)]);
    await untilBalanced(buses);
    await Promise.all([publishSteps(stage.bus(), keys, 2), publishSteps(stage.bus(), range(20).map(String), 1, Loose)]);
    await until(() => buses.every((bus) => bus.health().groups[0]?.running === 2));
    const stopped = buses[0].stop();
    await until(() => !buses[0].health().ok);
    gate.open();
    await stopped;
    const stoppedAt = performance.now();
    await until(() => history.count >= 80);
    expect(performance.now() - stoppedAt).toBeLessThan(SOONEST_LAPSE);
    history.assertExact(keys, 2);
  });

  scenario("handlers that finish after a reconnect settle nothing but their own events", async (stage) => {
    const proxy = await stage.proxy();
    const release = latch();
    const [begun, handled] = [new Set<string>(), new Set<string>()];
    let oldRunning = 0;
    const bus = await stage.instance(
      (bus) =>
        bus.group("g", { retry: { delay: 5 } }).on("step.*", async (data, { signal, type }) => {
          const step = data as Step;
          const name = `${type} ${nameOf(step)}`;
          const first = !begun.has(name);
          begun.add(name);
          if (step.key.startsWith("new")) return sleep(600_000, signal);
          oldRunning++;
          await release.opened;
          oldRunning--;
          if (first && step.key.endsWith("1")) throw new Error("Late failure");
          if (!signal.aborted) handled.add(name);
        }),
      { transport: stage.broker.transport(proxy.url) },
    );
    const publisher = stage.bus();
    const publish = (age: string) => {
      const keys = range(3).map((index) => age + index);
      return Promise.all([publishSteps(publisher, keys, 1), publishSteps(publisher, keys, 1, Loose)]);
    };
    await publish("old");
    await until(() => begun.size === 6);
    proxy.cut();
    await until(() => stage.errors.length > 0 && bus.health().ok);
    await publish("new");
    await until(
      () => begun.size === 12,
      () => begun,
    );
    const reported = stage.errors.length;
    release.open();
    await until(
      () => handled.size === 6 && oldRunning === 0,
      () => handled,
    );
    // The broker has now answered their acks.
    await until(async () => (await statsOf(publisher, "g")).backlog <= 6);
    expect(stage.codes().slice(reported)).not.toContain("UNAVAILABLE");
    expect(bus.health().problems).toEqual([]);
    // The new events were never finished here, so they come again unless a stale ack has settled them.
    await bus.stop({ timeout: 0 });
    await stage.instance((bus) =>
      bus.group("g").on("step.*", (step, { type }) => handled.add(`${type} ${nameOf(step as Step)}`)),
    );
    await until(
      () => handled.size === 12,
      () => handled,
    );
  });

  scenario("a publish that arrives late, over a connection that was given up, makes no key skip", async (stage) => {
    const proxy = await stage.proxy();
    const history = new History();
    await stage.instance((bus) => bus.group("g").on(Keyed, (step) => history.run(step)));
    const publisher = stage.bus({ transport: stage.broker.transport(proxy.url) });
    const publish = (n: number) => publisher.publish(Keyed, { key: "k", n });
    await publish(1);
    proxy.hold(1700);
    const arrived = sleep(2200);
    const resent = publish(2);
    await until(() => proxy.heldText.includes(Keyed.type));
    proxy.resetClients();
    await resent;
    await Promise.all([publish(3), arrived]);
    await publish(4);
    await until(() => history.steps.get("k")?.includes(4));
    expectNoSkips(history.steps.get("k"), 4);
  });

  scenario("an instance that has not heard of its connection's end is aborted before its key moves", async (stage) => {
    const proxy = await stage.proxy();
    let signal: AbortSignal | undefined;
    const abortedAtTakeover: unknown[] = [];
    const hang = (bus: Bus) =>
      bus.group("g").on(Keyed, (_, ctx) => {
        signal ??= ctx.signal;
        return sleep(600_000, ctx.signal);
      });
    await stage.instance(hang, { partitions: 1, transport: stage.broker.transport(proxy.url) });
    await stage.bus().publish(Keyed, { key: "k", n: 1 });
    await until(() => signal);
    proxy.sever();
    proxy.swallow({ newOnesToo: true });
    await stage.instance((bus) => bus.group("g").on(Keyed, () => abortedAtTakeover.push(signal?.aborted)));
    await until(() => abortedAtTakeover.length > 0);
    expect(abortedAtTakeover).toEqual([true]);
  });

  scenario("a link that goes silent is replaced, with nothing lost and no slower delivery", async (stage) => {
    const proxy = await stage.proxy();
    const history = new History();
    let arrival = latch();
    const bus = await stage.instance(
      (bus) => bus.group("g").on("step.*", (step) => history.run(step as Step, arrival.open)),
      { transport: stage.broker.transport(proxy.url) },
    );
    const publisher = stage.bus();
    await untilBalanced([bus]);
    await publishSteps(publisher, ["warm"], 1);
    await until(() => history.count === 1);
    proxy.swallow();
    const silentFrom = performance.now();
    const noticed = until(() => stage.codes().includes("UNAVAILABLE")).then(() => performance.now() - silentFrom);
    const keys = keysNamed(20);
    await Promise.all([
      publishSteps(publisher, keys, 5),
      publishSteps(publisher, ["loose"], 10, Loose),
      publishSteps(bus, ["own"], 5),
      expect(noticed).resolves.toBeLessThan(TAKEOVER_TIME + SLACK),
      // More than the system's socket buffers take, so that the client cannot even finish writing.
      ...range(40).map(() => bus.publish(Bulky, "x".repeat(500_000))),
    ]);
    const arrived = (key: string) => new Set(history.steps.get(key)).size;
    await until(
      () => [...keys, "own"].every((key) => arrived(key) === 5) && arrived("loose") === 10,
      () => history.steps,
    );
    for (const key of [...keys, "own"]) expectNoSkips(history.steps.get(key), 5);
    await until(() => bus.health().ok);
    await untilSettled(publisher, "g");
    // Each event is published just after the last arrived, so polling would make every one wait a whole interval.
    let prompt = 0;
    await until(async () => {
      arrival = latch();
      await publisher.publish(Keyed, { key: "probe", n: 1 });
      const storedAt = performance.now();
      await arrival.opened;
      prompt = performance.now() - storedAt < 100 ? prompt + 1 : 0;
      return prompt === 5;
    });
  });

  scenario("foreign and malformed messages become dead letters once, bytes intact", async (stage) => {
    const history = new History();
    const bus = await stage.instance((bus) => bus.group("g").on("step.*", (step) => history.run(step as Step)));
    const texts = ["plain text", "", '{"specversion":"1.0","id":"cut', "null", '{"key":"k","n":1}'];
    const bodies = [...texts.map((text) => Buffer.from(text)), Buffer.from([0x7b, 0xff, 0xfe, 0xc3, 0x28, 0x7d])];
    for (const [index, body] of bodies.entries()) {
      await stage.broker.inject(stage.namespace, Keyed.type, partitionOf("k", 16), body);
      await stage.broker.inject(stage.namespace, Loose.type, undefined, body);
      await bus.publish(Keyed, { key: "k", n: index + 1 });
      await bus.publish(Loose, { key: "loose", n: index + 1 });
    }
    await until(async () => history.count >= 12 && (await statsOf(bus, "g")).dead >= 12);
    await untilSettled(bus, "g");
    history.assertExact(["k"], 6);
    expect(history.count).toBe(12);
    const letters = await bus.deadLetters("g").list();
    const hex = (body: Uint8Array) => Buffer.from(body).toString("hex");
    expect(letters.map(({ body }) => hex(body)).sort()).toEqual([...bodies, ...bodies].map(hex).sort());
    expect(new Set(letters.map(({ reason }) => reason))).toEqual(new Set(["unreadable"]));
  });

  scenario("a queue that is deleted on the broker is reported, and created again", async (stage, { skip }) => {
    if (!stage.broker.deleteQueue) return skip("This broker has no queue to delete");
    const seen = new Set<string>();
    const bus = await stage.instance((bus) => bus.group("g").on("step.*", (step) => seen.add(nameOf(step as Step))));
    await publishSteps(bus, ["before"], 1, Loose);
    await until(() => seen.size === 1);
    await stage.broker.deleteQueue(stage.namespace, "g");
    await until(
      () => stage.codes().includes("RESOURCE_LOST") && bus.health().ok,
      () => [stage.errors, bus.health()],
    );
    await Promise.all([publishSteps(bus, keysNamed(40), 1), publishSteps(bus, ["after"], 5, Loose)]);
    await until(
      () => seen.size === 46,
      () => seen,
    );
  });

  scenario("new options take effect on a backlog, and a new partition count is refused", async (stage) => {
    const keys = keysNamed(12);
    const old = await stage.instance(
      (bus) => bus.group("g", { concurrency: 1 }).on(Keyed, (_, { signal }) => sleep(600_000, signal)),
      { partitions: 4 },
    );
    await publishSteps(old, keys, 2);
    await until(() => old.health().groups[0]?.running === 1);
    await old.stop({ timeout: 0 });
    await expect(stage.instance((bus) => bus.group("g").on(Keyed, () => {}), { partitions: 8 })).rejects.toMatchObject({
      code: "CONFLICT",
      message: expect.stringMatching(/partitions: 4.*8.*new namespace/),
    });
    const history = new History();
    const gate = latch();
    let calls = 0;
    const options = {
      concurrency: 6,
      retry: { attempts: 2, delay: 1 },
      fallback: (s: unknown) => history.run(s as Step),
    };
    const renewed = await stage.instance((bus) =>
      bus.group("g", options).on(Keyed, async () => {
        calls++;
        await gate.opened;
        throw new Error("Still broken");
      }),
    );
    await until(() => renewed.health().groups[0]?.running === 6);
    gate.open();
    await until(() => history.count >= 24);
    history.assertExact(keys, 2);
    expect(calls).toBe(48);
  });
}
