import { describe, expect, it } from "vitest";
import { PermanentError } from "../../src/index.ts";
import { sleep } from "../../src/support/time.ts";
import { statsOf, until, untilParked, untilSettled } from "../../src/testing/conformance/rig.ts";
import { ascending, byKey, GROUP, MODES, Scene } from "./scene.ts";

describe.concurrent.each(MODES)("a reset %s", (_, mode) => {
  it("has a running group read its stream again", async () => {
    await using scene = await Scene.set();
    await scene.write([1, 2, 3]);
    const bus = await scene.start(mode);
    await scene.untilSeen(3);
    await untilSettled(bus, GROUP);
    expect(await scene.rig.bus().resetGroup(GROUP, { from: "beginning" })).toMatchObject({ repeat: 3, skip: 0 });
    await scene.write([4]);
    await scene.untilSeen(4);
    expect([scene.seen, scene.rig.errors]).toEqual([[1, 2, 3, 1, 2, 3, 4], []]);
  });

  it("skips to a time and to now, and stats give the backlog's age", async () => {
    await using scene = await Scene.set();
    const bus = scene.define(mode);
    await scene.write([1, 2]);
    await bus.setup();
    // The server's Date header has whole seconds.
    await sleep(1500);
    const from = new Date();
    await sleep(100);
    await scene.write([3, 4, 5]);
    expect((await bus.stats()).groups[0]?.age).toBeGreaterThan(500);
    expect(await bus.resetGroup(GROUP, { from })).toMatchObject({ repeat: 0, skip: 2 });
    expect((await statsOf(bus, GROUP)).backlog).toBe(3);
    expect(await bus.resetGroup(GROUP, { from: "now" })).toMatchObject({ repeat: 0, skip: 3 });
    await scene.write([6]);
    await bus.start();
    await scene.untilSeen(1);
    expect(scene.seen).toEqual([6]);
  });
});

it.concurrent("a reset frees a parked key, and keeps its letter", async () => {
  await using scene = await Scene.set();
  await scene.write([1, 2, 3]);
  let isBroken = true;
  const bus = await scene.start(byKey, ({ n }) =>
    isBroken && n === 2 ? Promise.reject(new PermanentError("no")) : scene.seen.push(n),
  );
  await untilParked(bus, GROUP, { keys: 1, events: 1 });
  isBroken = false;
  await bus.resetGroup(GROUP, { from: "beginning" });
  await scene.untilSeen(3);
  expect(scene.seen).toEqual([1, 1, 2, 3]);
  expect(await bus.deadLetters(GROUP).list()).toMatchObject([{ parked: false, event: { key: "k", data: { n: 2 } } }]);
});

it.concurrent("a reset keeps a subscription's settings, and is refused while the server has parked events", async () => {
  await using scene = await Scene.set();
  await scene.subscribe({ startFrom: 0, maxRetryCount: 7 });
  await scene.write([1, 2]);
  const broken = await scene.start({}, ({ n }) => n === 1 && Promise.reject(new PermanentError("no")), {
    records: false,
  });
  await until(() => broken.health().groups[0]?.dead === 1 && broken.health().groups[0]?.handled === 1);
  await expect(broken.resetGroup(GROUP, { from: "now" })).rejects.toMatchObject({ code: "UNSUPPORTED" });
  await broken.stop();

  const bus = scene.define();
  await bus.setup();
  await expect(bus.resetGroup(GROUP, { from: "beginning" })).rejects.toMatchObject({ code: "CONFLICT" });
  await bus.deadLetters(GROUP).drop("all");
  await bus.resetGroup(GROUP, { from: "beginning" });
  await bus.start();
  await scene.untilSeen(2);
  expect([ascending(scene.seen), (await scene.info()).config.maxRetryCount]).toEqual([[1, 2], 7]);
});
