import { describe, expect } from "vitest";
import { type Bus, PermanentError } from "../../src/index.ts";
import { PAGE_SIZE } from "../../src/kit/dead-letters.ts";
import {
  Keyed,
  keysNamed,
  publishSteps,
  range,
  type Step,
  statsOf,
  until,
  untilCount,
  untilSettled,
} from "../../src/testing/conformance/rig.ts";
import { rabbitmq } from "../../src/transports/rabbitmq/index.ts";
import { Names } from "../../src/transports/rabbitmq/storage/names.ts";
import { expectNoSkips } from "../scenarios/stage.ts";
import { connectWith, FEW, type OnRabbit } from "./rig.ts";

/** So that one key can have many letters. */
const UNPARKED = { parkKeys: false };

export function describeDeadLetters({ scenario, server }: OnRabbit) {
  describe("dead letters", () => {
    scenario("listing dead letters 100 times, from two buses at once, changes nothing", async (stage) => {
      const define = (bus: Bus) => bus.group("g", UNPARKED).on(Keyed, () => Promise.reject(new PermanentError("No")));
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
      const seen: Step[] = [];
      let broken = true;
      const define = (bus: Bus) =>
        bus.group("g", UNPARKED).on(Keyed, (step) => {
          if (broken) throw new PermanentError("No");
          seen.push(step);
        });
      const bus = await stage.instance(define, { partitions: 1 });
      const keys = keysNamed(50);
      await publishSteps(bus, keys, COUNT / 50);
      await until(() => bus.health().groups[0]?.dead === COUNT);
      broken = false;
      // Keys fail side by side, so only the listing tells which letters are the oldest.
      const byAge = (await bus.deadLetters("g").list({ limit: COUNT })).map(({ event }) => event.data as Step);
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
      const CUT_AT = 4 * PAGE_SIZE;
      const onProgress = (done: number) => done === CUT_AT && proxy.cut();
      const replay = operator.deadLetters("g").replay("all", { onProgress });
      await expect(replay).rejects.toMatchObject({ code: "UNAVAILABLE" });
      await untilCount(CUT_AT, () => seen.length);
      const oldest = byAge.filter(({ key }) => key !== "k7").slice(0, CUT_AT);
      const stepsByKey = (steps: Step[]) =>
        keys.map((key) => steps.filter((step) => step.key === key).map(({ n }) => n));
      expect(stepsByKey(seen)).toEqual(stepsByKey(oldest));
      await bus.deadLetters("g").replay("all");
      await untilSettled(bus, "g");
      for (const steps of stepsByKey(seen).toSpliced(keys.indexOf("k7"), 1)) expectNoSkips(steps, 50);
      expect(bus.health().groups[0]?.handled).toBeGreaterThanOrEqual(COUNT - 50);
      expect(await bus.deadLetters("g").list()).toEqual([]);
    });

    scenario("dead letters are counted while another bus holds them to read", async (stage) => {
      const define = (bus: Bus) => bus.group("g", UNPARKED).on(Keyed, () => Promise.reject(new PermanentError("No")));
      const bus = await stage.instance(define, FEW);
      const letters = bus.deadLetters("g");
      await publishSteps(bus, ["a", "b", "c"], 100);
      await until(async () => (await letters.count()) === 300);
      const settings = { namespace: stage.namespace, service: "reader", partitions: undefined, retention: undefined };
      const reader = await rabbitmq(server().url).open({ ...settings, report() {} });
      stage.keep({ [Symbol.asyncDispose]: () => reader.close() });
      const counts: number[] = [];
      // Unlike a listing, a take can be held up while it has the whole queue.
      await reader.deadLetters("g").take({}, async () => {
        counts.push(await letters.count(), (await statsOf(bus, "g")).dead);
        await publishSteps(bus, ["late"], 1);
        await until(async () => (await letters.count()) === (counts.at(-1) as number) + 1);
      });
      expect([...counts, await letters.count()]).toEqual([300, 300, 45, 45, 2]);
    });

    scenario("a snapshot leaves out a later dead letter from a host whose clock is behind", async (stage) => {
      const define = (bus: Bus) => bus.group("g", UNPARKED).on(Keyed, () => Promise.reject(new PermanentError("No")));
      const bus = await stage.instance(define, FEW);
      await publishSteps(bus, ["k"], 3);
      await until(async () => (await statsOf(bus, "g")).dead === 3);
      const letters = bus.deadLetters("g");
      const { asOf } = await letters.snapshot();
      const messageId = `${((Date.now() - 60_000) * 1000).toString(36).padStart(11, "0")}-another-host`;
      await server().withChannel(async (channel) => {
        const options = { messageId, headers: { "lanebus-note": "{}" } };
        channel.sendToQueue(new Names(stage.namespace).ofGroup("g", "dead"), Buffer.from("{}"), options);
        await until(async () => (await letters.count()) === 4);
      });
      expect(await letters.drop({ asOf })).toBe(3);
      expect(await letters.list()).toMatchObject([{ id: messageId }]);
    });

    scenario("the layout and the dead letters are found though the broker counts them as none", async (stage) => {
      const define = (bus: Bus) => bus.group("g", UNPARKED).on(Keyed, () => Promise.reject(new PermanentError("No")));
      const consumer = await stage.instance(define, FEW);
      await publishSteps(consumer, ["k"], 5);
      await until(async () => (await statsOf(consumer, "g")).dead === 5);
      await consumer.stop();
      const connection = await connectWith(server().url, (channel) => {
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
  });
}
