import { type ChannelModel, connect, type Message } from "amqplib";
import { describe, expect, vi } from "vitest";
import { until } from "../../src/testing/conformance/rig.ts";
import * as internals from "../../src/transports/rabbitmq/client/internals.ts";
import type { OnRabbit } from "./rig.ts";

/** These fail when a release of amqplib changes something that lanebus relies on and amqplib does not promise. */
export function describeInternals({ scenario, server }: OnRabbit) {
  const withConnection = (name: string, test: (connection: ChannelModel) => Promise<void>) =>
    scenario(name, async () => {
      const url = new URL(server().url);
      url.search = "heartbeat=7&channelMax=3";
      const connection = await connect(url.href, { noDelay: true });
      await test(connection).finally(() => connection.close());
    });
  const openQueue = async (connection: ChannelModel, limits = {}) => {
    const channel = (await connection.createConfirmChannel()).on("error", () => {});
    const { queue } = await channel.assertQueue("", { exclusive: true, durable: false, arguments: limits });
    return { channel, queue };
  };

  describe("amqplib's internals", () => {
    withConnection("show what was agreed, and say when no channel is left", async (connection) => {
      const [channel] = await Promise.all([1, 2, 3].map(() => connection.createChannel()));
      const { heartbeat, channelMax } = internals.tuningOf(channel as never);
      expect([heartbeat, channelMax]).toEqual([7, 3]);
      await expect(connection.createChannel()).rejects.toThrow(internals.NO_CHANNEL_LEFT);
    });

    withConnection("let writes be coalesced", async (connection) => {
      const cork = vi.spyOn((connection.connection as never as { stream: { cork(): void } }).stream, "cork");
      internals.coalesceWrites(connection);
      await connection.createChannel();
      expect(cork).toHaveBeenCalled();
    });

    withConnection("hand over deliveries and cancels, and settle by a bare tag", async (connection) => {
      const { channel, queue } = await openQueue(connection);
      const [deliver, cancel, own] = [vi.fn(), vi.fn(), vi.fn()];
      internals.takeOverConsumers(channel, deliver, cancel);
      await channel.prefetch(1);
      await channel.consume(queue, own);
      for (const body of ["1", "2"]) channel.sendToQueue(queue, Buffer.from(body));
      await until(() => deliver.mock.calls.length === 1);
      channel.ack(internals.tagged(1));
      await until(() => deliver.mock.calls.length === 2);
      await channel.deleteQueue(queue);
      await until(() => cancel.mock.calls.length === 1);
      expect(own).not.toHaveBeenCalled();
    });

    withConnection("let one channel's integers stay exact, and leave the others' alone", async (connection) => {
      const both = [await openQueue(connection), await openQueue(connection)];
      internals.keepIntegersExact(both[0]?.channel as never);
      const ids = both.map(async ({ channel, queue }) => {
        channel.sendToQueue(queue, Buffer.alloc(0), { headers: { id: { "!": "long", value: 2n ** 60n + 1n } } });
        await channel.waitForConfirms();
        return ((await channel.get(queue)) as Message).properties.headers?.id;
      });
      expect(await Promise.all(ids)).toEqual(["1152921504606846977", 2 ** 60]);
    });

    withConnection("word a nack and a closed channel as expected", async (connection) => {
      const { channel, queue } = await openQueue(connection, { "x-max-length": 0, "x-overflow": "reject-publish" });
      const nack = await new Promise<Error>((resolve) => channel.sendToQueue(queue, Buffer.alloc(1), {}, resolve));
      expect(nack.message).toMatch(internals.NACKED);
      await channel.consume(queue, () => {}, { exclusive: true });
      const refusal = await channel.consume(queue, () => {}).then(String, ({ message }) => message);
      expect(internals.REPLY_TEXT.exec(refusal)?.[1]).toMatch(internals.IN_USE);
    });

    scenario("word a refused login and a refused vhost as expected", async () => {
      const dial = (change: Partial<URL>) => connect(Object.assign(new URL(server().url), change).href);
      await expect(dial({ username: "nobody", password: "wrong" })).rejects.toThrow(internals.LOGIN_REFUSED);
      await expect(dial({ pathname: "/no-such-vhost" })).rejects.toThrow(internals.VHOST_REFUSED);
    });
  });
}
