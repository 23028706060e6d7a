import { randomBytes } from "node:crypto";
import { describe, expect, it } from "vitest";
import { PermanentError } from "../../src/index.ts";
import { statsOf, until, untilSettled } from "../../src/testing/conformance/rig.ts";
import { byKey, GROUP, MODES, onRealServer, Scene } from "./scene.ts";

/** What the streams that lanebus has written, and not emptied, are for. */
function ownStreams(scene: Scene) {
  const names = scene.standIn?.store.readable() ?? [];
  return names.flatMap((name) => /^lanebus-[^.]+\.(.*)/.exec(name)?.[1] ?? []).sort();
}

/** Leaves two dead letters that are stored in parts. */
async function failOnLargeEvents(scene: Scene, mode: object) {
  for (const n of [1, 2]) {
    const data = { key: "k", n, pad: randomBytes(300_000).toString("hex") };
    await scene.writer.append(scene.stream, [{ eventType: "Stepped", data }]);
  }
  const failed = new Set<number>();
  const bus = await scene.start(mode, ({ n }) =>
    failed.has(n) ? scene.seen.push(n) : failed.add(n) && Promise.reject(new PermanentError("bug")),
  );
  await scene.letters(bus, 2);
  expect(ownStreams(scene).filter((name) => name.startsWith("parts."))).toHaveLength(2);
  return bus;
}

describe.skipIf(onRealServer).concurrent.each(MODES)("a group that consumes %s", (_, mode) => {
  it("deletes the replays that it has handled, their parts, and the reports of instances that have gone", async () => {
    await using scene = await Scene.set();
    const bus = await failOnLargeEvents(scene, mode);
    await bus.deadLetters(GROUP).replay("all");
    await scene.untilSeen(2);
    await untilSettled(bus, GROUP);
    await bus.stop();
    const leftovers = () => ownStreams(scene).filter((name) => /^(parts\.|replays\.|roster\.g\.)/.test(name));
    // An instance clears up as it starts, and the server takes a moment to store a subscription's checkpoint.
    await until(async () => {
      await (await scene.start(mode)).stop();
      return leftovers().length === 0;
    }, leftovers);
    expect(scene.seen).toEqual([1, 2]);
  });

  it("leaves only its name and an empty roster when it is deleted", async () => {
    await using scene = await Scene.set();
    await (await failOnLargeEvents(scene, mode)).stop();
    const tool = scene.rig.bus();
    const [first] = await tool.deadLetters(GROUP).list();
    await tool.deadLetters(GROUP).replay([first?.id as string]);
    await tool.deleteGroup(GROUP);
    expect(ownStreams(scene)).toEqual(["namespace", "roster.g"]);
  });
});

describe.concurrent("a source that changes under a group with a key", () => {
  it("is reported if it has dropped an event that the last reader left unfinished", async () => {
    await using scene = await Scene.set();
    await scene.write([1], "stuck");
    await scene.write([2], "other");
    const first = await scene.start(byKey, ({ n }) => (n === 1 ? Promise.reject(new Error("no")) : scene.seen.push(n)));
    await scene.untilSeen(1);
    await first.stop();
    await scene.writer.truncate(scene.stream, 1);
    await untilSettled(await scene.start(byKey), GROUP);
    await scene.untilError("RESOURCE_LOST", /Skipped 1 .* from "0@/);
  });

  it.skipIf(onRealServer)("fails health() if its numbers go back", async () => {
    await using scene = await Scene.set();
    await scene.write([1, 2, 3]);
    const first = await scene.start(byKey);
    await untilSettled(first, GROUP);
    await first.stop();
    scene.standIn?.store.stream(scene.stream).events.splice(0);
    await scene.write([4]);
    const bus = await scene.start(byKey);
    await scene.untilError("RESOURCE_LOST", /ends at event 0, but the group has read to 2/);
    expect(bus.health().ok).toBe(false);
    expect((await statsOf(bus, GROUP)).backlog).toBe(0);
  });
});
