import { isUtf8 } from "node:buffer";
import { setTimeout as sleep } from "node:timers/promises";
import { describe, expect, it } from "vitest";
import { type Context, memory, PermanentError } from "../../src/index.ts";
import { Keyed, latch, range, statsOf, until, untilSettled } from "../../src/testing/conformance/rig.ts";
import { eventStore } from "../../src/transports/eventstore/index.ts";
import { FULL } from "../scenarios/size.ts";
import { TcpProxy } from "../support/proxy.ts";
import { ascending, GROUP, MODES, onRealServer, Scene, type Step, Stepped } from "./scene.ts";

const distinct = (numbers: number[]) => ascending([...new Set(numbers)]);

describe.concurrent.each(MODES)("consuming %s", (_, mode) => {
  it("settles the right events when handlers end after a reconnect", async () => {
    await using scene = await Scene.set();
    const proxy = scene.keep(await TcpProxy.to(scene));
    const [old, fresh] = [latch(), latch()];
    const started = new Set<number>();
    const handler = async ({ n }: Step, { attempt }: Context) => {
      started.add(n);
      await (n < 4 ? old : fresh).opened;
      if (n < 2 && attempt === 1) throw new Error("late failure");
      scene.seen.push(n);
    };
    const bus = await scene.start({ ...mode, concurrency: 10 }, handler, { url: proxy.url, messageTimeout: 8000 });
    for (const n of range(4)) await scene.write([n], `k${n}`);
    await until(() => started.size === 4);
    proxy.cut();
    for (const n of [4, 5]) await scene.write([n], `k${n}`);
    await until(() => started.size === 6);
    old.open();
    await scene.untilSeen(4);
    await until(async () => (await statsOf(bus, GROUP)).backlog === 2);
    fresh.open();
    await untilSettled(bus, GROUP);
    expect(distinct(scene.seen)).toEqual(range(6));
  });

  it.skipIf(onRealServer)("resumes through five restarts, and its health follows them", async () => {
    await using scene = await Scene.set();
    const standIn = scene.standIn as NonNullable<Scene["standIn"]>;
    const second: number[] = [];
    const bus = scene.define(mode, undefined, { messageTimeout: 3000 });
    bus.group("second", { ...mode, external: scene.stream }).on(Stepped, ({ n }) => second.push(n));
    await bus.start();
    for (const n of range(5)) {
      await standIn.stop();
      await until(() => !bus.health().ok);
      if (n === 2) await standIn.start().then(() => sleep(30).then(() => standIn.stop()));
      await standIn.start();
      await scene.write([n]);
      await until(() => scene.seen.includes(n) && second.includes(n) && bus.health().ok);
    }
    expect([distinct(scene.seen), distinct(second)]).toEqual([range(5), range(5)]);
    await until(async () => (await bus.stats()).groups.every(({ instances }) => instances === 1));
    await bus.stop();
    await until(async () => (await standIn.connections()) === 0);
  });

  it("replaces connections that have gone silent", async () => {
    await using scene = await Scene.set();
    const proxy = scene.keep(await TcpProxy.to(scene));
    const bus = await scene.start(mode, undefined, { url: proxy.url, requestTimeout: 2000, messageTimeout: 3000 });
    await scene.write([1]);
    await untilSettled(bus, GROUP);
    proxy.swallow();
    await scene.write([2, 3]);
    await scene.untilSeen(3);
    await scene.untilError("UNAVAILABLE", /in time/);
    await until(() => bus.health().ok);
    expect(distinct(scene.seen)).toEqual([1, 2, 3]);
  });

  it("finishes and acks running handlers at stop(), and hands the rest over with no attempt spent", async () => {
    await using scene = await Scene.set();
    const broker = memory();
    const gate = latch();
    const followUps: number[] = [];
    const calls: { by: string; n: number; attempt: number }[] = [];
    const instance = (by: string) => {
      const define = (bus: ReturnType<Scene["define"]>) => {
        const source = { ...mode, transport: eventStore(scene.url), external: scene.stream, concurrency: 3 };
        bus.group(GROUP, source).on(Stepped, async (step, ctx) => {
          calls.push({ by, n: step.n, attempt: ctx.attempt });
          if (by === "first") await gate.opened;
          await ctx.publish(Keyed, step);
        });
      };
      return scene.rig.instance(define, { transport: broker });
    };
    await scene.rig.instance((bus) => bus.group("next").on(Keyed, ({ n }) => followUps.push(n)), { transport: broker });
    const first = await instance("first");
    for (const n of range(12)) await scene.write([n], `k${n % 3}`);
    await until(() => calls.length === 3);
    const stopping = first.stop();
    expect(await Promise.race([stopping, sleep(200, "still waiting")])).toBe("still waiting");
    gate.open();
    await stopping;
    await untilSettled(await instance("second"), GROUP);
    await until(() => followUps.length >= 12);
    expect(calls.filter(({ by }) => by === "first").map(({ n }) => n)).toEqual([0, 1, 2]);
    expect(ascending(calls.map(({ n }) => n))).toEqual(range(12));
    expect(calls.every(({ attempt }) => attempt === 1)).toBe(true);
    expect(followUps.filter((n) => n % 3 === 1)).toEqual([1, 4, 7, 10]);
  });

  it("makes each malformed event a dead letter, with its bytes, and handles the rest", async () => {
    await using scene = await Scene.set();
    const bodies = ["plain text", "", '{"key":"k","n"', [0x22, 0xff, 0xfe, 0x22], "null"].map((b) => Buffer.from(b));
    await scene.write([1]);
    for (const [index, body] of bodies.entries()) {
      // The server would rewrite the bytes that are not UTF-8, if they came as JSON.
      const isJson = index >= 2 && isUtf8(body);
      await scene.writer.appendRaw(scene.stream, "Stepped", body, isJson ? "application/json" : undefined);
    }
    await scene.write([2]);
    const bus = await scene.start(mode);
    await untilSettled(bus, GROUP);
    const letters = await scene.letters(bus, 5);
    expect(letters.map(({ body }) => Buffer.from(body)).sort(Buffer.compare)).toEqual(bodies.sort(Buffer.compare));
    expect(letters.map(({ reason }) => reason)).toEqual(Array(5).fill("invalid"));
    expect(scene.seen).toEqual([1, 2]);
  });

  it("succeeds once with each event, though a handler and a backoff outlast the message timeout", async () => {
    await using scene = await Scene.set();
    const attempts: number[] = [];
    const handler = async ({ n }: Step, { attempt }: Context) => {
      attempts.push(attempt);
      await sleep(n === 2 ? 2500 : n < 8 || FULL ? 270 : 20);
      if (n === 4 && attempt === 1) throw new Error("once");
      scene.seen.push(n);
    };
    await scene.write(range(100));
    const options = { ...mode, concurrency: 1, retry: { delay: 2200 } };
    const bus = await scene.start(options, handler, { messageTimeout: 800, maxRetryCount: 1000 });
    for (const count of [50, 100]) await scene.untilSeen(count);
    await untilSettled(bus, GROUP);
    expect(mode.key ? scene.seen : ascending(scene.seen)).toEqual(range(100));
    expect(ascending(attempts)).toEqual([...Array(100).fill(1), 2]);
    expect((await statsOf(bus, GROUP)).dead).toBe(0);
    if (!mode.key) await scene.untilError("HANDLER_TIMEOUT", /message timeout of 800 ms/);
  });

  it.each(["returns", "throws"])("holds back the next event until a timed-out handler %s", async (ending) => {
    await using scene = await Scene.set();
    const gate = latch();
    const log: string[] = [];
    await scene.write([1, 2]);
    const options = { ...mode, timeout: 100, retry: { attempts: 1 } };
    const bus = await scene.start(options, async ({ n }, { signal }) => {
      log.push(`start ${n}`);
      if (n === 2) return;
      signal.addEventListener("abort", () => log.push("aborted"));
      await gate.opened;
      if (ending === "throws") throw new Error("too late");
    });
    await until(() => log.includes("aborted"));
    await sleep(200);
    log.push("ended");
    gate.open();
    await untilSettled(bus, GROUP);
    expect(log).toEqual(["start 1", "aborted", "ended", "start 2"]);
    expect(await scene.letters(bus, 1)).toMatchObject([{ error: { code: "HANDLER_TIMEOUT" } }]);
  });

  it("replays dead letters to the failing group alone, through a restart of consumer and server", async () => {
    await using scene = await Scene.set();
    const other: number[] = [];
    const replayed: [number, number][] = [];
    const broken = scene.define(mode, ({ n }) =>
      n % 2 ? Promise.reject(new PermanentError("bug")) : scene.seen.push(n),
    );
    broken.group("other", { ...mode, external: scene.stream }).on(Stepped, ({ n }) => other.push(n));
    await broken.start();
    await scene.write(range(20));
    await scene.letters(broken, 10);
    await until(() => other.length === 20);
    await broken.stop();
    // The server stores a subscription's checkpoint about once a second.
    if (!mode.key) await until(async () => (await scene.info()).lastProcessedEventNumber === 19);

    const fixed = ({ n }: Step, { attempt }: Context) => replayed.push([n, attempt]);
    const first = await scene.start(mode, async (step, ctx) => fixed(step, ctx) && sleep(50));
    expect(await first.deadLetters(GROUP).replay("all")).toBe(10);
    await until(() => replayed.length > 0);
    await first.stop();
    await scene.standIn?.stop();
    await scene.standIn?.start();
    const second = await scene.start(mode, fixed);
    await scene.write([20]);
    await untilSettled(second, GROUP);
    expect(distinct(replayed.map(([n]) => n))).toEqual([...range(10).map((n) => 2 * n + 1), 20]);
    expect(replayed.every(([, attempt]) => attempt === 1)).toBe(true);
    expect(await statsOf(second, GROUP)).toMatchObject({ dead: 0 });
    expect(await scene.writer.titles(scene.stream)).toHaveLength(21);
  });
});

describe.concurrent("a subscription that is deleted", () => {
  const remove = (scene: Scene) => scene.writer.call("DELETE", `/subscriptions/${scene.stream}/${scene.subscription}`);

  it("is reported, and created again with its settings, missing nothing", async () => {
    await using scene = await Scene.set();
    const front = await scene.front();
    const gate = latch();
    await scene.write([0]);
    await scene.subscribe({ startFrom: -1, maxRetryCount: 7 });
    const bus = await scene.start({ from: "now" }, undefined, front.options);
    front.intercept = (request) => (request.startsWith("PUT") ? gate.opened.then(() => undefined) : undefined);
    await remove(scene);
    await scene.write([1]);
    gate.open();
    await scene.untilError("RESOURCE_LOST", /created again/);
    await scene.write([2]);
    await untilSettled(bus, GROUP);
    expect(distinct(scene.seen)).toEqual([1, 2]);
    expect((await scene.info()).config.maxRetryCount).toBe(7);
  });

  it("shows as failed while it cannot be created", async () => {
    await using scene = await Scene.set();
    const front = await scene.front();
    const bus = await scene.start({}, undefined, front.options);
    front.intercept = (request) =>
      request.startsWith("PUT") ? { status: 401, statusText: "Unauthorized" } : undefined;
    await remove(scene);
    await until(() => /cannot be created again.*401/.test(bus.health().problems.join()));
    await scene.write([1]);
    front.intercept = () => undefined;
    await scene.untilSeen(1);
    await until(() => bus.health().ok);
  });

  it("while no instance runs, is created again from where the group stood", async () => {
    await using scene = await Scene.set();
    await scene.write([0]);
    await scene.define({ from: "now" }).setup();
    await remove(scene);
    await scene.write([1]);
    await untilSettled(await scene.start({ from: "now" }), GROUP);
    expect(scene.seen).toEqual([1]);
  });
});

describe.concurrent("a subscription's message timeout", () => {
  it("does not start an event twice in the instance that still has it", async () => {
    await using scene = await Scene.set();
    const gate = latch();
    await scene.write([1]);
    const handler = ({ n }: Step) => scene.seen.push(n) && gate.opened;
    const bus = await scene.start({ concurrency: 2 }, handler, { messageTimeout: 500 });
    await scene.untilSeen(1);
    await until(async () => (await scene.info()).totalItemsProcessed > 2);
    gate.open();
    await untilSettled(bus, GROUP);
    expect(scene.seen).toEqual([1]);
  });

  it("gives a waiting retry to another instance, and then does not run it here too", async () => {
    await using scene = await Scene.set();
    const calls: string[] = [];
    await scene.write([1]);
    const failing = () => Promise.reject(new Error(`call ${calls.push("first")}`));
    const first = await scene.start({ retry: { delay: 6000 } }, failing, { messageTimeout: 500 });
    await until(() => calls.length > 0);
    await untilSettled(await scene.start({}, () => calls.push("second")), GROUP);
    await until(() => first.health().groups[0]?.waiting === 0);
    expect(calls.slice(calls.indexOf("second"))).toEqual(["second"]);
  });

  it("is not waited for at stop(): an event that waits for a retry goes back at once", async () => {
    await using scene = await Scene.set();
    await scene.write([1]);
    const first = await scene.start({ retry: { delay: 60_000 } }, () => Promise.reject(new Error("not now")));
    await scene.untilError("HANDLER_FAILED");
    await first.stop();
    await until(async () => (await scene.info()).retryBufferCount === 1);
    await untilSettled(await scene.start(), GROUP);
    expect(scene.seen).toEqual([1]);
  });
});
