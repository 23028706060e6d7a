import { AckPolicy } from "@nats-io/jetstream";
import { connect, type Msg, nanos } from "@nats-io/transport-node";
import { expect } from "vitest";
import { connectLog } from "../../src/kit/log/connection.ts";
import type { OpenSettings } from "../../src/port/transport.ts";
import { sleep } from "../../src/support/time.ts";
import { Keyed, Loose, range, statsOf, until } from "../../src/testing/conformance/rig.ts";
import { stampOf } from "../../src/transports/nats/consume/entry.ts";
import { NatsLog } from "../../src/transports/nats/driver.ts";
import { type NatsMessage, nats } from "../../src/transports/nats/index.ts";
import { resolveOptions } from "../../src/transports/nats/options.ts";
import { headersOf } from "../../src/transports/nats/publish/writer.ts";
import type { Stage } from "../scenarios/stage.ts";
import { withClient } from "../support/nats-broker.ts";
import { natsServerPath } from "../support/nats-server.ts";
import { describeWith } from "../support/requires.ts";
import { onOwnServer } from "./own-server.ts";

function envelope(n: number, key: string, padding = "") {
  const data = { key, n };
  return JSON.stringify({
    specversion: "1.0",
    id: `${n}`,
    type: Keyed.type,
    source: padding || "test",
    partitionkey: key,
    data,
  });
}

/** As another language would, so that no bus need be connected. */
function store({ broker, namespace }: Stage, events: { body: string; delay: number }[]) {
  const subject = `lanebus.${namespace}.delayed.0._.${Keyed.type}`;
  return withClient(broker.url, (jsm) => {
    const js = jsm.jetstream();
    return Promise.all(
      events.map(({ body, delay }) => js.publish(subject, body, { headers: headersOf({ "Lanebus-Delay": delay }) })),
    );
  });
}

async function setUp(stage: Stage) {
  const bus = stage.bus({ partitions: 1 });
  bus.group("g").on(Keyed, () => {});
  await bus.setup();
  await bus.stop();
}

function waiting({ broker, namespace }: Stage) {
  return withClient(broker.url, async (jsm) => (await jsm.streams.info(`LANEBUS_DELAYED_${namespace}`)).state.messages);
}

function untilNoneWaits(stage: Stage) {
  return until(async () => (await waiting(stage)) === 0);
}

describeWith("nats-server", natsServerPath, "delayed events on NATS", () => {
  for (const by of [3_600_000, -3_600_000]) {
    onOwnServer(`a step of the server's clock by ${by} ms neither fires nor stalls one`, {}, async (stage) => {
      const logs: NatsLog[] = [];
      const open = async (settings: OpenSettings) => {
        logs.push(await NatsLog.open(resolveOptions(stage.broker.url), settings));
        return connectLog(logs[0] as NatsLog, settings);
      };
      const handledAt: number[] = [];
      const bus = await stage.instance((bus) => bus.group("g").on(Keyed, () => handledAt.push(performance.now())), {
        transport: { name: "NATS", open },
      });
      const publishedAt = performance.now();
      await bus.publish(Keyed, { key: "k", n: 2 }, { delay: 3000 });
      // Once this one has come, the forwarder has seen the other.
      await bus.publish(Keyed, { key: "k", n: 1 }, { delay: 1 });
      await until(() => handledAt.length > 0);
      for (const { stateStore } of logs) stateStore.clock.set(stateStore.now() + by);
      await until(() => handledAt.length === 2);
      expect(Number(handledAt[1]) - publishedAt).toBeGreaterThan(2990);
    });
  }

  onOwnServer("more than the forwarder can hold come once and in order, through cuts", {}, async (stage) => {
    await setUp(stage);
    const count = 6000;
    await store(
      stage,
      range(count).map((n) => ({ body: envelope(n, `k${n % 10}`), delay: 1500 })),
    );
    await sleep(1000);
    const proxy = await stage.proxy();
    await stage.bus({ transport: nats(proxy.url) }).start();
    const dues = new Map<string, number[]>();
    const seen: number[] = [];
    await stage.instance((bus) =>
      bus.group("g").on(Keyed, ({ key, n }, { raw }) => {
        if (!dues.has(key)) dues.set(key, []);
        dues.get(key)?.push(Number((raw as NatsMessage).headers?.get("Lanebus-Due")));
        if (seen.push(n) % 2000 === 1000) proxy.cut();
      }),
    );
    await untilNoneWaits(stage);
    await until(() => seen.length >= count);
    expect(seen.toSorted((a, b) => a - b)).toEqual(range(count));
    for (const times of dues.values()) expect(times).toEqual(times.toSorted((a, b) => a - b));
  });

  onOwnServer("those that another consumer held or had put off are taken over", {}, async (stage, { url }) => {
    await setUp(stage);
    await store(
      stage,
      [1, 2].map((n) => ({ body: envelope(n, "k"), delay: 100 * n })),
    );
    await withClient(url, async (jsm) => {
      const stream = `LANEBUS_DELAYED_${stage.namespace}`;
      for await (const { name } of jsm.consumers.list(stream)) await jsm.consumers.delete(stream, name);
      await jsm.consumers.add(stream, { durable_name: "LANEBUS_FORWARDER", ack_policy: AckPolicy.Explicit });
      const consumer = await jsm.jetstream().consumers.get(stream, "LANEBUS_FORWARDER");
      (await consumer.next())?.nak(3_600_000);
      await consumer.next();
    });
    const seen: number[] = [];
    await stage.instance((bus) => bus.group("g").on(Keyed, ({ n }) => seen.push(n)));
    await until(() => seen.length === 2);
    expect(seen).toEqual([1, 2]);
  });

  onOwnServer("one in a new stream is not taken for the forwarded one with its number", {}, async (stage, { url }) => {
    const seen: number[] = [];
    const bus = await stage.instance((bus) => bus.group("g").on(Keyed, ({ n }) => seen.push(n)));
    for (const n of [1, 2]) {
      if (n === 2) await withClient(url, (jsm) => jsm.streams.delete(`LANEBUS_DELAYED_${stage.namespace}`));
      await bus.publish(Keyed, { key: "k", n }, { delay: 1 });
      await until(() => seen.includes(n));
    }
    expect(seen).toEqual([1, 2]);
  });

  onOwnServer("a small one does not pass a large one that a full stream refuses", {}, async (stage, { url }) => {
    await setUp(stage);
    const bodies = [envelope(1, "k", "x".repeat(20_000)), envelope(2, "k"), envelope(0, "other")];
    await store(
      stage,
      bodies.map((body) => ({ body, delay: 1 })),
    );
    const seen: number[] = [];
    await withClient(url, (jsm) => jsm.streams.update(`LANEBUS_EVENTS_${stage.namespace}`, { max_bytes: 10_000 }));
    await stage.instance((bus) => bus.group("g").on(Keyed, ({ n }) => seen.push(n)));
    await until(() => seen.includes(0));
    await withClient(url, (jsm) => jsm.streams.update(`LANEBUS_EVENTS_${stage.namespace}`, { max_bytes: -1 }));
    await until(() => seen.length === 3);
    expect(seen).toEqual([0, 1, 2]);
  });

  onOwnServer("one that is always refused holds up no other key", {}, async (stage, { url }) => {
    await setUp(stage);
    await withClient(url, (jsm) => jsm.streams.update(`LANEBUS_EVENTS_${stage.namespace}`, { max_msg_size: 10_000 }));
    const others = range(600, 3).map((n) => envelope(n, "other"));
    await store(
      stage,
      [envelope(1, "k", "x".repeat(20_000)), envelope(2, "k"), ...others].map((body) => ({ body, delay: 1 })),
    );
    const seen: number[] = [];
    await stage.instance((bus) => bus.group("g").on(Keyed, ({ n }) => seen.push(n)));
    await until(() => seen.length >= others.length);
    expect(seen).toEqual(range(600, 3));
  });

  onOwnServer("one too large to forward is reported and kept", { config: "max_payload: 4096" }, async (stage) => {
    await setUp(stage);
    const bodies = ["x".repeat(4060), envelope(1, "k")];
    await store(
      stage,
      bodies.map((body) => ({ body, delay: 1 })),
    );
    const seen: number[] = [];
    await stage.instance((bus) => bus.group("g").on(Keyed, ({ n }) => seen.push(n)));
    await until(async () => seen.includes(1) && stage.codes().length > 0 && (await waiting(stage)) === 1);
    expect(stage.codes()).toEqual(["EVENT_TOO_LARGE"]);
  });

  onOwnServer("deleteGroup removes one that is about to fall due", {}, async (stage) => {
    const admin = stage.bus({ partitions: 1 });
    admin.group("g").on(Keyed, () => {});
    await admin.setup();
    const seen: number[] = [];
    const sentAt = performance.now();
    await admin.send("g", Keyed, { key: "k", n: 1 }, { delay: 900 });
    // Once this one is forwarded, the forwarder has read the first.
    await admin.send("g", Keyed, { key: "k", n: 0 }, { delay: 1 });
    await until(async () => (await statsOf(admin, "g")).backlog > 0);
    await admin.deleteGroup("g");
    // On a machine so slow that it fell due first, it was sent to the old group, and the new one starts after it.
    await stage.instance((bus) => bus.group("g").on(Keyed, ({ n }) => seen.push(n)));
    await admin.send("g", Keyed, { key: "k", n: 2 }, { delay: Math.max(0, sentAt + 1000 - performance.now()) });
    await until(() => seen.includes(2));
    expect(seen).toEqual([2]);
  });

  onOwnServer("deleteGroup removes one that the server's index has lost sight of", {}, async (stage) => {
    const bus = stage.bus({ partitions: 1 });
    bus.group("g").on(Keyed, () => {});
    await bus.setup();
    for (const n of [1, 2]) await bus.send("g", Keyed, { key: "k", n }, { delay: 3_600_000 });
    await bus.send("g", Keyed, { key: "k", n: 3 }, { delay: 300 });
    for (const n of range(5)) await bus.publish(Keyed, { key: "k", n }, { delay: 3_600_000 });
    await until(async () => (await waiting(stage)) === 7);
    await bus.deleteGroup("g");
    expect(await waiting(stage)).toBe(5);
  });

  onOwnServer("a delayed event keeps its place though the server's timer for it is late", {}, async (stage, server) => {
    const seen: number[] = [];
    const bus = stage.bus();
    bus.group("g").on(Keyed, ({ n }) => void seen.push(n));
    await bus.start();
    const stream = `LANEBUS_DELAYED_${stage.namespace}`;
    const nc = await connect({ servers: server.url });
    const putOff = new Promise<Msg>((resolve) => {
      nc.subscribe(`$JS.ACK.${stream}.>`, { max: 1, callback: (_, message) => resolve(message) });
    });
    await nc.flush();
    await bus.publish(Keyed, { key: "k", n: 1 }, { delay: 5000 });
    nc.publish((await putOff).subject, `-NAK {"delay":${nanos(3_600_000)}}`);
    await nc.drain();
    await bus.publish(Keyed, { key: "k", n: 2 }, { delay: 5000 });
    await until(() => seen.includes(2));
    expect(seen).toEqual([1, 2]);
    await untilNoneWaits(stage);
  });

  onOwnServer(
    "a short delay waits neither behind a burst of long ones, nor for room among them",
    {},
    async (stage, server) => {
      const seen: number[] = [];
      const bus = await stage.consumer(Keyed, {}, ({ n }) => void seen.push(n));
      const stream = `LANEBUS_DELAYED_${stage.namespace}`;
      const unread = () =>
        withClient(server.url, async (jsm) => (await jsm.consumers.info(stream, "LANEBUS_FORWARDER")).num_pending);
      await until(() =>
        unread().then(
          () => true,
          () => false,
        ),
      );
      for (const _ of range(70)) {
        await Promise.all(range(2000).map(() => bus.publish(Loose, { key: "", n: 0 }, { delay: 3_600_000 })));
      }
      // The forwarder shares this process with the publisher, so this compares their round trips, and not their speed.
      expect(await unread()).toBeLessThan(70_000);

      const nc = await connect({ servers: server.url });
      const putOff = new Promise<Msg>((resolve) => {
        const isOfShort = ({ subject }: Msg) => stampOf(subject).sequence > 140_000;
        nc.subscribe(`$JS.ACK.${stream}.>`, {
          callback: (_, message) => void (isOfShort(message) && resolve(message)),
        });
      });
      await until(async () => (await unread()) === 0);
      await nc.flush();
      await bus.publish(Keyed, { key: "k", n: 1 }, { delay: 3000 });
      nc.publish((await putOff).subject, `-NAK {"delay":${nanos(3_600_000)}}`);
      await nc.drain();
      await until(() => seen.includes(1));
    },
  );
});
