import { randomUUID } from "node:crypto";
import { describe, expect, it } from "vitest";
import { createBus, memory } from "../../src/index.ts";
import { Keyed, latch, range, statsOf, until, untilCount, untilSettled } from "../../src/testing/conformance/rig.ts";
import { type EventStoreEntry, eventStore } from "../../src/transports/eventstore/index.ts";
import { fromUrl } from "../../src/url.ts";
import { BODIES, expectSameReadings } from "../scenarios/readings.ts";
import { ascending, GROUP, MODES, onRealServer, PULL, Scene, Stepped } from "./scene.ts";

describe.concurrent("a subscription", () => {
  it("is not read before start(), nor at concurrency 1 until the last event is acked", async () => {
    await using scene = await Scene.set();
    const front = await scene.front();
    const gate = latch();
    await scene.write([1, 2, 3]);
    const bus = scene.define({}, ({ n }) => scene.seen.push(n) && gate.opened, { url: front.url });
    await bus.setup();
    // These requests come after any read that the bus has begun.
    await bus.stats();
    expect(front.requests.filter((request) => PULL.test(request))).toEqual([]);
    await bus.start();
    await scene.untilSeen(1);
    await bus.stats();
    expect((await scene.info()).outstandingMessagesCount).toBe(1);
    gate.open();
    await untilSettled(bus, GROUP);
    const talk = front.requests.flatMap((line) => (PULL.test(line) ? "pull" : line.includes("/ack?") ? "ack" : []));
    expect(talk.slice(0, 6)).toEqual(["pull", "ack", "pull", "ack", "pull", "ack"]);
    expect(scene.seen).toEqual([1, 2, 3]);
  });

  it("fills its concurrency and no more, and acks in batches", async () => {
    await using scene = await Scene.set();
    const front = await scene.front();
    const gate = latch();
    await scene.write(range(900));
    const bus = await scene.start({ concurrency: 150 }, ({ n }) => scene.seen.push(n) && gate.opened, front.options);
    await scene.untilSeen(150);
    expect((await statsOf(bus, GROUP)).backlog).toBe(900);
    expect((await scene.info()).outstandingMessagesCount).toBe(150);
    gate.open();
    await untilSettled(bus, GROUP);
    expect(scene.seen).toEqual(range(900));
    expect(front.requests.filter((request) => request.includes("/ack?")).length).toBeLessThan(90);
  });

  it("is shared by instances, each event once", async () => {
    await using scene = await Scene.set();
    const workers = new Set<number>();
    const both = latch();
    const handlerOf = (worker: number) => async (step: { n: number }) => {
      if (workers.add(worker).size === 2) both.open();
      await both.opened;
      scene.seen.push(step.n);
    };
    const [bus] = await Promise.all([1, 2].map((worker) => scene.start({ concurrency: 5 }, handlerOf(worker))));
    await scene.write(range(200));
    await untilSettled(bus, GROUP);
    expect(ascending(scene.seen)).toEqual(range(200));
    expect(await statsOf(bus, GROUP)).toEqual({ backlog: 0, dead: 0, instances: 2 });
    expect(scene.rig.errors).toEqual([]);
  });

  it("is created if missing, with links resolved and room for the timeout", async () => {
    await using scene = await Scene.set();
    await scene.define({ timeout: 90_000 }).setup();
    const wanted = { resolveLinktos: true, messageTimeoutMilliseconds: 180_000, minCheckPointCount: 1, startFrom: 0 };
    expect((await scene.info()).config).toMatchObject(wanted);
  });

  it("keeps its settings and its place if it exists, under the name that is given", async () => {
    await using scene = await Scene.set();
    await scene.write([0, 1, 2, 3]);
    await scene.writer.subscribe(scene.stream, "legacy", { startFrom: 2, maxRetryCount: 3 });
    const before = (await scene.writer.info(scene.stream, "legacy")).config;
    const bus = await scene.start({}, undefined, { subscriptions: { [GROUP]: "legacy" }, maxRetryCount: 50 });
    await untilSettled(bus, GROUP);
    expect(scene.seen).toEqual([2, 3]);
    expect((await scene.writer.info(scene.stream, "legacy")).config).toEqual(before);
    await expect(scene.start()).rejects.toMatchObject({ code: "CONFLICT" });
  });

  it("has the group's own name in the default namespace", async () => {
    await using scene = await Scene.set();
    await using bus = createBus({ transport: eventStore({ url: scene.url, records: false }) });
    bus.group("billing", { external: scene.stream }).on("*", () => {});
    await bus.setup();
    expect(await scene.writer.info(scene.stream, "billing")).toBeDefined();
  });

  it("is read less and less often while it is empty", async () => {
    await using scene = await Scene.set();
    const front = await scene.front();
    const startedAt = performance.now();
    await scene.start({}, undefined, { url: front.url, pollInterval: 500 });
    const pulls = () => front.requests.filter((request) => PULL.test(request)).length;
    await untilCount(12, pulls);
    expect(pulls()).toBeLessThan(10 + (performance.now() - startedAt) / 500);
    await scene.write([1]);
    await scene.untilSeen(1);
  });

  it.each([true, false])("gives the targets of links, with resolveLinktos: %s", async (resolveLinktos) => {
    await using scene = await Scene.set();
    const origins: unknown[] = [];
    await scene.write([7, 8], "k", `${scene.stream}-a`);
    await scene.writer.link(scene.stream, [`9@${scene.stream}-gone`, `1@${scene.stream}-a`, `0@${scene.stream}-a`]);
    await scene.subscribe({ resolveLinktos });
    const bus = await scene.start({ concurrency: 5 }, ({ n }, { metadata }) => origins.push([n, metadata.$streamId]));
    await untilSettled(bus, GROUP);
    expect(origins).toEqual([8, 7].map((n) => [n, `${scene.stream}-a`]));
    await scene.untilError("RESOURCE_LOST", /Skipped 1 of the events/);
  });
});

describe.concurrent.each(MODES)("consuming %s", (_, mode) => {
  it("gives parsed data, metadata and the raw entry, and calls the hooks", async () => {
    await using scene = await Scene.set();
    const calls: string[] = [];
    const contexts: { raw: unknown; metadata: unknown; id: string; attempt: number }[] = [];
    const hooks = Object.fromEntries(["onEvent", "onAck", "onNack", "onError"].map((n) => [n, () => calls.push(n)]));
    await scene.writer.append(scene.stream, [
      { eventType: "Stepped", data: { key: "é😀", n: 1 }, metadata: { by: 7 } },
    ]);
    const bus = await scene.start({ ...mode, hooks, retry: { delay: 1 } }, (step, { raw, metadata, id, attempt }) => {
      contexts.push({ raw, metadata, id, attempt });
      if (attempt === 1) throw new Error(step.key);
    });
    await untilSettled(bus, GROUP);
    expect(calls).toEqual(["onEvent", "onNack", "onError", "onEvent", "onAck"]);
    expect(scene.rig.errors[0]?.message).toContain("é😀");
    const raw = contexts[1]?.raw as EventStoreEntry;
    expect(JSON.parse(raw.data as string)).toEqual({ key: "é😀", n: 1 });
    const metadata = { by: 7, $streamId: scene.stream, $eventNumber: 0 };
    expect(contexts[1]).toMatchObject({ id: raw.eventId, attempt: 2, metadata, raw: { title: `0@${scene.stream}` } });
  });

  it("starts at the end by default, and misses nothing once it is set up", async () => {
    await using scene = await Scene.set();
    await scene.write([1, 2]);
    await scene.define({ ...mode, from: undefined }).setup();
    await scene.write([3]);
    await untilSettled(await scene.start({ ...mode, from: undefined }), GROUP);
    expect(scene.seen).toEqual([3]);
  });

  it("gives a binary event its exact bytes", async () => {
    await using scene = await Scene.set();
    const bytes = Buffer.from([0, 255, 104, 105]);
    const got: unknown[] = [];
    await scene.writer.appendRaw(scene.stream, "Blob", bytes);
    await scene.rig.instance((bus) =>
      bus
        .group(GROUP, { ...mode, external: scene.stream, from: "beginning" })
        .on("Blob", (data, { raw }) => got.push(data, (raw as EventStoreEntry).bytes)),
    );
    await until(() => got.length > 0);
    expect(got).toEqual([bytes, bytes]);
  });

  it.skipIf(onRealServer)("reads the same on a retry, in the dead letters and on a replay", async () => {
    await using scene = await Scene.set();
    // The HTTP API would rewrite these bytes, which the server's other clients store as they are.
    const metadata = '\uFEFF{"by":9007199254740993,"list":[1],"lookalike":{"type":"Buffer","data":[1]}}';
    const events = BODIES.map((data) => ({ id: randomUUID(), type: "Odd", data, metadata, isJson: true }));
    scene.standIn?.store.append(scene.stream, events);
    const options = { ...mode, key: mode.key && (() => "k"), external: scene.stream, from: "beginning" } as const;
    const [first] = await expectSameReadings(
      (define) => scene.rig.instance(define),
      options,
      ({ raw }) => raw,
    );
    expect(first?.event.metadata).toMatchObject({ by: "9007199254740993", list: [1] });
  });

  it("passes over types that nobody handles, and keeps those that a newer instance has bound", async () => {
    await using scene = await Scene.set();
    const old = await scene.start(mode);
    await scene.writer.append(scene.stream, [{ eventType: "Noise", data: {} }]);
    await untilSettled(old, GROUP);
    const newer = scene.rig.bus();
    newer.group(GROUP, { ...mode, external: scene.stream }).on("Added", () => {});
    await newer.setup();
    await scene.writer.append(scene.stream, [{ eventType: "Added", data: {} }]);
    await scene.untilError("NO_HANDLER", /Added/);
    const { backlog, dead } = await statsOf(old, GROUP);
    expect(backlog + dead).toBeGreaterThan(0);
    expect(old.health().groups[0]?.filtered).toBe(1);
    await old.unbind(GROUP, "Added");
    expect((await old.stats()).groups[0]?.bindings).toEqual(["Stepped"]);
  });

  it("leaves events waiting while it is paused", async () => {
    await using scene = await Scene.set();
    const bus = scene.rig.bus();
    const group = bus.group(GROUP, { ...mode, external: scene.stream }).on(Stepped, ({ n }) => scene.seen.push(n));
    await bus.start();
    await group.pause();
    await scene.write([1, 2]);
    await until(async () => (await statsOf(bus, GROUP)).backlog === 2);
    expect(scene.seen).toEqual([]);
    await group.resume();
    await untilSettled(bus, GROUP);
    expect(scene.seen).toEqual([1, 2]);
  });

  it("stops in every instance once the group is deleted", async () => {
    await using scene = await Scene.set();
    const running = await scene.start(mode);
    await scene.rig.bus().deleteGroup(GROUP);
    await scene.untilError("RESOURCE_LOST", /was deleted/);
    expect(running.health().ok).toBe(false);
    expect(await scene.info()).toBeUndefined();
    expect((await running.stats()).groups).toEqual([]);
    await expect(running.deadLetters(GROUP).list()).rejects.toMatchObject({ code: "UNKNOWN_GROUP" });
  });

  it("feeds a bus that publishes elsewhere", async () => {
    await using scene = await Scene.set();
    const define = (bus: ReturnType<typeof createBus>) => {
      const source = { ...mode, transport: fromUrl(scene.url), external: scene.stream };
      bus.group(GROUP, source).on(Stepped, (step, ctx) => ctx.publish(Keyed, step));
      bus.group("listener").on(Keyed, ({ n }) => scene.seen.push(n));
    };
    const bus = await scene.rig.instance(define, { transport: memory(), partitions: 4, retention: 1000 });
    await scene.write([1, 2, 3]);
    await scene.untilSeen(3);
    expect(scene.seen).toEqual([1, 2, 3]);
    expect(bus.health()).toMatchObject({ ok: true });
  });
});
