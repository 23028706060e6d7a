import { once } from "node:events";
import { type AddressInfo, createServer } from "node:net";
import type { Channel } from "amqplib";
import { describe, expect, it } from "vitest";
import { type Bus, createBus, defineEvent } from "../../src/index.ts";
import { Keyed, keysNamed, publishSteps, range, until, untilBalanced } from "../../src/testing/conformance/rig.ts";
import { rabbitmq } from "../../src/transports/rabbitmq/index.ts";
import { Names } from "../../src/transports/rabbitmq/storage/names.ts";
import type { Stage } from "../scenarios/stage.ts";
import { blackHole } from "../support/black-hole.ts";
import { freePort } from "../support/programs.ts";
import { rabbitServerPath } from "../support/rabbitmq-server.ts";
import { scenariosOnRabbit } from "../support/rabbitmq-stage.ts";
import { describeWith } from "../support/requires.ts";
import { connectWith, FEW } from "./rig.ts";

describe.concurrent("a server that never answers", () => {
  async function failureAt(port: number) {
    await using bus = createBus({ transport: rabbitmq(`amqp://127.0.0.1:${port}`) });
    return await bus.start().catch((error: unknown) => error);
  }

  it("is taken to be out of file handles if it accepts the socket", async () => {
    const silent = createServer((socket) => socket.on("error", () => {}).resume());
    await once(silent.listen(0, "127.0.0.1"), "listening");
    const error = await failureAt((silent.address() as AddressInfo).port).finally(() => silent.close());
    expect(error).toMatchObject({ code: "UNAVAILABLE", message: expect.stringMatching(/accepted.*file handles/) });
  });

  it("is taken for a wrong address if it does not", async () => {
    const port = await freePort();
    await using _ = await blackHole(port);
    expect(await failureAt(port)).toMatchObject({ message: expect.stringMatching(/ETIMEDOUT.*Check the address/) });
  });
});

describeWith("rabbitmq-server", rabbitServerPath, "what a group costs RabbitMQ", () => {
  // Room for 88 handles: one group of 16 partitions, and not two. RabbitMQ 4 ignores it.
  const { scenario, server } = scenariosOnRabbit(
    () => ({ advanced: "{file_handles_high_watermark, 100}" }),
    "sequential",
  );
  const define = (bus: Bus) => bus.group("g").on(Keyed, () => {});

  /** Runs `work` on a connection whose channels are watched, and then frees the namespace's file handles. */
  async function counting(
    { namespace, broker }: Stage,
    replace: (channel: Channel) => Partial<Channel>,
    work: (transport: ReturnType<typeof rabbitmq>) => Promise<void>,
  ) {
    const connection = await connectWith(server().url, replace);
    try {
      await work(rabbitmq({ connection }));
    } finally {
      await connection.close();
      const queues = (await broker.resources?.(namespace)) ?? [];
      await server().withChannel(async (channel) => {
        for (const queue of queues) await channel.deleteQueue(queue);
      });
    }
  }

  scenario("an instance takes a channel for each partition and two more, and no more to stop", async (stage) => {
    let [open, most] = [0, 0];
    const count = (channel: Channel) => {
      most = Math.max(most, ++open);
      channel.once("close", () => open--);
      return {};
    };
    await counting(stage, count, async (transport) => {
      const bus = await stage.instance(define, { transport });
      await untilBalanced([bus]);
      await publishSteps(bus, keysNamed(200), 1);
      await until(() => bus.health().groups[0]?.handled === 200);
      // The bus's own two are for its lease and for notices.
      await until(
        () => open === 16 + 2 + 2,
        () => open,
      );
      most = open;
      await bus.stop();
      // An upkeep may be passing.
      expect(most).toBeLessThanOrEqual(16 + 2 + 2 + 1);
    });
  });

  scenario("a group with many types is bound over several channels at once, and gets each type", async (stage) => {
    let [waiting, most] = [0, 0];
    const count = (channel: Channel): Partial<Channel> => {
      const bind = channel.bindQueue.bind(channel);
      return {
        bindQueue(...args) {
          most = Math.max(most, ++waiting);
          return bind(...args).finally(() => waiting--);
        },
      };
    };
    await counting(stage, count, async (transport) => {
      const events = range(200).map((n) => defineEvent<string>(`wide.t${n}`, { key: (key) => key }));
      const seen = new Set<string>();
      const bus = stage.bus({ partitions: 4, transport });
      const group = bus.group("g");
      for (const event of events) group.on(event, (key, { type }) => seen.add(`${type} ${key}`));
      await bus.start();
      expect(most).toBeGreaterThanOrEqual(4);
      await Promise.all(events.flatMap((event) => keysNamed(8).map((key) => bus.publish(event, key))));
      await until(() => seen.size === 200 * 8);
      await bus.stop();
    });
  });

  scenario("no event is routed to a queue by the time that lanebus deletes it", async (stage) => {
    const publisher = stage.bus(FEW);
    const routed = new Map<string, number>();
    const watch = (channel: Channel): Partial<Channel> => {
      const remove = channel.deleteQueue.bind(channel);
      return {
        async deleteQueue(queue, options) {
          if (/\/(\d|copy\/[^/]+)$/.test(queue) && !options) {
            await publishSteps(publisher, keysNamed(8), 1);
            routed.set(queue.replace(/copy.*/, "copy"), (await channel.checkQueue(queue)).messageCount);
            await channel.purgeQueue(queue);
          }
          return remove(queue, options);
        },
      };
    };
    await counting(stage, watch, async (transport) => {
      const names = new Names(stage.namespace);
      const defineBroadcast = (bus: Bus) => bus.group("all", { broadcast: true }).on(Keyed, () => {});
      await (await stage.instance(defineBroadcast, { ...FEW, transport })).stop();
      const bus = await stage.instance(define, { transport });
      await bus.deleteGroup("g");
      await Promise.all([bus.stop(), publisher.stop()]);
      expect([...routed]).toEqual(
        [names.ofGroup("all", "copy"), names.ofGroup("g", 0), names.ofGroup("g", 1)].map((queue) => [queue, 0]),
      );
    });
  });

  scenario("a group that would use up the file handles is refused, and the broker goes on", async (stage, { skip }) => {
    if (!(await server().isVersion3())) skip("RabbitMQ 4 reserves no file handles");
    const running = await stage.instance(define);
    await expect(stage.instance((bus) => bus.group("second").on(Keyed, () => {}))).rejects.toMatchObject({
      code: "BROKER_REFUSED",
      message: expect.stringMatching(/"second" was not created.*file handles.*ulimit -n/),
    });
    const newcomer = stage.bus();
    await newcomer.publish(Keyed, { key: "k", n: 1 });
    await until(() => running.health().groups[0]?.handled === 1);
    expect((await newcomer.stats()).groups).toMatchObject([{ name: "g" }]);
  });
});
