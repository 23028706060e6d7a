import { randomBytes } from "node:crypto";
import { describe, expect, it } from "vitest";
import { PermanentError } from "../../src/index.ts";
import type { Step } from "../../src/testing/conformance/rig.ts";
import { statsOf, until, untilSettled } from "../../src/testing/conformance/rig.ts";
import { eventStore } from "../../src/transports/eventstore/index.ts";
import { expectParkingOnSource } from "../scenarios/source-parking.ts";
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
    expect(ownStreams(scene)).toEqual(["catalog", "namespace", "roster.g"]);
  });

  it("leaves nothing when its namespace is deleted, and takes nothing of another's", async () => {
    await using scene = await Scene.set();
    const namespace = `${scene.rig.namespace}.g`;
    await scene.write([0]);
    await (await scene.start(mode, undefined, {}, { namespace })).stop();
    const before = scene.standIn?.store.readable().sort();
    const subscriptions = scene.standIn?.subscriptions();
    const bus = await failOnLargeEvents(scene, { ...mode, filter: ({ data }) => data.n > 0 });
    const settings = { namespace: scene.rig.namespace, service: "test", partitions: undefined, retention: undefined };
    const connection = await eventStore(scene.url).open({ ...settings, report() {} });
    await connection
      .starts(GROUP)
      .write("0".repeat(32), 1)
      .finally(() => connection.close());
    await expect(scene.rig.bus().deleteNamespace()).rejects.toMatchObject({ code: "CONFLICT" });
    await bus.deleteNamespace();
    expect(scene.standIn?.store.readable().sort()).toEqual(before);
    expect(scene.standIn?.subscriptions()).toEqual(subscriptions);
    await expect(scene.rig.bus({ createNamespace: false }).stats()).rejects.toMatchObject({
      code: "UNKNOWN_NAMESPACE",
    });
    await scene.start(mode);
    await scene.untilSeen(3);
  });
});

it("leaves a subscription that was there before its group, when the namespace is deleted", async () => {
  await using scene = await Scene.set();
  await scene.subscribe();
  await (await scene.start()).deleteNamespace();
  expect(await scene.info()).toMatchObject({ groupName: scene.subscription });
});

it.skipIf(onRealServer)("deletes a namespace that 0.1.0 wrote, which has no catalog", async () => {
  await using scene = await Scene.set();
  const bus = await failOnLargeEvents(scene, {});
  await bus.stop();
  await scene.writer.deleteStream(`lanebus-${scene.rig.namespace}.catalog`, "soft");
  await bus.deleteNamespace();
  expect(ownStreams(scene)).toEqual([]);
});

it("parks a key, lets a failing one hold up no other, and leaves no page behind", async () => {
  await using scene = await Scene.set();
  const write = (steps: Step[]) =>
    scene.writer.append(
      scene.stream,
      steps.map((data) => ({ eventType: "Stepped", data })),
    );
  const options = { external: scene.stream, from: "beginning" } as const;
  const raw = await expectParkingOnSource((define) => scene.rig.instance(define), options, write);
  expect(raw).toMatchObject({ eventType: "Stepped", eventNumber: 2 });
  const pages = () => ownStreams(scene).filter((name) => name.startsWith("page"));
  if (!onRealServer) await until(() => pages().length === 0, pages);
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
