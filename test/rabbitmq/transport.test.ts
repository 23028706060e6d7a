import { connect, type Message } from "amqplib";
import { describe, expect } from "vitest";
import { partitionOf } from "../../src/event/partition.ts";
import { type Bus, defineEvent } from "../../src/index.ts";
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
import { rabbitmq } from "../../src/transports/rabbitmq/index.ts";
import { Names } from "../../src/transports/rabbitmq/storage/names.ts";
import { PRIVATE } from "../../src/transports/rabbitmq/storage/topology.ts";
import { rabbitServerPath } from "../support/rabbitmq-server.ts";
import { scenariosOnRabbit } from "../support/rabbitmq-stage.ts";
import { describeWith } from "../support/requires.ts";
import { describeDeadLetters } from "./dead-letters.ts";
import { describeDeletions } from "./deletions.ts";
import { describeExternalQueue } from "./external-queue.ts";
import { describeInternals } from "./internals.ts";
import { describeResets } from "./resets.ts";
import { connectWith, FEW } from "./rig.ts";
import { describeUpkeep } from "./upkeep.ts";

describeWith("rabbitmq-server", rabbitServerPath, "the RabbitMQ transport", () => {
  // How long a level waits to try again with a message that reached no queue. The default is three minutes.
  const advanced = "{dead_letter_worker_publisher_confirm_timeout, 5000}";
  const { scenario, server } = scenariosOnRabbit(() => ({ advanced }));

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

  scenario(
    "a backlog of large events waits outside memory, and is whole and in order after a handover",
    async (stage) => {
      const [COUNT, SIZE] = [100, 200_000];
      // Keys of their own, which wait for the one slot. Behind one key they would be moved to its queue.
      const keys = keysNamed(3000).filter((key) => partitionOf(key, 16) === 0);
      const Large = defineEvent<{ n: number; text: string }>("large", { key: ({ n }) => keys[n] });
      const textOf = (n: number) => String(n).padEnd(SIZE, `${n} `);
      const arrived: Message[] = [];
      const connection = await connectWith(server().url, (channel) => {
        const emit = channel.emit.bind(channel);
        return {
          emit(name: string, message: Message) {
            if (name === "delivery" && message.properties.type === Large.type) arrived.push(message);
            return emit(name, message);
          },
        };
      });
      const seen: number[] = [];
      let allowance = 0;
      const define = (bus: Bus) =>
        bus.group("g", { concurrency: 1 }).on(Large, async ({ n, text }, { signal }) => {
          if (allowance-- > 0) seen.push(text === textOf(n) ? n : -n);
          else await sleep(600_000, signal);
        });
      const first = await stage.instance(define, { transport: rabbitmq({ connection }) });
      for (const n of range(COUNT, 1)) await first.publish(Large, { n, text: textOf(n) });
      await until(() => arrived.length === COUNT);
      expect(arrived.reduce((sum, { content }) => sum + content.length, 0)).toBeLessThan(4 * 1024 * 1024);
      await first.stop({ timeout: 0 });
      await connection.close();
      allowance = Infinity;
      await stage.instance(define);
      await until(() => seen.length >= COUNT);
      expect([seen, stage.errors]).toEqual([range(COUNT, 1), []]);
    },
  );

  describeDeadLetters({ scenario, server });

  scenario("the layout outlasts the readings that make it be written afresh", async (stage) => {
    const bus = await stage.instance((bus) => bus.group("g").on(Keyed, () => {}), FEW);
    for (const _ of range(210)) await bus.unbind("g", "other");
    expect((await stage.bus().stats()).groups).toMatchObject([{ name: "g", bindings: [Keyed.type] }]);
    expect(stage.errors).toEqual([]);
  });

  scenario(
    "a record that could not be read is never stored, and is named if other software stores it",
    async (stage) => {
      const { namespace, broker } = stage;
      const connection = await broker.transport().open({ namespace, ...FEW, retention: undefined, report: () => {} });
      try {
        const starts = connection.starts("g");
        await starts.write("id", 1);
        await expect(starts.write("id", Number.NaN)).rejects.toMatchObject({ code: "DAMAGED_RECORD" });
        expect(await starts.read("id")).toBe(1);
        const layout = new Names(namespace).own("layout");
        await server().withChannel(async (channel) =>
          channel.sendToQueue(layout, Buffer.from('{"version":99,"format":1}')),
        );
        await expect(connection.stats()).rejects.toMatchObject({
          code: "DAMAGED_RECORD",
          message: expect.stringContaining(layout),
        });
      } finally {
        await connection.close();
      }
    },
  );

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

  scenario(
    "health() names a partition that waits behind a stray consumer, but not behind an instance",
    async (stage) => {
      const names = new Names(stage.namespace);
      const history = new History();
      const slow = latch();
      const defineSlow = (bus: Bus) => bus.group("slow").on(Keyed, () => slow.opened);
      const define = (bus: Bus) => bus.group("g").on(Keyed, (step) => history.run(step));
      const publisher = stage.bus({ partitions: 1 });
      define(publisher);
      await publisher.setup();
      await stage.instance(defineSlow);
      const blocked = await server().withChannel(async (channel) => {
        await channel.prefetch(1);
        await channel.consume(names.ofGroup("g", 0), () => {});
        // More than a prefetch, so that some wait in the slow group's queue too.
        await publishSteps(publisher, keysNamed(5000), 1);
        // An instance that gets no rank stands by for the partition.
        await channel.assertQueue(names.ofGroup("slow", "current-0/seat/1"), PRIVATE);
        const standby = await stage.instance(defineSlow);
        await until(
          async () => (await server().ctl("list_consumers")).split(`${names.ofGroup("slow", 0)}\t`).length > 2,
        );
        // The standby is then a whole check ahead, and has been judged by the time that the next is.
        await sleep(2500);
        const bus = await stage.instance(define);
        await until(() => !bus.health().ok);
        expect(bus.health().problems.join()).toContain(`"${names.ofGroup("g", 0)}" behind a consumer`);
        expect((await channel.checkQueue(names.ofGroup("slow", 0))).messageCount).toBeGreaterThan(0);
        expect([standby.health().problems, stage.codes()]).toEqual([[], ["UNAVAILABLE"]]);
        slow.open();
        return bus;
      });
      await until(() => history.count === 5000 && blocked.health().ok);
    },
  );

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

  describeInternals({ scenario, server });
  describeUpkeep({ scenario, server });
  describeDeletions({ scenario, server });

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

  describeExternalQueue({ scenario, server });
  describeResets({ scenario, server });
});
