/** Hosted services' limits, imitated on a local node. The tests run one by one, since most limits are the whole node's. */
import type { Channel } from "amqplib";
import { describe, expect, onTestFinished } from "vitest";
import { type Bus, PermanentError } from "../../src/index.ts";
import { sleep } from "../../src/support/time.ts";
import { History } from "../../src/testing/conformance/history.ts";
import {
  ascending,
  Keyed,
  keysNamed,
  Loose,
  latch,
  publishSteps,
  range,
  statsOf,
  until,
  untilBalanced,
  untilDead,
  untilParked,
  untilSettled,
} from "../../src/testing/conformance/rig.ts";
import { rabbitmq } from "../../src/transports/rabbitmq/index.ts";
import { Names } from "../../src/transports/rabbitmq/storage/names.ts";
import type { Stage } from "../scenarios/stage.ts";
import { rabbitServerPath } from "../support/rabbitmq-server.ts";
import { scenariosOnRabbit } from "../support/rabbitmq-stage.ts";
import { describeWith } from "../support/requires.ts";
import { connectWith, FEW } from "./rig.ts";

describeWith("rabbitmq-server", rabbitServerPath, "a hosted RabbitMQ", () => {
  // RabbitMQ 3.10 ignores the first. The second is how often a queue sees whether it has expired.
  const advanced = "{consumer_max_per_channel, 10}, {quorum_tick_interval, 250}";
  const { scenario, server } = scenariosOnRabbit(() => ({ advanced }), "sequential");
  const groupsOf = (count: number) => (bus: Bus) => range(count).map((n) => bus.group(`g${n}`).on(Keyed, () => {}));

  scenario("unkeyed events that speed up take no more than ten consumers on a channel", async (stage) => {
    let [subscriptions, most] = [0, 0];
    const connection = await connectWith(server().url, (channel) => {
      const { consume, cancel } = Object.getPrototypeOf(channel) as Channel;
      let consumers = 0;
      return {
        consume(...args) {
          if (args[0].endsWith("/shared")) subscriptions++;
          most = Math.max(most, ++consumers);
          return consume.apply(channel, args);
        },
        cancel(tag) {
          consumers--;
          return cancel.call(channel, tag);
        },
      };
    });
    connection.on("error", () => {});
    const handled: number[] = [];
    const bus = stage.bus({ ...FEW, transport: rabbitmq({ connection }) });
    bus.group("g", { concurrency: 4 }).on(Loose, async ({ n }) => {
      if (n <= 4) await sleep(300);
      handled.push(n);
    });
    await bus.setup();
    await publishSteps(bus, [""], 8000, Loose);
    await bus.start();
    await until(() => handled.length >= 8000 || most > 10);
    await bus.stop();
    expect(most).toBeLessThanOrEqual(10);
    expect(subscriptions).toBeGreaterThan(5);
    expect([ascending(handled), stage.errors]).toEqual([range(8000, 1), []]);
    await connection.close();
  });

  describe("a limit on channels that is not negotiated", () => {
    const limit = (stage: Stage, channels: number) =>
      server().ctl("set_user_limits", stage.namespace, JSON.stringify({ "max-channels": channels }));

    async function userWith(stage: Stage, channels: number) {
      await server().ctl("add_user", stage.namespace, "secret");
      await Promise.all([server().ctl("set_permissions", stage.namespace, ".*", ".*", ".*"), limit(stage, channels)]);
      return rabbitmq({ url: server().url, user: stage.namespace, password: "secret" });
    }

    scenario("fails the start, if it is the user's", async (stage) => {
      await expect(stage.instance(groupsOf(1), { transport: await userWith(stage, 12) })).rejects.toMatchObject({
        code: "BROKER_REFUSED",
        message: expect.stringMatching(/limit of \(?12.*max-channels/),
      });
    });

    scenario("fails the start, if it is the node's", async (stage, { skip }) => {
      if (await server().isVersion3()) skip("RabbitMQ 3.10 has no such limit");
      const setLimit = (value: string) =>
        server().ctl("eval", `application:set_env(rabbit, channel_max_per_node, ${value}).`);
      await setLimit("30");
      onTestFinished(async () => void (await setLimit("infinity")));
      await expect(stage.instance(groupsOf(2))).rejects.toMatchObject({
        code: "BROKER_REFUSED",
        message: expect.stringMatching(/limit of 30.*channel_max_per_node/),
      });
    });

    scenario("leaves a bus that has started room to hand over and take over", async (stage) => {
      const history = new History();
      const keys = keysNamed(100);
      const stuck = latch();
      const define = (bus: Bus) => bus.group("g").on(Keyed, (step) => history.run(step, () => stuck.opened));
      const limited = await stage.instance(define, { transport: await userWith(stage, 28) });
      const other = await stage.instance(define);
      await untilBalanced([limited, other]);
      await publishSteps(other, keys, 3);
      stuck.open();
      await other.stop();
      await until(() => history.count === 300);
      await limited.stop();
      history.assertExact(keys, 3);
      expect(stage.errors).toEqual([]);
    });

    scenario("is named by health() when it is met later, and the bus heals once it is raised", async (stage) => {
      const history = new History();
      const define = (bus: Bus) => bus.group("g").on(Keyed, (step) => history.run(step));
      const bus = await stage.instance(define, { partitions: 4, transport: await userWith(stage, 100) });
      await limit(stage, 5);
      await expect(bus.stats()).rejects.toThrow();
      expect(bus.health().problems.join()).toMatch(/limit of \(?5.*max-channels/);
      expect(stage.codes()).toContain("BROKER_REFUSED");
      await publishSteps(stage.bus(), ["k"], 3);
      await limit(stage, 100);
      await until(() => history.steps.get("k")?.includes(3) && bus.health().ok);
    });
  });

  describe("a limit on unacked messages", () => {
    const limited = (maxUnacked = 1000) => rabbitmq({ url: server().url, maxUnacked });

    async function unackedIn({ namespace }: Stage) {
      const lines = (await server().ctl("list_queues", "name", "messages_unacknowledged")).split("\n");
      const own = lines.filter((line) => line.startsWith(`${new Names(namespace).events}/`));
      return own.reduce((sum, line) => sum + Number(line.split("\t")[1]), 0);
    }

    scenario("is kept by four groups with backlogs, also in a bus that does not name it", async (stage) => {
      const keys = keysNamed(100);
      const stuck = latch();
      const histories = [new History(), new History()];
      const counts = [0, 0];
      const define = (bus: Bus) => {
        const concurrency = 500;
        for (const [n, history] of histories.entries())
          bus.group(`keyed${n}`, { concurrency }).on(Keyed, (step) => history.run(step, () => stuck.opened));
        for (const [n, mode] of [{ ordered: false }, { broadcast: true }].entries())
          bus.group(`other${n}`, { concurrency, ...mode }).on(Keyed, async () => {
            await stuck.opened;
            counts[n] = Number(counts[n]) + 1;
          });
      };
      const publisher = stage.bus({ partitions: 4, transport: limited() });
      await publisher.start();
      await stage.instance(define);
      await publishSteps(publisher, keys, 12);
      // Four partitions of 40 in each ordered group, and 200 in each other.
      await until(async () => (await unackedIn(stage)) >= 720);
      expect(await unackedIn(stage)).toBe(720);
      stuck.open();
      await until(() => [...counts, ...histories.map(({ count }) => count)].every((count) => count === 1200));
      for (const history of histories) history.assertExact(keys, 12);
      expect(stage.errors).toEqual([]);
    });

    scenario("fails the start of a fifth group, of too many partitions, and of another limit", async (stage) => {
      await expect(stage.instance(groupsOf(5), { partitions: 1, transport: limited() })).rejects.toMatchObject({
        code: "BROKER_REFUSED",
        message: expect.stringMatching(/room for 200 unacked.*maxUnacked: 1000 leaves this bus 150/),
      });
      await expect(stage.bus({ transport: limited(2000) }).start()).rejects.toMatchObject({
        code: "CONFLICT",
        message: expect.stringMatching(/has maxUnacked: 1000.*asks for 2000/),
      });
      const wide = { namespace: `${stage.namespace}-wide`, partitions: 10, transport: limited(100) };
      await expect(stage.instance(groupsOf(1), wide)).rejects.toThrow(/too little for the 11 queues/);
    });

    scenario("is named by a reading of dead letters that would pass it", async (stage) => {
      const define = (bus: Bus) => bus.group("g").on(Loose, () => Promise.reject(new PermanentError("No")));
      const bus = await stage.instance(define, { partitions: 1, transport: limited(100) });
      await publishSteps(bus, [""], 80, Loose);
      await untilDead(bus, "g", 80);
      await expect(bus.deadLetters("g").list()).rejects.toThrow(/room for 80 unacked.*leaves this bus 75/);
      expect(await stage.bus().deadLetters("g").drop("all")).toBe(80);
    });

    scenario("refuses a reset that could not read the dead letters, and skips nothing", async (stage) => {
      const seen: number[] = [];
      const define = (bus: Bus) =>
        bus
          .group("g")
          .on(Loose, () => Promise.reject(new PermanentError("No")))
          .on(Keyed, ({ n }) => seen.push(n));
      const first = await stage.instance(define, { partitions: 1, transport: limited(100) });
      await publishSteps(first, [""], 100, Loose);
      await untilDead(first, "g", 100);
      await first.stop();
      const admin = stage.bus();
      await publishSteps(admin, ["k"], 3);
      await expect(admin.resetGroup("g", { from: "now" })).rejects.toThrow(/room for 100 unacked/);
      await stage.instance(define);
      await admin.publish(Keyed, { key: "k", n: 4 });
      await until(() => seen.includes(4));
      expect(seen).toEqual([1, 2, 3, 4]);
    });

    scenario("is kept while a freed key's page is found behind many others", async (stage) => {
      const seen: number[] = [];
      const define = (bus: Bus) =>
        bus.group("g").on(Keyed, ({ n }) => (n === 1 ? Promise.reject(new PermanentError("No")) : seen.push(n)));
      const bus = await stage.instance(define, { partitions: 1, transport: limited(100) });
      await publishSteps(bus, keysNamed(70), 2);
      await untilParked(bus, "g", { keys: 70, events: 70 });
      const letters = stage.bus().deadLetters("g");
      await letters.drop({ key: "k69" });
      await until(() => seen.length === 1);
      expect(await unackedIn(stage)).toBeLessThan(10);
      await letters.drop("all");
      await until(() => seen.length === 70);
      await untilSettled(bus, "g");
      expect([seen.length, new Set(stage.codes())]).toEqual([70, new Set(["HANDLER_FAILED"])]);
    });

    scenario("is named, with the option, when the broker closes a connection over it", async (stage) => {
      const bus = await stage.instance(groupsOf(1), FEW);
      await server().ctl("close_all_connections", "Too many unacked messages (max 1000)");
      await until(() => stage.errors.some(({ message }) => /max 1000.*maxUnacked/.test(message)));
      await until(() => bus.health().ok);
    });
  });

  scenario("with queueExpiry, dead letters and delayed events outlast a policy that expires queues", async (stage) => {
    const EXPIRY = 4000;
    const names = new Names(stage.namespace);
    await server().ctl("set_policy", "expiry", `^${names.events}/(?!@lease)`, JSON.stringify({ expires: EXPIRY }));
    const seen: number[] = [];
    const define = (bus: Bus) =>
      bus.group("g").on(Loose, ({ n }) => (n === 0 ? Promise.reject(new PermanentError("No")) : void seen.push(n)));
    const transport = rabbitmq({ url: server().url, queueExpiry: EXPIRY });
    const bus = await stage.instance(define, { ...FEW, transport });
    await bus.publish(Loose, { key: "", n: 0 });
    await bus.publish(Loose, { key: "", n: 1 }, { delay: 8192 + 512 });
    await until(() => seen.length > 0);
    await untilSettled(bus, "g");
    expect((await statsOf(bus, "g")).dead).toBe(1);
    await server().withChannel(async (channel) => {
      for (const part of ["starts", "due", "wait/16"]) await channel.checkQueue(names.own(part));
      await channel.checkQueue(names.ofGroup("g", "journal"));
    });
    expect([seen, stage.codes()]).toEqual([[1], ["HANDLER_FAILED"]]);
  });
});
