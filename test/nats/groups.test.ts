import { expect } from "vitest";
import { sleep } from "../../src/support/time.ts";
import { keysNamed, Loose, publishSteps, range, until } from "../../src/testing/conformance/rig.ts";
import { DELETION, deleteUnderLoad } from "../scenarios/deleted-group.ts";
import { Bulky, steadily } from "../scenarios/stage.ts";
import { natsServerPath } from "../support/nats-server.ts";
import { describeWith } from "../support/requires.ts";
import { onOwnServer } from "./own-server.ts";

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
