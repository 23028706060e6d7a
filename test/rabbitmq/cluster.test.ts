import { expect, it, onTestFinished } from "vitest";
import type { Bus } from "../../src/index.ts";
import { History } from "../../src/testing/conformance/history.ts";
import { Keyed, keysNamed, Rig, range, statsOf, until, untilBalanced } from "../../src/testing/conformance/rig.ts";
import { rabbitmq } from "../../src/transports/rabbitmq/index.ts";
import { expectNoSkips } from "../scenarios/stage.ts";
import { launchRabbitCluster, rabbitServerPath } from "../support/rabbitmq-server.ts";
import { describeWith } from "../support/requires.ts";

describeWith("rabbitmq-server", rabbitServerPath, "a RabbitMQ cluster", () => {
  it("goes on in order, and shares the work again, when the node that leads every queue is killed", {
    timeout: 240_000,
  }, async () => {
    const nodes = await launchRabbitCluster();
    const [first] = nodes;
    onTestFinished(async () => void (await Promise.all(nodes.map((node) => node.dispose()))));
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
    const publish = (from: number) =>
      Promise.all(range(30, from).flatMap((n) => keys.map((key) => buses[0].publish(Keyed, { key, n }))));
    const reached = (n: number) => keys.every((key) => history.steps.get(key)?.includes(n));
    const published = publish(1);
    await until(() => history.count >= 100);
    await first.stop("kill");
    await published;
    await until(
      () => reached(30) && buses.every((bus) => bus.health().ok),
      () => [history.count, buses.map((bus) => bus.health())],
    );

    const third = await rig.instance(define);
    await untilBalanced([...buses, third], 4);
    await publish(31);
    await until(() => reached(60));
    for (const key of keys) expectNoSkips(history.steps.get(key), 60);
    expect(await statsOf(third, "g")).toMatchObject({ instances: 3, dead: 0 });
  });
});
