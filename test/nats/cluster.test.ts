import { randomUUID } from "node:crypto";
import { afterAll, beforeAll, expect, it, onTestFinished } from "vitest";
import type { Bus, Transport } from "../../src/index.ts";
import { sleep } from "../../src/support/time.ts";
import { History } from "../../src/testing/conformance/history.ts";
import {
  Keyed,
  keysNamed,
  Loose,
  publishSteps,
  Rig,
  range,
  until,
  untilBalanced,
  untilSettled,
} from "../../src/testing/conformance/rig.ts";
import { NatsLog } from "../../src/transports/nats/driver.ts";
import { nats } from "../../src/transports/nats/index.ts";
import { resolveOptions } from "../../src/transports/nats/options.ts";
import type { NatsStateStore } from "../../src/transports/nats/state/state-store.ts";
import { Header } from "../../src/transports/nats/storage/names.ts";
import { expectNoSkips, steadily } from "../scenarios/stage.ts";
import { isReplicated, withClient } from "../support/nats-broker.ts";
import { launchNatsCluster, type NatsServer, natsServerPath } from "../support/nats-server.ts";
import { describeWith } from "../support/requires.ts";
import { expectBusyKeysPassRefusalsAndEachOther, expectRunStopsAtRefusal, limitEventSize, Padded } from "./busy-key.ts";

describeWith("nats-server", natsServerPath, "a NATS cluster of three", () => {
  let nodes: NatsServer[] = [];
  const urls = () => nodes.map(({ url }) => url);
  const ask: <T>(use: Parameters<typeof withClient<T>>[1]) => Promise<T> = (use) => withClient(urls(), use);

  beforeAll(async () => {
    nodes = await launchNatsCluster();
    let refusal: unknown;
    const isReady = () =>
      ask((jsm) => jsm.streams.add({ name: randomUUID(), num_replicas: 3 })).catch((error) => {
        refusal = error;
        return sleep(200);
      });
    await until(isReady, () => [refusal, ...nodes.map(({ log }) => log)]);
  });
  afterAll(() => Promise.all(nodes.map((node) => node.dispose())));

  function rigOn(transport: Transport) {
    const rig = new Rig(transport);
    onTestFinished(() => rig[Symbol.asyncDispose]());
    return rig;
  }

  const replicasOf = ({ namespace }: Rig) =>
    ask(async (jsm) => {
      const kinds = ["EVENTS", "DELAYED", "DEAD", "STATE"];
      const infos = await Promise.all(kinds.map((kind) => jsm.streams.info(`LANEBUS_${kind}_${namespace}`)));
      return infos.map(({ config }) => config.num_replicas);
    });

  it("a busy key's run stops at an event that the stream refuses", () => {
    const url = urls()[0] as string;
    return expectRunStopsAtRefusal(url, "runs", 3000, () => limitEventSize(url, "runs", 2000));
  });

  it("a busy key keeps its order past refused events and another publisher's", () =>
    expectBusyKeysPassRefusalsAndEachOther(rigOn(nats({ url: urls() })), urls()[0] as string));

  it("a busy key's publish is not confirmed by a leader that knows no batches, and has refused it", () =>
    ask(async (_, connection) => {
      const publish = connection.publish.bind(connection);
      let commits = 0;
      connection.publish = (subject, data, options) => {
        if (options?.headers?.has(Header.batchCommit)) commits++;
        for (const name of [Header.batchId, Header.batchSequence, Header.batchCommit]) options?.headers?.delete(name);
        publish(subject, data, options);
      };
      await using rig = new Rig(nats({ connection }));
      const bus = await rig.instance(() => {});
      await limitEventSize(urls()[0] as string, rig.namespace, 2000);
      const results = await Promise.allSettled(
        range(300).map((n) => bus.publish(Padded, { key: "a", n, pad: n === 40 ? "x".repeat(3000) : "" })),
      );
      expect(results.flatMap(({ status }, n) => (status === "rejected" ? [n] : []))).toEqual([40]);
      expect(commits).toBeLessThan(2);
    }));

  it("a stream with one replica gets no atomic batch, even if it allows them", async () => {
    const options = resolveOptions({ url: urls(), replicas: 1 });
    const settings = { namespace: "one", service: "test", partitions: undefined, retention: undefined, report() {} };
    await (await NatsLog.open(options, settings)).close();
    await ask((jsm) => jsm.streams.update("LANEBUS_EVENTS_one", { allow_atomic: true }));
    const log = await NatsLog.open(options, settings);
    onTestFinished(() => log.close());
    const event = { type: "t", body: "", partition: 0, to: undefined, delay: undefined, note: undefined };
    expect(await log.appendRun(["a", "b"].map((token) => ({ ...event, token })))).toBe(0);
  });

  it("of many writes over one revision of a record, one alone is stored", async () => {
    const settings = { namespace: "race", service: "test", partitions: undefined, retention: undefined, report() {} };
    const logs = await Promise.all(urls().map((url) => NatsLog.open(resolveOptions(url), settings)));
    onTestFinished(async () => void (await Promise.all(logs.map((log) => log.close()))));
    const stores = [...logs, ...logs].map(({ stateStore }) => stateStore);
    const [first] = stores as [NatsStateStore];
    for (const round of range(30)) {
      if (round % 5 === 4) await first.remove("key");
      const expected = await first.get("key");
      const results = await Promise.all(stores.map((stateStore, index) => stateStore.put("key", `${index}`, expected)));
      const winners = results.flatMap((revision, index) => (revision ? { revision, value: `${index}` } : []));
      expect(winners).toEqual([await first.get("key")]);
    }
  });

  it("instances that start together get three replicas of each stream", async () => {
    const rig = rigOn(nats({ url: urls() }));
    const history = new History();
    const define = (bus: Bus) => bus.group("g").on(Keyed, (step) => history.run(step));
    const buses = await Promise.all(range(6).map(() => rig.instance(define)));
    await publishSteps(rig.bus(), keysNamed(20), 5);
    await untilBalanced(buses);
    await untilSettled(rig.bus(), "g");
    history.assertExact(keysNamed(20), 5);
    expect([await replicasOf(rig), rig.errors]).toEqual([[3, 3, 3, 3], []]);
  });

  it("a start asks again when a consumer that is electing its leader gives no answer", () =>
    ask(async (_, connection) => {
      const publish = connection.publish.bind(connection);
      let asked = 0;
      connection.publish = (subject, data, options) => {
        if (!/CONSUMER\.INFO\..*_GROUP_g$/.test(subject) || ++asked > 1) publish(subject, data, options);
      };
      await using rig = new Rig(nats({ connection }));
      await rig.consumer(Keyed, {}, () => {});
      expect(rig.errors).toEqual([]);
      // Being told that there is no such consumer is an answer.
      expect(asked).toBeGreaterThan(1);
      expect(asked).toBeLessThan(10);
    }));

  it("replicas is honoured, kept by a bus that leaves it out or wants fewer, and refused if it cannot be met", async () => {
    const rig = rigOn(nats({ url: urls() }));
    const startWith = (replicas?: number) => rig.bus({ transport: nats({ url: urls(), replicas }) }).start();
    await expect(startWith(5)).rejects.toThrow(/lower "replicas"/);
    await startWith(1);
    await startWith();
    expect(await replicasOf(rig)).toEqual([1, 1, 1, 1]);
    await startWith(3);
    await startWith(1);
    expect(await replicasOf(rig)).toEqual([3, 3, 3, 3]);
    expect(rig.errors.join()).toMatch(/keeps replicas: 3, though this bus asks for 1/);
  });

  it("killing a stream's leader under load loses nothing, and keeps each key's order", async () => {
    const rig = rigOn(nats({ url: urls() }));
    const history = new History();
    const loose = new Set<number>();
    const keys = keysNamed(20);
    const define = (bus: Bus) =>
      bus
        .group("g")
        .on(Keyed, (step) => history.run(step))
        .on(Loose, ({ n }) => loose.add(n));
    const buses = [await rig.instance(define), await rig.instance(define)];
    const publisher = rig.bus({ publishTimeout: 60_000 });
    const publishes: Promise<unknown>[] = [];
    let sent = 0;
    const finish = steadily(50, (n) => {
      sent = n;
      publishes.push(
        publisher.publish(Loose, { key: "", n }),
        ...keys.map((key) => publisher.publish(Keyed, { key, n })),
      );
    });
    onTestFinished(async () => void (await Promise.allSettled([finish(), ...publishes])));
    const caughtUpWith = (n: number) =>
      until(
        () => keys.every((key) => history.steps.get(key)?.includes(n)) && range(n, 1).every((each) => loose.has(each)),
        () => [n, loose.size, buses.map((bus) => bus.health()), rig.errors.map(({ message }) => message)],
      );

    for (const kind of ["EVENTS", "STATE"]) {
      await caughtUpWith(sent + 10);
      const { cluster } = await ask((jsm) => jsm.streams.info(`LANEBUS_${kind}_${rig.namespace}`));
      const leader = nodes[Number(cluster?.leader?.slice(1))] as NatsServer;
      await leader.stop("kill");
      const afterKill = sent + 10;
      // The election may take several rounds, and has a wait to itself.
      await until(() => loose.has(afterKill));
      await caughtUpWith(afterKill);
      await leader.start();
      await until(async () => (await isReplicated(nodes, rig.namespace)) || sleep(200));
    }
    await finish();
    await Promise.all(publishes);
    await caughtUpWith(sent);
    for (const key of keys) expectNoSkips(history.steps.get(key), sent);
    expect(history.overlaps).toEqual([]);
  });
});
