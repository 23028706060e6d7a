import { type Channel, connect } from "amqplib";
import { describe, expect } from "vitest";
import { type Bus, defineEvent, PermanentError } from "../../src/index.ts";
import { sleep } from "../../src/support/time.ts";
import { History } from "../../src/testing/conformance/history.ts";
import {
  Keyed,
  keysNamed,
  Loose,
  latch,
  publishSteps,
  range,
  type Step,
  statsOf,
  until,
  untilBalanced,
  untilSettled,
} from "../../src/testing/conformance/rig.ts";
import { type RabbitMQMessage, rabbitmq } from "../../src/transports/rabbitmq/index.ts";
import { Names } from "../../src/transports/rabbitmq/names.ts";
import { expectNoSkips, type Stage } from "../scenarios/stage.ts";
import { rabbitServerPath } from "../support/rabbitmq-server.ts";
import { scenariosOnRabbit } from "../support/rabbitmq-stage.ts";
import { describeWith } from "../support/requires.ts";

/** Each partition is a quorum queue, and those are slow to declare. */
const FEW = { partitions: 2 };

describeWith("rabbitmq-server", rabbitServerPath, "the RabbitMQ transport", () => {
  // How long a rung waits to try again with a message that reached no queue. The default is three minutes.
  const advanced = "{dead_letter_worker_publisher_confirm_timeout, 5000}";
  const { scenario, server } = scenariosOnRabbit(() => ({ advanced }));

  /** A connection whose plain channels have some of their methods replaced. */
  async function connectWith(replace: (channel: Channel) => Partial<Channel>) {
    const connection = await connect(server().url, { noDelay: true });
    const create = connection.createChannel.bind(connection);
    connection.createChannel = () => create().then((channel) => Object.assign(channel, replace(channel)));
    return connection;
  }

  scenario("100 restarts of a consumer with a backlog lose, repeat and reorder nothing", async (stage) => {
    const history = new History();
    const keys = keysNamed(10);
    let allowance = 0;
    const handler = async (step: Step, { signal }: { signal: AbortSignal }) => {
      if (allowance-- > 0) await history.run(step);
      else await sleep(600_000, signal);
    };
    const define = (bus: Bus) => bus.group("g", { concurrency: 1 }).on(Keyed, handler);
    const publisher = stage.bus(FEW);
    define(publisher);
    await publisher.setup();
    await publishSteps(publisher, keys, 30);
    for (const round of range(100, 1)) {
      allowance = 2;
      const bus = await stage.instance(define);
      await until(() => history.count === 2 * round && allowance < 0);
      await bus.stop({ timeout: 0 });
    }
    allowance = Infinity;
    await stage.instance(define);
    await until(() => history.count >= 300);
    await untilSettled(publisher, "g");
    history.assertExact(keys, 30);
    expect([stage.errors, (await statsOf(publisher, "g")).dead]).toEqual([[], 0]);
  });

  scenario("a handover with a full window keeps every ack, and the order of the rest", async (stage) => {
    const history = new History();
    const keys = keysNamed(200);
    const publisher = stage.bus({ partitions: 1 });
    publisher.group("g").on(Keyed, () => {});
    await publisher.setup();
    await publishSteps(publisher, keys, 30);
    for (const goal of [1000, 2000, 3000, 4000, 6000]) {
      const reached = latch();
      const bus = await stage.instance((bus) =>
        bus.group("g", { concurrency: 200 }).on(Keyed, async (step) => {
          // One slow key keeps the others' acks from being sent as one.
          await history.run(step, () => sleep(step.key === "k0" ? 30 : 1));
          if (history.count >= goal) reached.open();
        }),
      );
      if (history.count < goal) await reached.opened;
      await bus.stop();
    }
    history.assertExact(keys, 30);
  });

  scenario("listing dead letters 100 times, from two buses at once, changes nothing", async (stage) => {
    const define = (bus: Bus) => bus.group("g").on(Keyed, () => Promise.reject(new PermanentError("No")));
    const buses = [await stage.instance(define, FEW), stage.bus()] as const;
    await publishSteps(buses[0], ["k"], 30);
    await until(async () => (await statsOf(buses[0], "g")).dead === 30);
    const before = await buses[0].deadLetters("g").list();
    expect(before.map(({ event }) => (event.data as Step).n)).toEqual(range(30, 1));
    await Promise.all(
      buses.map(async (bus) => {
        for (const limit of range(50, 1))
          expect(await bus.deadLetters("g").list({ limit })).toEqual(before.slice(0, limit));
      }),
    );
    await until(async () => (await statsOf(buses[0], "g")).dead === 30);
  });

  scenario("dead letters are replayed oldest first from a shuffled queue, and a cut loses none", async (stage) => {
    const COUNT = 2500;
    const seen: number[] = [];
    let broken = true;
    const define = (bus: Bus) =>
      bus.group("g").on(Keyed, ({ key, n }) => {
        if (broken) throw new PermanentError("No");
        if (key === "k0") seen.push(n);
      });
    const bus = await stage.instance(define, { partitions: 1 });
    const keys = keysNamed(50);
    await publishSteps(bus, keys, COUNT / 50);
    await until(() => bus.health().groups[0]?.dead === COUNT);
    broken = false;
    await bus.deadLetters("g").list();
    // Each reading that is cut short sends the head of the queue to its end.
    for (const prefetch of [700, 333]) {
      await server().withChannel(async (channel) => {
        let count = 0;
        await channel.prefetch(prefetch);
        await channel.consume(new Names(stage.namespace).ofGroup("g", "dead"), () => count++);
        await until(() => count === prefetch);
      });
    }
    expect(await bus.deadLetters("g").drop({ key: "k7" })).toBe(50);
    const proxy = await stage.proxy();
    const operator = stage.bus({ transport: rabbitmq(proxy.url) });
    const onProgress = (done: number) => done > 1000 && proxy.cut();
    await expect(operator.deadLetters("g").replay("all", { onProgress })).rejects.toThrow();
    await until(() => seen.length >= 20);
    expect(seen.slice(0, 20)).toEqual(range(20, 1));
    await bus.deadLetters("g").replay("all");
    await untilSettled(bus, "g");
    expectNoSkips(seen, 50);
    expect(bus.health().groups[0]?.handled).toBeGreaterThanOrEqual(COUNT - 50);
    expect(await bus.deadLetters("g").list()).toEqual([]);
  });

  scenario("the layout and the dead letters are found though the broker counts them as none", async (stage) => {
    const define = (bus: Bus) => bus.group("g").on(Keyed, () => Promise.reject(new PermanentError("No")));
    const consumer = await stage.instance(define, FEW);
    await publishSteps(consumer, ["k"], 5);
    await until(async () => (await statsOf(consumer, "g")).dead === 5);
    await consumer.stop();
    const connection = await connectWith((channel) => {
      const check = channel.checkQueue.bind(channel);
      return { checkQueue: async (queue) => ({ ...(await check(queue)), messageCount: 0, consumerCount: 0 }) };
    });
    const bus = stage.bus({ transport: rabbitmq({ connection }) });
    const letters = bus.deadLetters("g");
    expect(await letters.replay("all")).toBe(5);
    expect(await letters.list()).toEqual([]);
    await bus.stop();
    await connection.close();
  });

  scenario("the layout outlasts the readings that make it be written afresh", async (stage) => {
    const bus = await stage.instance((bus) => bus.group("g").on(Keyed, () => {}), FEW);
    for (const _ of range(210)) await bus.unbind("g", "other");
    expect((await stage.bus().stats()).groups).toMatchObject([{ name: "g", bindings: [Keyed.type] }]);
    expect(stage.errors).toEqual([]);
  });

  scenario("the backlog counts events that are in hand, or away for a retry", async (stage) => {
    const retry = { delay: 600_000, maxDelay: 600_000 };
    const define = (bus: Bus) => bus.group("g", { retry }).on("step.*", () => Promise.reject(new Error("Later")));
    const bus = await stage.instance(define, FEW);
    await Promise.all([publishSteps(bus, ["a", "b"], 3), publishSteps(bus, [""], 2, Loose)]);
    await until(() => bus.health().groups[0]?.failed === 4 && bus.health().groups[0]?.running === 0);
    const observer = stage.bus();
    await until(async () => (await statsOf(observer, "g")).backlog === 8);
  });

  scenario("an instance whose handlers get stuck gives back the unkeyed events that it took ahead", async (stage) => {
    const stuck = latch();
    const done = new Set<number>();
    const hoarder = await stage.instance(
      (bus) => bus.group("g", { concurrency: 2 }).on(Loose, ({ key }) => (key === "slow" ? stuck.opened : undefined)),
      FEW,
    );
    await publishSteps(hoarder, ["fast"], 3000, Loose);
    await until(() => hoarder.health().groups[0]?.handled === 3000);
    // More than the engine reads ahead, so that some wait in the transport.
    await publishSteps(hoarder, ["slow"], 5000, Loose);
    await stage.instance((bus) => bus.group("g").on(Loose, ({ n }) => done.add(n)));
    await until(() => done.size >= 5000 - 2100);
    stuck.open();
    await untilSettled(hoarder, "g");
    expect(done.size + Number(hoarder.health().groups[0]?.handled)).toBe(8000);
  });

  describe("delays", () => {
    scenario("events that no group hears do not hold up those behind them", async (stage) => {
      const history = new History();
      const bus = await stage.instance((bus) => bus.group("g").on(Keyed, (step) => history.run(step)), FEW);
      await Promise.all(range(100).map((n) => bus.publish(Loose, { key: "", n }, { delay: 120 })));
      await Promise.all(range(50, 1).map((n) => bus.publish(Keyed, { key: "k", n }, { delay: 120 })));
      await until(() => history.count === 50);
      history.assertExact(["k"], 50);
    });

    scenario("one past the longest is refused alone", async (stage) => {
      const bus = stage.bus(FEW);
      const results = await Promise.allSettled(
        [400 * 86_400_000, 1].map((delay) => bus.publish(Loose, { key: "", n: 1 }, { delay })),
      );
      expect(results).toMatchObject([{ reason: { code: "UNSUPPORTED" } }, { status: "fulfilled" }]);
    });
  });

  scenario("a colon ends a word of a pattern, and a type with too many is refused", async (stage) => {
    const seen: string[] = [];
    const define = (bus: Bus) => {
      for (const pattern of ["a:b:*", "a.*", "c:"])
        bus.group(`g${pattern.length}`).on(pattern, (_, ctx) => seen.push(`${pattern} ${ctx.type}`));
    };
    const bus = await stage.instance(define, { partitions: 1 });
    for (const type of ["a:b", "a:b:", "a:b:c.d", "a:b.c", "a.b:c", "a:.b", "c:d", "c:"]) {
      await bus.publish(defineEvent(type), null);
    }
    await until(() => seen.length >= 4);
    for (const name of ["g2", "g3", "g5"]) await untilSettled(bus, name);
    expect(seen.sort()).toEqual(["a.* a.b:c", "a:b:* a:b:", "a:b:* a:b:c.d", "c: c:"]);
    expect(stage.errors).toEqual([]);
    await expect(bus.publish(defineEvent(":".repeat(150)), null)).rejects.toMatchObject({ code: "INVALID_NAME" });
  });

  describe("broadcast", () => {
    scenario("an instance misses nothing while it reconnects, and its queue goes when it stops", async (stage) => {
      const proxy = await stage.proxy();
      const seen = new Set<number>();
      const define = (bus: Bus) => bus.group("g", { broadcast: true }).on(Keyed, ({ n }) => seen.add(n));
      const bus = await stage.instance(define, { transport: rabbitmq(proxy.url) });
      const publisher = stage.bus();
      proxy.cut();
      proxy.swallow({ newOnesToo: true });
      await publishSteps(publisher, ["k"], 5);
      await publisher.send("g", Keyed, { key: "k", n: 6 });
      proxy.cut();
      await until(() => seen.size === 6 && bus.health().ok);
      await bus.stop();
      expect((await stage.broker.resources?.(stage.namespace))?.filter((name) => name.includes("/copy/"))).toEqual([]);
      await publisher.send("g", Keyed, { key: "k", n: 7 });
    });
  });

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
      const connection = await connectWith((channel) => {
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

    scenario("a rung of the ladder is reported and declared again, and no delay ends early", async (stage) => {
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

    for (const lost of ["exchange", "lower rung"]) {
      scenario(`a delayed event that needs the ${lost} while it is gone arrives once it is back`, async (stage) => {
        const names = new Names(stage.namespace);
        const seen: number[] = [];
        const bus = await stage.instance((bus) => bus.group("g").on(Loose, ({ n }) => seen.push(n)), FEW);
        const delay = 2048 + 16;
        await bus.publish(Loose, { key: "", n: 1 }, { delay });
        await server().withChannel<unknown>((channel) =>
          lost === "exchange" ? channel.deleteExchange(names.events) : channel.deleteQueue(names.own("wait/16")),
        );
        await sleep(delay + 500);
        await stage.bus().publish(Loose, { key: "", n: 2 }, { delay: 16 });
        await until(() => seen.includes(1) && seen.includes(2));
        expect(stage.codes()).toEqual(["RESOURCE_LOST"]);
      });
    }

    scenario("nothing is reported lost after a first declaration that was cut short", async (stage) => {
      const define = (bus: Bus) => bus.group("g").on(Keyed, () => {});
      const connection = await connectWith((channel) => {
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
      const connection = await connectWith(() => ({ bindExchange: () => Promise.reject(new Error("Cut")) }));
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

  describe("an existing connection", () => {
    scenario("is shared by several buses, stays open, and fails health once it closes", async (stage) => {
      const connection = await connect(server().url, { noDelay: true });
      const history = new History();
      const define = (bus: Bus) => bus.group("g").on(Keyed, (step) => history.run(step));
      const options = { partitions: 4, transport: rabbitmq({ connection }) };
      const [first, second] = await Promise.all([stage.instance(define, options), stage.instance(define, options)]);
      await untilBalanced([first, second], 4);
      await publishSteps(first, keysNamed(20), 5);
      await first.stop();
      await until(() => history.count === 100);
      history.assertExact(keysNamed(20), 5);
      expect(stage.errors).toEqual([]);
      await (await connection.createChannel()).close();
      await connection.close();
      await until(() => /connection that you gave/.test(second.health().problems.join()));
    });

    scenario("heals if it has amqplib's recovery", async (stage) => {
      const proxy = await stage.proxy();
      const connection = await connect(proxy.url, { noDelay: true, recovery: true });
      connection.on("error", () => {});
      const seen = new Set<number>();
      const define = (bus: Bus) => bus.group("g").on(Keyed, ({ n }) => seen.add(n));
      const bus = await stage.instance(define, { ...FEW, transport: rabbitmq({ connection }) });
      proxy.cut();
      await publishSteps(bus, ["k"], 3);
      await until(() => seen.size === 3 && bus.health().ok);
      await bus.stop();
      await connection.close();
    });
  });

  describe("an external queue", () => {
    async function fill(stage: Stage, type: string, bodies: unknown[], options = {}, more = {}) {
      const queue = `legacy-${stage.namespace}`;
      await server().withChannel(async (channel) => {
        await channel.assertQueue(queue, { maxLength: 100_000, arguments: { "x-queue-type": type, ...more } });
        for (const body of bodies) {
          channel.sendToQueue(queue, Buffer.isBuffer(body) ? body : Buffer.from(JSON.stringify(body)), options);
        }
      });
      return queue;
    }

    scenario("gets retries, dead letters and replays, with the message as it came", async (stage) => {
      const headers = { tenant: "é", bytes: Buffer.from([1, 2]), bulk: "x".repeat(40_000) };
      const bodies = [{ n: 1 }, Buffer.from([0xff]), { n: 1 }];
      const external = await fill(stage, "classic", bodies, { type: "legacy.order", headers });
      const seen: unknown[] = [];
      const ids = new Set<string>();
      let broken = true;
      const bus = await stage.instance((bus) =>
        bus.group("g", { external, retry: { attempts: 2, delay: 1 } }).on("legacy.*", (data, ctx) => {
          const { properties, fields } = ctx.raw as RabbitMQMessage;
          seen.push([data, ctx.attempt]);
          ids.add(ctx.id);
          expect([ctx.metadata.tenant, properties.headers, fields.routingKey]).toEqual(["é", headers, external]);
          if (broken && Buffer.isBuffer(data)) throw new Error("Broken");
        }),
      );
      await until(async () => seen.length === 4 && (await statsOf(bus, "g")).dead === 1);
      const [letter] = await bus.deadLetters("g").list();
      expect([letter?.event.type, letter?.body, letter?.error.message]).toEqual(["legacy.order", bodies[1], "Broken"]);
      broken = false;
      await bus.deadLetters("g").replay("all");
      await until(() => bus.health().groups[0]?.handled === 3);
      expect(seen).toEqual([0, 1, 1, 2, 1].map((index, at) => [bodies[index], at === 2 ? 2 : 1]));
      expect(ids.size).toBe(3);
      await untilSettled(bus, "g");
      await bus.deleteGroup("g");
      // Declaring it as its owner does would fail if lanebus had changed it.
      await fill(stage, "classic", []);
    });

    for (const type of ["classic", "quorum"]) {
      scenario(`with a key has one reader at a time, in order through handovers (${type})`, async (stage) => {
        const keys = keysNamed(10);
        const steps = range(60, 1).flatMap((n) => keys.map((key) => ({ key, n })));
        const external = await fill(stage, type, steps);
        const history = new History();
        const options = { external, key: ({ data }: { data: unknown }) => (data as Step).key };
        const join = () =>
          stage.instance((bus) =>
            bus.group("g", options).on("*", (step) => history.run(step as Step, () => sleep(20))),
          );
        let reader = await join();
        for (const goal of [100, 200, 300]) {
          const next = await join();
          await until(() => history.count >= goal);
          await reader.stop();
          reader = next;
        }
        await until(() => history.count >= 600);
        await untilSettled(reader, "g");
        history.assertExact(keys, 60);
      });
    }

    /** Declares a quorum queue with RabbitMQ 4's default delivery limit, whichever version this is. */
    function fillLimited(stage: Stage, bodies: unknown[], options = {}) {
      return fill(stage, "quorum", bodies, options, { "x-delivery-limit": 20 });
    }

    scenario("with a key loses, repeats and reorders nothing through more restarts than its limit", async (stage) => {
      const keys = keysNamed(5);
      const stepsFrom = (first: number) => range(20, first).flatMap((n) => keys.map((key) => ({ key, n })));
      const properties = { type: "legacy.step", headers: { bytes: Buffer.from([1, 2]) }, expiration: "600000" };
      const external = await fillLimited(stage, stepsFrom(1), properties);
      const history = new History();
      const options = { external, concurrency: 1, key: ({ data }: { data: unknown }) => (data as Step).key };
      let allowance = 0;
      const define = (bus: Bus) =>
        bus.group("g", options).on("legacy.*", async (step, { signal, raw }) => {
          expect(raw).toMatchObject({ properties, fields: { routingKey: external } });
          if (allowance-- > 0) await history.run(step as Step);
          else await sleep(600_000, signal);
        });
      for (const round of range(28, 1)) {
        // These stay in the source for longer, behind the ones that have left it.
        if (round === 5 || round === 20) await fillLimited(stage, stepsFrom(round === 5 ? 21 : 41), properties);
        allowance = 2;
        const bus = await stage.instance(define);
        await until(() => history.count === 2 * round && allowance < 0);
        await bus.stop({ timeout: 0 });
      }
      const observer = stage.bus();
      await until(async () => (await statsOf(observer, "g")).backlog === 300 - 56);
      allowance = Infinity;
      const last = await stage.instance(define);
      await until(() => history.count >= 300);
      await untilSettled(observer, "g");
      history.assertExact(keys, 60);
      expect(stage.errors).toEqual([]);
      await last.stop();
      await observer.deleteGroup("g");
      expect((await stage.broker.resources?.(stage.namespace))?.filter((name) => name.includes("/g/"))).toEqual([]);
    });

    scenario("without a key keeps a message that is given back more often than its limit", async (stage) => {
      const external = await fillLimited(stage, [1], { messageId: "m1", type: "legacy.order" });
      const seen = new Set<string>();
      let tries = 0;
      const define = (bus: Bus) =>
        bus.group("g", { external }).on("legacy.*", async (data, { id, signal }) => {
          seen.add(`${id} ${data}`);
          if (++tries <= 25) await sleep(600_000, signal);
        });
      for (const round of range(25, 1)) {
        const bus = await stage.instance(define);
        await until(() => tries === round);
        await bus.stop({ timeout: 0 });
      }
      const bus = await stage.instance(define);
      await until(() => bus.health().groups[0]?.handled === 1);
      await untilSettled(bus, "g");
      expect([seen, tries, stage.errors]).toEqual([new Set(["m1 1"]), 26, []]);
    });

    scenario("must exist, and is never declared by lanebus", async (stage) => {
      const external = `legacy-${stage.namespace}`;
      let count = 0;
      const define = (bus: Bus) => bus.group("g", { external }).on("*", () => count++);
      await expect(stage.instance(define)).rejects.toMatchObject({ code: "INVALID_OPTION" });
      await fill(stage, "classic", []);
      const bus = await stage.instance(define);
      await server().withChannel((channel) => channel.deleteQueue(external));
      await until(() => /external queue .* is gone/.test(bus.health().problems.join()));
      await fill(stage, "quorum", [1]);
      await until(() => count === 1 && bus.health().ok);
    });
  });
});
