import { expect, it } from "vitest";
import { defineEvent } from "../../src/index.ts";
import { Keyed, until } from "../../src/testing/conformance/rig.ts";
import { rabbitmq } from "../../src/transports/rabbitmq/index.ts";
import { expectNoSkips } from "../scenarios/stage.ts";
import { postgresPath } from "../support/postgres-server.ts";
import { brokerOn } from "../support/rabbitmq-broker.ts";
import { RabbitServer, rabbitServerPath } from "../support/rabbitmq-server.ts";
import { describeWith } from "../support/requires.ts";
import { expectOversizedAreKept, itRelaysTo } from "./behind.ts";
import { Desk, numbers, usePostgres } from "./desk.ts";

const LIMIT = 65_536;

describeWith(
  "postgres and rabbitmq-server",
  postgresPath && rabbitServerPath,
  "the outbox in front of RabbitMQ",
  () => {
    const db = usePostgres();
    let server: RabbitServer;
    itRelaysTo(async () => {
      server = await RabbitServer.launch({ config: `max_message_size = ${LIMIT}` });
      return brokerOn(server);
    }, db);

    it.concurrent("keeps a busy key's order when a full queue refuses some of its rows", async () => {
      await using desk = await Desk.on(db.server, rabbitmq(server.url));
      const policy = JSON.stringify({ "max-length": 20, overflow: "reject-publish" });
      await server.ctl("set_policy", desk.namespace, `^lanebus/${desk.namespace}/g/0`, policy);
      const heard: number[] = [];
      const consumer = desk.bus({ partitions: 1, store: undefined });
      consumer.group("g").on(Keyed, ({ n }) => heard.push(n));
      await consumer.setup();
      await desk.stockRun("a", 35);
      await desk.instance(() => {});
      await until(async () => (await desk.count("lanebus.outbox")) < 35);
      expect(await desk.count("lanebus.outbox")).toBeGreaterThan(0);
      await consumer.start();
      await until(() => heard.includes(35));
      expectNoSkips(heard, 35);
    });

    it("keeps oversized events, and goes on", async () => {
      await using desk = await Desk.on(db.server, rabbitmq(server.url));
      await expectOversizedAreKept(desk, LIMIT);
    });

    it("sets aside an event whose type fits no routing key, and goes on with its key", async () => {
      await using desk = await Desk.on(db.server, rabbitmq(server.url));
      const bus = await desk.instance(() => {}, { partitions: 1 });
      await desk.commit(async (tx) => {
        await bus.publish(defineEvent(":".repeat(150)), {}, { key: "a", tx });
        await bus.publish(Keyed, { key: "a", n: 1 }, { tx });
      });
      await until(() => desk.errors.length > 0);
      expect(await bus.refused().list()).toMatchObject([{ error: { code: "INVALID_NAME" } }]);
      await desk.untilRelayed();
    });

    it("loses nothing when the exchange behind its own is deleted", async () => {
      await using desk = await Desk.on(db.server, rabbitmq(server.url));
      const heard = await desk.listen();
      const bus = desk.bus();
      await desk.commitStep(bus, "a", 1);
      await desk.untilRelayed();
      await server.withChannel((channel) => channel.deleteExchange(`lanebus/${desk.namespace}`));
      await desk.commitStep(bus, "a", 2);
      await until(() => heard.length === 2);
      expect(numbers(heard)).toEqual([1, 2]);
    });

    it("lets an inbox read other software's queue, but not a message that has no id", async () => {
      await using desk = await Desk.on(db.server, rabbitmq(server.url));
      await server.withChannel(async (channel) => {
        await channel.assertQueue("legacy");
        const messages = [
          [1, "one"],
          [1, "one"],
          [2, undefined],
          [4, ""],
          [5, "five"],
          [3, undefined],
        ] as const;
        for (const [n, messageId] of messages) channel.sendToQueue("legacy", Buffer.from(`${n}`), { messageId });
      });
      const heard: unknown[] = [];
      const decode = (raw: unknown) =>
        String((raw as { content: Buffer }).content) === "3" ? { id: "three" } : { id: "" };
      const bus = await desk.instance((bus) =>
        bus.group("g", { external: "legacy", inbox: true, decode }).on("*", (n) => heard.push(n)),
      );
      await until(() => heard.includes(3));
      expect(heard).toEqual([1, 5, 3]);
      const letters = bus.deadLetters("g");
      const refused = [2, 4].map((data) => ({
        event: { data },
        error: { message: expect.stringContaining("has no id") },
      }));
      expect(await letters.list()).toMatchObject(refused);
      await letters.replay("all");
      await until(() => bus.health().groups[0]?.dead === 4 || heard.length > 3);
      expect(heard).toEqual([1, 5, 3]);
    });
  },
);
