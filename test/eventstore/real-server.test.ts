/** What a real 5.0.11 was seen to do, beyond the recordings. */
import { describe, expect, it } from "vitest";
import { PermanentError } from "../../src/index.ts";
import { statsOf, until, untilSettled } from "../../src/testing/conformance/rig.ts";
import { GROUP, onRealServer, Scene } from "./scene.ts";
import { READER } from "./stand-in/server.ts";

it("replaces bytes that are not UTF-8 in an event posted as JSON, and gives an empty answer a type", async () => {
  await using scene = await Scene.set();
  await scene.writer.appendRaw(scene.stream, "Odd", Buffer.from([0x22, 0xff, 0x22]), "application/json");
  const read = (number: number) =>
    scene.writer.call("GET", `/streams/${scene.stream}/${number}`, { accept: "application/octet-stream" });
  expect((await read(0)).body).toEqual(Buffer.from('"\uFFFD"'));
  const { body, headers } = await scene.writer.call("GET", `/streams/${scene.stream}-none/0/forward/1`);
  expect([body.length, headers["content-type"]]).toEqual([0, expect.stringContaining("text/plain")]);
});

it.skipIf(onRealServer)("repeats what was acked since the checkpoint after a restart, and loses nothing", async () => {
  await using scene = await Scene.set();
  await scene.subscribe({ minCheckPointCount: 100 });
  await scene.write([1, 2]);
  await untilSettled(await scene.start(), GROUP);
  await scene.standIn?.stop();
  await scene.standIn?.start();
  await scene.write([3]);
  await scene.untilSeen(3);
  expect(scene.seen).toEqual([1, 2, 1, 2, 3]);
});

describe.skipIf(onRealServer).concurrent("a user who is no admin", () => {
  async function startWithLetter(scene: Scene) {
    await scene.subscribe();
    await scene.write([1, 2]);
    let failed = false;
    const handle = ({ n }: { n: number }) => {
      if (failed) return scene.seen.push(n);
      failed = true;
      throw new PermanentError("no");
    };
    const bus = await scene.start({}, handle, READER);
    await scene.letters(bus, 1);
    await scene.untilSeen(1);
    return bus;
  }

  it("consumes an existing subscription, and gets the replays once an admin has made one", async () => {
    await using scene = await Scene.set();
    const bus = await startWithLetter(scene);
    const denied = { code: "ACCESS_DENIED", message: expect.stringMatching(/first replay.*admin/) };
    await expect(bus.deadLetters(GROUP).replay("all")).rejects.toMatchObject(denied);
    expect([bus.health().ok, (await statsOf(bus, GROUP)).dead]).toEqual([true, 1]);
    expect(await scene.rig.bus().deadLetters(GROUP).replay("all")).toBe(1);
    await scene.untilSeen(2);
    expect(scene.seen).toEqual([2, 1]);
  });

  it("fails its health while replays wait with no subscription, until an admin runs setup()", async () => {
    await using scene = await Scene.set();
    const bus = await startWithLetter(scene);
    const admin = scene.define();
    await bus.stop();
    await admin.deadLetters(GROUP).replay("all");
    const replays = scene.standIn?.subscriptions().find((name) => name.includes(".replays."));
    await scene.writer.call("DELETE", `/subscriptions/${replays?.replace("::", "/")}`);
    const next = await scene.start({}, undefined, READER);
    await until(() => /admin/.test(next.health().problems.join()));
    await admin.setup();
    await scene.untilSeen(2);
    await until(() => next.health().ok);
  });

  it("cannot start on a subscription that is missing", async () => {
    await using scene = await Scene.set();
    await expect(scene.start({}, undefined, READER)).rejects.toMatchObject({ code: "ACCESS_DENIED" });
  });
});
