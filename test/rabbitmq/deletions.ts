import type { Channel } from "amqplib";
import { describe, expect } from "vitest";
import { type Bus, PermanentError } from "../../src/index.ts";
import type { Connection, Transport } from "../../src/port/transport.ts";
import { sleep } from "../../src/support/time.ts";
import { History } from "../../src/testing/conformance/history.ts";
import { Keyed, keysNamed, Loose, publishSteps, range, statsOf, until } from "../../src/testing/conformance/rig.ts";
import { rabbitmq } from "../../src/transports/rabbitmq/index.ts";
import { Names } from "../../src/transports/rabbitmq/storage/names.ts";
import { connectWith, FEW, type OnRabbit } from "./rig.ts";

function openRelay(transport: Transport, namespace: string) {
  return transport.open({ namespace, service: "relay", partitions: undefined, retention: undefined, report() {} });
}

/** Whether the event was stored. */
async function relay(connection: Connection, n: number) {
  const { type } = Loose;
  const body = JSON.stringify({ specversion: "1.0", id: `e${n}`, source: "relay", type, data: { key: "", n } });
  const plain = { partition: undefined, to: undefined, delay: undefined, note: undefined };
  const outgoing = { ...plain, type, body, token: `e${n}`, term: "t", deadline: Infinity };
  const [error] = await connection.append([outgoing]).catch((error) => [error]);
  return error === undefined;
}

export function describeDeletions({ scenario, server }: OnRabbit) {
  describe("what is deleted behind its back", () => {
    scenario("the exchange is declared again with its bindings, and no publish is lost", async (stage) => {
      const seen = new Set<number>();
      const bus = await stage.instance((bus) => bus.group("g").on(Keyed, ({ n }) => seen.add(n)), FEW);
      await server().withChannel((channel) => channel.deleteExchange(new Names(stage.namespace).events));
      await publishSteps(bus, keysNamed(8), 3);
      await until(() => seen.size === 3 && bus.health().ok && stage.codes().includes("RESOURCE_LOST"));
      await until(() => bus.health().groups[0]?.handled === 24);
    });

    scenario("what is published at any step of the exchange's return reaches every group, once", async (stage) => {
      const seen: Record<string, number[]> = { a: [], b: [], all: [] };
      const bus = await stage.instance((bus) => {
        for (const [name, numbers] of Object.entries(seen))
          bus.group(name, { broadcast: name === "all" }).on(Keyed, ({ n }) => numbers.push(n));
      }, FEW);
      const { events } = new Names(stage.namespace);
      await server().withChannel((channel) => channel.deleteExchange(events));
      let exists = false;
      let count = 0;
      // This bus has published nothing since the deletion, so it knows of none.
      const publish = async <T>(result: T) => {
        if (exists) await bus.publish(Keyed, { key: "k", n: ++count });
        return result;
      };
      const connection = await connectWith(server().url, (channel) => {
        const { assertExchange, bindExchange, bindQueue } = Object.getPrototypeOf(channel) as Channel;
        return {
          bindQueue: (...args) => bindQueue.apply(channel, args).then(publish),
          bindExchange: (...args) => bindExchange.apply(channel, args).then(publish),
          async assertExchange(...args) {
            const result = await assertExchange.apply(channel, args);
            exists ||= args[0] === events;
            return publish(result);
          },
        };
      });
      const restorer = stage.bus({ transport: rabbitmq({ connection }) });
      await restorer.start();
      await restorer.stop();
      await connection.close();
      await publish(null);
      await until(() => Object.values(seen).every((numbers) => numbers.includes(count)));
      expect(count).toBeGreaterThan(10);
      expect(seen).toEqual({ a: range(count, 1), b: range(count, 1), all: range(count, 1) });
    });

    for (const [title, withOther] of [
      ["an outbox relay that is the first to miss the exchange declares it again", false],
      ["an outbox relay that misses the exchange does not make another drop events", true],
    ] as const) {
      scenario(title, async (stage) => {
        const seen: number[] = [];
        const { namespace } = stage;
        await stage.instance((bus) => bus.group("g").on(Loose, ({ n }) => seen.push(n)), FEW);
        const open = () => openRelay(rabbitmq(server().url), namespace);
        const [late, early] = await Promise.all([open(), open()]);
        try {
          expect(await relay(early, 1)).toBe(true);
          await until(() => seen.length === 1);
          await server().withChannel((channel) => channel.deleteExchange(new Names(namespace).events));
          expect(await relay(late, 2)).toBe(false);
          const next = withOther ? early : late;
          expect((await relay(next, 2)) || (await relay(next, 2))).toBe(true);
          await stage.bus().publish(Loose, { key: "", n: 3 });
          await until(() => seen.includes(3));
          expect(seen).toEqual([1, 2, 3]);
        } finally {
          await Promise.all([late.close(), early.close()]);
        }
      });
    }

    scenario(
      "an outbox relay loses nothing if the exchange goes while another declares their fencing exchange",
      async (stage) => {
        const seen: number[] = [];
        const { namespace } = stage;
        const connection = await connectWith(server().url, (channel) => {
          const assert = channel.assertExchange.bind(channel);
          return {
            async assertExchange(name, ...rest) {
              if (name.includes("@relay")) await channel.deleteExchange(new Names(namespace).events);
              return assert(name, ...rest);
            },
          };
        });
        const early = await openRelay(rabbitmq(server().url), namespace);
        const late = await openRelay(rabbitmq({ connection }), namespace);
        try {
          // No group listens yet.
          expect(await relay(early, 0)).toBe(true);
          await stage.instance((bus) => bus.group("g").on(Loose, ({ n }) => seen.push(n)));
          expect(await relay(late, 1)).toBe(false);
          await until(() => relay(early, 1));
          await stage.bus().publish(Loose, { key: "", n: 2 });
          await until(() => seen.includes(2));
          expect(seen).toEqual([1, 2]);
        } finally {
          await Promise.all([late.close(), early.close()]);
          await connection.close();
        }
      },
    );

    scenario("a delay level is reported and declared again, and no delay ends early", async (stage) => {
      const handledAt: number[] = [];
      const bus = await stage.instance((bus) => bus.group("g").on(Loose, () => handledAt.push(performance.now())), FEW);
      await bus.publish(Loose, { key: "", n: 1 }, { delay: 1024 });
      await until(() => handledAt.length === 1);
      await server().withChannel((channel) => channel.deleteQueue(new Names(stage.namespace).own("wait/1024")));
      const publishedAt = performance.now();
      await bus.publish(Loose, { key: "", n: 2 }, { delay: 1024 });
      await until(() => handledAt.length === 2);
      expect(Number(handledAt[1]) - publishedAt).toBeGreaterThan(1000);
      expect(stage.errors).toMatchObject([{ code: "RESOURCE_LOST", message: expect.stringContaining("@wait") }]);
    });

    for (const lost of ["exchange", "lower level"]) {
      scenario(`a delayed event that needs the ${lost} while it is gone arrives once it is back`, async (stage) => {
        const names = new Names(stage.namespace);
        const seen: number[] = [];
        const bus = await stage.instance((bus) => bus.group("g").on(Loose, ({ n }) => seen.push(n)), FEW);
        const delay = 2048 + 128;
        await bus.publish(Loose, { key: "", n: 1 }, { delay });
        await server().withChannel<unknown>((channel) =>
          lost === "exchange" ? channel.deleteExchange(names.events) : channel.deleteQueue(names.own("wait/128")),
        );
        await sleep(delay + 500);
        await stage.bus().publish(Loose, { key: "", n: 2 }, { delay: 16 });
        await until(() => seen.includes(1) && seen.includes(2));
        expect(stage.codes()).toEqual(["RESOURCE_LOST"]);
      });
    }

    scenario("nothing is reported lost after a first declaration that was cut short", async (stage) => {
      const define = (bus: Bus) => bus.group("g").on(Keyed, () => {});
      const connection = await connectWith(server().url, (channel) => {
        const assert = channel.assertQueue.bind(channel);
        return {
          assertQueue: (name, options) => (/g\/1$/.test(name) ? Promise.reject(Error("Cut")) : assert(name, options)),
        };
      });
      await expect(stage.instance(define, { ...FEW, transport: rabbitmq({ connection }) })).rejects.toThrow(/Cut/);
      await connection.close();
      const bus = await stage.instance(define);
      await publishSteps(bus, keysNamed(8), 1);
      await until(() => bus.health().groups[0]?.handled === 8);
      expect(stage.codes()).not.toContain("RESOURCE_LOST");
    });

    scenario("delayed events still arrive after another bus has declared the exchange again", async (stage) => {
      const seen: number[] = [];
      const bus = await stage.instance((bus) => bus.group("g").on(Loose, ({ n }) => seen.push(n)), FEW);
      await bus.publish(Loose, { key: "", n: 1 }, { delay: 1 });
      await until(() => seen.length === 1);
      await server().withChannel((channel) => channel.deleteExchange(new Names(stage.namespace).events));
      await stage.bus().start();
      await bus.publish(Loose, { key: "", n: 2 }, { delay: 1 });
      await until(() => seen.length === 2);
    });

    scenario("a running group is listed again after the layout has gone", async (stage) => {
      const bus = await stage.instance((bus) => bus.group("g").on(Keyed, () => {}), FEW);
      await server().withChannel((channel) => channel.deleteQueue(new Names(stage.namespace).own("layout")));
      await until(async () => (await bus.stats()).groups[0]?.instances === 1);
    });

    scenario("a queue that went while the group was down is bound again at the start", async (stage) => {
      const history = new History();
      const define = (bus: Bus) => bus.group("g").on(Keyed, (step) => history.run(step));
      await (await stage.instance(define, FEW)).stop();
      await server().withChannel((channel) => channel.deleteQueue(new Names(stage.namespace).ofGroup("g", 1)));
      await publishSteps(await stage.instance(define), keysNamed(8), 2);
      await until(() => history.count === 16);
      expect(stage.codes()).toEqual(["RESOURCE_LOST"]);
    });

    scenario("a queue that went is reported too by a start that adds a pattern", async (stage) => {
      await (await stage.instance((bus) => bus.group("g").on(Keyed, () => {}), FEW)).stop();
      await server().withChannel((channel) => channel.deleteQueue(new Names(stage.namespace).ofGroup("g", 1)));
      await stage.instance((bus) => bus.group("g").on("step.*", () => {}));
      expect(stage.codes()).toEqual(["RESOURCE_LOST"]);
    });

    scenario("a repair of the exchange that was cut short is finished by the next bus", async (stage) => {
      const define = (bus: Bus) => bus.group("g").on(Keyed, () => {});
      await (await stage.instance(define, FEW)).stop();
      await server().withChannel((channel) => channel.deleteExchange(new Names(stage.namespace).events));
      const connection = await connectWith(server().url, () => ({
        bindExchange: () => Promise.reject(new Error("Cut")),
      }));
      await expect(stage.bus({ transport: rabbitmq({ connection }) }).start()).rejects.toThrow(/Cut/);
      await connection.close();
      const publisher = stage.bus();
      await publishSteps(publisher, ["k"], 3);
      await until(async () => (await statsOf(publisher, "g")).backlog === 3);
    });

    scenario("a send and a dead letter wait for their queues to be declared again", async (stage) => {
      const names = new Names(stage.namespace);
      const bus = stage.bus(FEW);
      bus.group("g").on(Loose, () => Promise.reject(new PermanentError("No")));
      await bus.setup();
      await server().withChannel((channel) => channel.deleteQueue(names.ofGroup("g", undefined)));
      await bus.send("g", Loose, { key: "", n: 1 });
      await bus.start();
      await until(async () => (await statsOf(bus, "g")).dead === 1);
      await server().withChannel((channel) => channel.deleteQueue(names.ofGroup("g", "dead")));
      await bus.send("g", Loose, { key: "", n: 2 });
      await until(async () => (await statsOf(bus, "g")).dead === 1);
      expect((await bus.deadLetters("g").list()).map(({ event }) => event.data)).toEqual([{ key: "", n: 2 }]);
    });

    scenario("a running instance declares its group again on a broker that has lost everything", async (stage) => {
      const proxy = await stage.proxy();
      const seen = new Set<string>();
      const define = (bus: Bus) => bus.group("g").on(Keyed, ({ key }) => seen.add(key));
      const bus = await stage.instance(define, { ...FEW, transport: rabbitmq(proxy.url) });
      const names = new Names(stage.namespace);
      const queues = (await stage.broker.resources?.(stage.namespace)) ?? [];
      proxy.cut();
      proxy.swallow({ newOnesToo: true });
      await server().withChannel(async (channel) => {
        for (const queue of queues) await channel.deleteQueue(queue);
        for (const exchange of [names.events, names.control]) await channel.deleteExchange(exchange);
      });
      proxy.cut();
      await until(
        () => stage.errors.some(({ message }) => /lost its record of group/.test(message)) && bus.health().ok,
        () => [stage.errors, bus.health()],
      );
      await publishSteps(stage.bus(), keysNamed(8), 1);
      await until(() => seen.size === 8);
    });
  });
}
