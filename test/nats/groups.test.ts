import { expect } from "vitest";
import { sleep } from "../../src/support/time.ts";
import { keysNamed, Loose, publishSteps, range, statsOf, until } from "../../src/testing/conformance/rig.ts";
import { NatsLog } from "../../src/transports/nats/driver.ts";
import { resolveOptions } from "../../src/transports/nats/options.ts";
import { Names } from "../../src/transports/nats/storage/names.ts";
import { DELETION, deleteUnderLoad } from "../scenarios/deleted-group.ts";
import { Bulky, steadily } from "../scenarios/stage.ts";
import { withClient } from "../support/nats-broker.ts";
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

  onOwnServer("other groups' events that a killed instance had in hand are no backlog", {}, async (stage, server) => {
    const bus = stage.bus();
    bus.group("g").on(Loose, () => {});
    await bus.setup();
    const names = new Names(stage.namespace);
    const takeWithoutAck = () =>
      withClient(server.url, async (jsm) => {
        const consumer = await jsm.jetstream().consumers.get(names.stream("events"), names.consumer("g"));
        return (await consumer.next())?.seq;
      });
    await bus.publish(Bulky, "");
    expect([await takeWithoutAck(), (await statsOf(bus, "g")).backlog]).toEqual([1, 0]);
    await bus.publish(Loose, { key: "", n: 1 });
    await until(async () => (await takeWithoutAck()) === 2);
    expect((await statsOf(bus, "g")).backlog).toBeGreaterThan(0);
  });

  onOwnServer("a reader that closes lets its pull end first", {}, async (stage, server) => {
    const PULL = 500;
    const bus = stage.bus();
    bus.group("g").on(Bulky, () => {});
    await bus.setup();
    await Promise.all(range(2 * PULL).map(() => bus.publish(Bulky, "")));
    const settings = { namespace: stage.namespace, service: "reader", partitions: undefined, retention: undefined };
    const log = await NatsLog.open(resolveOptions(server.url), { ...settings, report() {} });
    stage.keep({ [Symbol.asyncDispose]: () => log.close() });
    const queue = log.queue("g", 1);
    const { signal } = new AbortController();
    const reader = await queue.open({ draining: signal, lost: signal });
    const base = Number((await queue.progress())?.positions[0]);
    void reader?.read({ events: PULL, bytes: 1e8 });
    await reader?.close(() => true);
    await until(async () => (await queue.progress())?.pending === 0);
    expect((await queue.progress())?.positions).toEqual([base + PULL]);
  });
});
