import { describe, expect, it } from "vitest";
import { type Bus, memory, PermanentError } from "../../src/index.ts";
import { connectLog } from "../../src/kit/log/connection.ts";
import { sleep } from "../../src/support/time.ts";
import {
  Keyed,
  keysNamed,
  Loose,
  latch,
  publishSteps,
  Rig,
  range,
  statsOf,
  until,
} from "../../src/testing/conformance/rig.ts";
import { MemoryLog } from "../../src/transports/memory/driver.ts";
import { Bulky, steadily } from "../scenarios/stage.ts";
import { natsServerPath } from "../support/nats-server.ts";
import { describeWith } from "../support/requires.ts";
import { onOwnServer } from "./own-server.ts";

async function deleteUnderLoad(rig: Rig) {
  const deleted = latch();
  const signals: AbortSignal[] = [];
  const running = await rig.instance((bus) =>
    bus.group("g").on("step.*", async (_, { signal }) => {
      signals.push(signal);
      await deleted.opened;
      throw new PermanentError("Too late");
    }),
  );
  const admin = rig.bus();
  await Promise.all([Keyed, Loose].map((event) => publishSteps(admin, keysNamed(4), 1, event)));
  await until(() => signals.length === 8);
  await admin.deleteGroup("g");
  deleted.open();
  await running.stop();
  const reborn = await rig.instance((bus) => bus.group("g").on("step.*", () => {}));
  expect(await statsOf(reborn, "g")).toMatchObject({ backlog: 0, dead: 0 });
  expect(signals.map(({ reason }) => reason?.code)).toEqual(signals.map(() => "RESOURCE_LOST"));
}

async function createDuringDeletion(rig: Rig, log: MemoryLog) {
  const define = (bus: Bus) => bus.group("g").on(Keyed, () => {});
  await (await rig.instance(define)).stop();
  log.dropDelayed = async () => void (await rig.instance(define));
  const admin = rig.bus();
  await admin.deleteGroup("g");
  expect((await admin.stats()).groups).toMatchObject([{ name: "g" }]);
}

const DELETION = "the running handlers of a deleted group leave nothing for the next of its name";

describe("groups in memory", () => {
  it("one that is created again during its deletion stays listed, so that retention waits for it", async () => {
    const log = new MemoryLog();
    const rig = new Rig({ name: "memory", open: (settings) => connectLog(log, settings) });
    await createDuringDeletion(rig, log).finally(() => rig[Symbol.asyncDispose]());
  });

  it(DELETION, async () => {
    const rig = new Rig(memory());
    await deleteUnderLoad(rig).finally(() => rig[Symbol.asyncDispose]());
  });
});

describeWith("nats-server", natsServerPath, "groups on NATS", () => {
  onOwnServer(DELETION, {}, deleteUnderLoad);

  onOwnServer("handlers that block the event loop for a second each cost no lease", {}, async (stage) => {
    const keys = keysNamed(12);
    const worker = await stage.worker({ quirks: Object.fromEntries(keys.map((key) => [key, "block"])) });
    await publishSteps(stage.bus(), keys, 1);
    await worker.until(() => worker.said("end").length >= keys.length);
    expect(worker.said("error")).toEqual([]);
    expect(
      worker
        .said("begin")
        .map(({ key }) => key)
        .sort(),
    ).toEqual(keys.sort());
  });

  onOwnServer("the longest namespace takes the longest group names, and tells them apart", {}, async (stage) => {
    const names = ["A", "B"].map((last) => "G".repeat(63) + last);
    const seen: string[] = [];
    const bus = await stage.instance((bus) => names.map((name) => bus.group(name).on(Loose, () => seen.push(name))), {
      namespace: "N".repeat(64),
    });
    await bus.publish(Loose, { key: "", n: 1 });
    await until(() => seen.length === 2);
    expect(seen.sort()).toEqual(names);
  });

  onOwnServer("a group that stops amid other groups' events has no backlog", {}, async (stage) => {
    const names = ["a", "b", "c", "d"];
    const buses = await Promise.all(names.map((name) => stage.instance((bus) => bus.group(name).on(Loose, () => {}))));
    const publisher = stage.bus();
    await Promise.all(range(3000).map(() => publisher.publish(Bulky, "")));
    const published: Promise<unknown>[] = [];
    const stopPublishing = steadily(1, () => published.push(...range(50).map(() => publisher.publish(Bulky, ""))));
    for (const bus of buses) await sleep(20).then(() => bus.stop());
    await stopPublishing();
    await Promise.all(published);
    const backlogs = async () => (await publisher.stats()).groups.map(({ backlog }) => backlog);
    await until(async () => (await backlogs()).every((backlog) => backlog === 0));
  });
});
