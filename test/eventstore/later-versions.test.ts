import { describe, expect, it } from "vitest";
import { PermanentError } from "../../src/index.ts";
import { statsOf, until, untilSettled } from "../../src/testing/conformance/rig.ts";
import { ascending, GROUP, MODES, onRealServer, Scene } from "./scene.ts";

describe.skipIf(onRealServer).concurrent.each(["21.10", "26.1"] as const)("the replies of %s", (version) => {
  it.each(MODES)("give a binary event, and a link whose target is gone, %s", async (_, mode) => {
    await using scene = await Scene.set(version);
    const target = `${scene.stream}-a`;
    await scene.writer.appendRaw(target, "Stepped", '{"key":"k","n":1}');
    await scene.write([2], "k", target);
    await scene.writer.link(scene.stream, [`9@${target}`, `0@${target}`, `1@${target}`]);
    const headers = { accept: "application/vnd.eventstore.atom+json" };
    const { body } = await scene.writer.call("GET", `/streams/${scene.stream}?embed=body`, headers);
    const [, binary, gone] = JSON.parse(String(body)).entries;
    expect([binary.data, gone.eventType]).toEqual([null, version === "26.1" ? null : undefined]);
    await scene.start(mode);
    await scene.untilSeen(2);
    expect(scene.seen).toEqual([1, 2]);
    await scene.untilError("RESOURCE_LOST", new RegExp(`Skipped 1 .*"9@${target}"`));
  });

  it("list and replay what lanebus gave up on, and what the server parked", async () => {
    await using scene = await Scene.set(version);
    await scene.subscribe();
    await scene.writer.appendRaw(scene.stream, "Stepped", '{"key":"k","n":1}');
    await scene.write([2]);
    await scene.writer.park(scene.stream, scene.subscription, 1);
    let broken = true;
    const bus = await scene.start({}, ({ n }) =>
      broken ? Promise.reject(new PermanentError("no")) : scene.seen.push(n),
    );
    expect(await scene.letters(bus, 2)).toHaveLength(2);
    broken = false;
    await bus.deadLetters(GROUP).replay("all");
    await scene.untilSeen(2);
    expect([ascending(scene.seen), (await statsOf(bus, GROUP)).dead]).toEqual([[1, 2], 0]);
  });

  it("tell a checkpoint at event 0 from none, when a lost subscription is created again", async () => {
    await using scene = await Scene.set(version);
    await scene.write([1]);
    const path = `/subscriptions/${scene.stream}/${scene.subscription}`;
    const first = await scene.start();
    await scene.untilSeen(1);
    await until(async () => (await scene.info()).lastCheckpointedEventPosition === "0");
    await first.stop();
    await (await scene.start()).stop();
    await scene.writer.call("DELETE", path);
    await scene.write([2]);
    await untilSettled(await scene.start(), GROUP);
    expect(scene.seen).toEqual([1, 2]);
  });
});
