import { type ConfirmChannel, connect } from "amqplib";
import { describe, expect } from "vitest";
import type { Bus } from "../../src/index.ts";
import { sleep } from "../../src/support/time.ts";
import { History } from "../../src/testing/conformance/history.ts";
import { keysNamed, latch, range, type Step, statsOf, until, untilSettled } from "../../src/testing/conformance/rig.ts";
import { type RabbitMQMessage, rabbitmq } from "../../src/transports/rabbitmq/index.ts";
import { BODIES, expectSameReadings } from "../scenarios/readings.ts";
import { expectParkingOnSource } from "../scenarios/source-parking.ts";
import type { Stage } from "../scenarios/stage.ts";
import { connectWith, type OnRabbit } from "./rig.ts";

export function describeExternalQueue({ scenario, server }: OnRabbit) {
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

    scenario("is emptied by a reset, what the instance held of it included", async (stage) => {
      const external = await fill(stage, "quorum", [1, 2, 3], { type: "step" });
      const seen: unknown[] = [];
      const bus = await stage.instance((bus) =>
        bus.group("g", { external, key: () => "k", retry: { delay: 60_000 } }).on("step", (n) => {
          seen.push(n);
          if (n === 1) throw new Error("Broken");
        }),
      );
      await until(() => seen.length === 1);
      expect(await bus.resetGroup("g", { from: "now" })).toMatchObject({ skip: 3 });
      await fill(stage, "quorum", [4], { type: "step" });
      await until(() => seen.length === 2);
      expect(seen).toEqual([1, 4]);
    });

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

    scenario("parks a key, and lets a failing one hold up no other", async (stage) => {
      const external = await fill(stage, "quorum", []);
      const write = (steps: Step[]) => fill(stage, "quorum", steps);
      const raw = await expectParkingOnSource((define) => stage.instance(define), { external }, write);
      expect(raw).toMatchObject({ fields: { routingKey: external }, content: Buffer.from(`{"key":"parked","n":3}`) });
    });

    scenario("gives a 64-bit header that a number would round as its digits, also on a replay", async (stage) => {
      const long = (value: bigint) => ({ "!": "long", value });
      const [big, least] = [1_800_000_000_000_000_001n, -(2n ** 63n) + 1n];
      const others = { text: "é", flag: true, none: null, byte: 1, short: 300, int: 70_000, real: 1.5, huge: 1e300 };
      const sent = { ...others, order: long(big), 7: long(7n), deep: [0.5, { id: long(least) }, long(big + 1n)] };
      const exact = { ...others, order: `${big}`, 7: 7, deep: [0.5, { id: `${least}` }, `${big + 1n}`] };
      const properties = { contentType: "application/json", contentEncoding: "utf-8", headers: sent };
      // Enough that some frames are split between two reads of the socket.
      const external = await fill(stage, "classic", range(500), properties);
      const seen: unknown[] = [];
      const bus = await stage.instance((bus) =>
        bus.group("g", { external, concurrency: 500, retry: { attempts: 1 } }).on("*", (_, ctx) => {
          if (seen.push([ctx.metadata, (ctx.raw as RabbitMQMessage).properties.headers]) === 1) throw new Error("Once");
        }),
      );
      await until(async () => (await statsOf(bus, "g")).dead === 1);
      await bus.deadLetters("g").replay("all");
      await until(() => seen.length === 501);
      expect(seen).toEqual(range(501).map(() => [exact, exact]));
    });

    scenario("reads the same on a retry, in the dead letters and on a replay", async (stage) => {
      const lookalike = { type: "Buffer", data: [1] };
      const headers = { bytes: Buffer.from([0xff]), list: [Buffer.from([1]), null], lookalike };
      const zero = { "!": "double", value: -0 };
      const properties = { headers: { ...headers, zero }, correlationId: "c", timestamp: 1_800_000_000 };
      const external = await fill(stage, "classic", BODIES, properties);
      const [first] = await expectSameReadings(
        (define) => stage.instance(define),
        { external },
        ({ raw }) => raw,
      );
      expect(first?.event.metadata).toEqual({ ...headers, zero: -0 });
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

    scenario("with a key hands failed attempts on, but not to another message with the same body", async (stage) => {
      for (const messageId of ["m1", "m2"]) await fill(stage, "quorum", [1], { messageId });
      const seen: string[] = [];
      const retry = { delay: 600_000, maxDelay: 600_000 };
      const options = { external: await fill(stage, "quorum", []), key: () => "k", retry };
      const define = (bus: Bus) =>
        bus.group("g", options).on("*", (_, { id, attempt }) => {
          if (seen.push(`${id} ${attempt}`) === 1) throw new Error("Later");
        });
      const first = await stage.instance(define);
      await until(() => first.health().groups[0]?.waiting === 1);
      await first.stop();
      await stage.instance(define);
      await until(() => seen.length === 3);
      expect(seen).toEqual(["m1 1", "m1 2", "m2 1"]);
    });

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

    /** With messages that have come back often enough to be moved. */
    async function fillWorn(stage: Stage, bodies: unknown[]) {
      const external = await fillLimited(stage, bodies);
      for (const _ of range(10)) {
        await server().withChannel(async (channel) => {
          let count = 0;
          await channel.consume(external, () => count++);
          await until(() => count === bodies.length);
        });
      }
      return external;
    }

    scenario("with a key does not skip when the broker refuses one moved message", async (stage) => {
      const external = await fillWorn(stage, [1, 2, 3]);
      const connection = await connect(server().url, { noDelay: true });
      const create = connection.createConfirmChannel.bind(connection);
      let copies = 0;
      connection.createConfirmChannel = async () => {
        const channel = await create();
        const publish = channel.publish.bind(channel);
        channel.publish = (exchange, key, content, options, confirmed) => {
          if (!key.endsWith("/rescued") || ++copies !== 2) return publish(exchange, key, content, options, confirmed);
          confirmed?.(new Error("message nacked"), {});
          return true;
        };
        return channel;
      };
      const seen: unknown[] = [];
      const define = (bus: Bus) => bus.group("g", { external, key: () => "k" }).on("*", (n) => seen.push(n));
      const bus = await stage.instance(define, { transport: rabbitmq({ connection }) });
      await until(() => seen.length >= 3);
      await bus.stop();
      await connection.close();
      expect(seen).toEqual([1, 2, 3]);
    });

    scenario("with a key keeps the order of moved messages after their queue was counted as empty", async (stage) => {
      const external = await fillWorn(stage, [1, 2, 3]);
      await fillLimited(stage, [4]);
      const options = { external, key: () => "k" };
      const firsts: unknown[] = [];
      const stall = (bus: Bus) =>
        bus.group("g", options).on("*", (n, { signal }) => {
          firsts.push(n);
          return sleep(600_000, signal);
        });
      let slowAnswers = 2;
      const connection = await connectWith(server().url, (channel) => {
        const check = channel.checkQueue.bind(channel);
        return {
          checkQueue: async (queue) =>
            queue.endsWith("/rescued") && slowAnswers-- > 0
              ? { queue, messageCount: 0, consumerCount: 0 }
              : check(queue),
        };
      });
      for (const [round, transport] of [rabbitmq(server().url), rabbitmq({ connection })].entries()) {
        const bus = await stage.instance(stall, { transport });
        await until(() => firsts.length > round);
        await bus.stop({ timeout: 0 });
      }
      await connection.close();
      const seen: unknown[] = [];
      await stage.instance((bus) => bus.group("g", options).on("*", (n) => seen.push(n)));
      await until(() => seen.length >= 4);
      expect({ firsts, seen }).toEqual({ firsts: [1, 1], seen: [1, 2, 3, 4] });
    });

    scenario("with a key moves bodies that wait on disk whole, and in order", async (stage) => {
      const bodies = range(12).map((n) => String(n).padEnd(1_000_000, "abcdefghijkl"[n]));
      const external = await fillWorn(stage, bodies.slice(0, 6));
      await fillLimited(stage, bodies.slice(6));
      const seen: number[] = [];
      await stage.instance((bus) =>
        bus.group("g", { external, key: () => "k" }).on("*", (body) => seen.push(bodies.indexOf(body as string))),
      );
      await until(() => seen.length >= 12);
      expect([seen, stage.errors]).toEqual([range(12), []]);
    });

    scenario("with a key has acked all that it had moved when it is cut off", async (stage) => {
      const external = await fillWorn(stage, range(8));
      const connection = await connect(server().url, { noDelay: true });
      const create = connection.createConfirmChannel.bind(connection);
      const sixthStored = latch();
      let copies = 0;
      connection.createConfirmChannel = async () => {
        const channel = await create();
        const publish = channel.publish.bind(channel);
        channel.publish = (exchange, key, content, options, confirmed) => {
          const isSixth = key.endsWith("/rescued") && ++copies === 6;
          return publish(exchange, key, content, options, isSixth ? () => sixthStored.open() : confirmed);
        };
        return channel;
      };
      const define = (bus: Bus) =>
        bus.group("g", { external, key: () => "k" }).on("*", (_, { signal }) => sleep(600_000, signal));
      const starting = stage.instance(define, { transport: rabbitmq({ connection }) });
      await Promise.all([starting, sixthStored.opened]);
      await connection.close();
      const left = async () => (await server().withChannel((channel) => channel.checkQueue(external))).messageCount;
      await until(async () => (await left()) > 0);
      expect(await left()).toBe(3);
    });

    scenario("with a key leaves no queue behind when its group is deleted as its reader starts", async (stage) => {
      const external = await fill(stage, "classic", []);
      const [reached, deleted] = [latch(), latch()];
      let checks = 0;
      const connection = await connectWith(server().url, (channel) => {
        const check = channel.checkQueue.bind(channel);
        return {
          async checkQueue(queue) {
            // The first is the declaration's.
            if (queue !== external || ++checks !== 2) return check(queue);
            reached.open();
            await deleted.opened;
            return check(queue);
          },
        };
      });
      const define = (bus: Bus) => bus.group("g", { external, key: () => "k" }).on("*", () => {});
      const bus = await stage.instance(define, { transport: rabbitmq({ connection }) });
      await reached.opened;
      await stage.bus().deleteGroup("g");
      deleted.open();
      await bus.stop();
      await connection.close();
      expect((await stage.broker.resources?.(stage.namespace))?.filter((name) => name.includes("/g/"))).toEqual([]);
    });

    scenario("with a key does not skip when moved messages were stored, but not confirmed", async (stage) => {
      const external = await fillWorn(stage, [1, 2]);
      await fillLimited(stage, [3]);
      const connection = await connect(server().url, { noDelay: true });
      const create = connection.createConfirmChannel.bind(connection);
      let deaf: ConfirmChannel | undefined;
      let resent = 0;
      connection.createConfirmChannel = async () => {
        const channel = await create();
        const publish = channel.publish.bind(channel);
        channel.publish = (exchange, key, content, options, confirmed) => {
          if (!key.endsWith("/rescued")) return publish(exchange, key, content, options, confirmed);
          deaf ??= channel;
          return publish(exchange, key, content, options, (...answer) => {
            if (channel === deaf) return;
            resent++;
            confirmed?.(...answer);
          });
        };
        return channel;
      };
      const seen: unknown[] = [];
      const define = (bus: Bus) => bus.group("g", { external, key: () => "k" }).on("*", (n) => seen.push(n));
      const bus = await stage.instance(define, { transport: rabbitmq({ connection }) });
      await until(() => seen.length >= 1);
      await sleep(200);
      // After a handover now, the next reader would get the second copy, and then whatever the source has left.
      expect(seen).toEqual([1]);
      await deaf?.close();
      await until(() => resent === 2);
      await fillLimited(stage, [4]);
      await until(() => seen.includes(4));
      await untilSettled(bus, "g");
      await bus.stop();
      await connection.close();
      expect(seen).toEqual([1, 2, 3, 4]);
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
}
