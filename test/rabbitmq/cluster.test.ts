import { once } from "node:events";
import { afterAll, beforeAll, expect, it, onTestFinished } from "vitest";
import type { Bus } from "../../src/index.ts";
import { sleep } from "../../src/support/time.ts";
import { History } from "../../src/testing/conformance/history.ts";
import { Keyed, keysNamed, Rig, range, statsOf, until, untilBalanced } from "../../src/testing/conformance/rig.ts";
import { tryLock, withLock } from "../../src/transports/rabbitmq/client/lock.ts";
import { ManagedConnection } from "../../src/transports/rabbitmq/client/managed-connection.ts";
import { rabbitmq } from "../../src/transports/rabbitmq/index.ts";
import { resolveOptions } from "../../src/transports/rabbitmq/options.ts";
import { Names } from "../../src/transports/rabbitmq/storage/names.ts";
import { quorum } from "../../src/transports/rabbitmq/storage/topology.ts";
import { expectNoSkips } from "../scenarios/stage.ts";
import { launchRabbitCluster, rabbitServerPath } from "../support/rabbitmq-server.ts";
import { describeWith } from "../support/requires.ts";

describeWith("rabbitmq-server", rabbitServerPath, "a RabbitMQ cluster", () => {
  let nodes: Awaited<ReturnType<typeof launchRabbitCluster>>;
  beforeAll(async () => {
    nodes = await launchRabbitCluster();
  });
  afterAll(() => Promise.all(nodes.map((node) => node.dispose())));

  it("goes on in order, and shares the work again, when the node that leads every queue is killed", {
    timeout: 240_000,
  }, async () => {
    const [first] = nodes;
    const urls = nodes.map(({ url }) => url);
    const rig = new Rig(rabbitmq({ url: urls }));
    onTestFinished(() => rig[Symbol.asyncDispose]());

    const history = new History();
    const keys = keysNamed(20);
    const define = (bus: Bus) => bus.group("g").on(Keyed, (step) => history.run(step));
    const buses = [
      await rig.instance(define, { partitions: 4, publishTimeout: 60_000 }),
      await rig.instance(define, { transport: rabbitmq({ url: urls.toReversed() }) }),
    ] as const;
    await untilBalanced(buses, 4);
    // The first node holds the lock of this reader, and the deliveries that it has in hand.
    const external = "legacy";
    const read: number[] = [];
    let isStuck = true;
    await first.withChannel(async (channel) => {
      await channel.assertQueue(external, quorum());
      for (const n of range(10, 1)) channel.sendToQueue(external, Buffer.from(String(n)), { persistent: true });
    });
    const reader = await rig.instance((bus) =>
      bus
        .group("reader", { external, key: () => "k" })
        .on("*", (n, { signal }) => (isStuck ? sleep(600_000, signal) : read.push(n as number))),
    );
    await until(() => reader.health().groups[0]?.running === 1);
    const publish = (from: number) =>
      Promise.all(range(30, from).flatMap((n) => keys.map((key) => buses[0].publish(Keyed, { key, n }))));
    const reached = (n: number) => keys.every((key) => history.steps.get(key)?.includes(n));
    const published = publish(1);
    await until(() => history.count >= 100);
    await first.stop("kill");
    isStuck = false;
    await published;
    await until(
      () => reached(30) && buses.every((bus) => bus.health().ok),
      () => [history.count, buses.map((bus) => bus.health())],
    );

    await until(() => read.length >= 10);
    expect(read).toEqual(range(10, 1));

    const third = await rig.instance(define);
    await untilBalanced([...buses, third], 4);
    await publish(31);
    await until(() => reached(60));
    for (const key of keys) expectNoSkips(history.steps.get(key), 60);
    expect(await statsOf(third, "g")).toMatchObject({ instances: 3, dead: 0 });

    // The lock's first queue is free again now, but its spare is still held.
    await first.start();
    const lock = new Names(rig.namespace).ofGroup("reader", "reader");
    const rival = new ManagedConnection(resolveOptions(first.url), "rival", () => {});
    onTestFinished(() => rival.close());
    await rival.connect();
    await until(async () => (await rival.exclusiveQueues.check(lock)) !== "stranded");
    expect(await tryLock(rival, lock)).toBeUndefined();
    await reader.stop();
    await withLock(rival, lock, async () => {});
  });

  it("aborts the handlers of an instance whose node is cut off from the others", {
    timeout: 120_000,
  }, async ({ skip }) => {
    const [first, second, third] = nodes;
    skip(await first.isVersion3(), "RabbitMQ 3 has pause_minority for this");
    await using rig = new Rig(rabbitmq(first.url));
    const signals = new Map<string, AbortSignal>();
    const startOn = async (name: string, url: string) => {
      const define = (bus: Bus) =>
        bus.group(name).on(Keyed, (_, { signal }) => {
          signals.set(name, signal);
          return sleep(600_000, signal);
        });
      return rig.instance(define, { partitions: 1, transport: rabbitmq(url) });
    };
    const [near, far] = [await startOn("near", first.url), await startOn("far", third.url)];
    await near.publish(Keyed, { key: "k", n: 1 });
    await until(() => signals.size === 2);
    const others = `['${first.name}', '${second.name}']`;
    await third.ctl("eval", `[{erlang:set_cookie(N, cut), erlang:disconnect_node(N)} || N <- ${others}].`);
    await once(signals.get("far") as AbortSignal, "abort");
    expect(rig.errors).toContainEqual(expect.objectContaining({ message: expect.stringMatching(/no majority/) }));
    expect([far.health().ok, signals.get("near")?.aborted]).toEqual([false, false]);
    await Promise.all([near, far].map((bus) => bus.stop({ timeout: 0 })));
  });
});
