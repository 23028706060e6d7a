/** Copies exchanges, queues and messages out of a node and into another, with rabbitmqctl and amqplib alone. */
import type { Channel, Options } from "amqplib";
import { until } from "../../src/testing/conformance/rig.ts";
import type { RabbitServer } from "../support/rabbitmq-server.ts";
import { type Bytes, fromBytes, toBytes } from "./bytes.ts";

type Arguments = Record<string, unknown>;
type Stored = { key: string; properties: Options.Publish; body: Bytes };

interface RabbitDump {
  exchanges: { name: string; type: string; arguments: Arguments }[];
  queues: { name: string; arguments: Arguments; messages: Stored[] }[];
  bindings: { source: string; destination: string; destination_type: string; routing_key: string; arguments: object }[];
}

async function drain(channel: Channel, queue: string) {
  const messages: Stored[] = [];
  const { messageCount } = await channel.checkQueue(queue);
  await channel.consume(queue, (message) => {
    if (!message) return;
    // The broker's own bookkeeping, which a publisher cannot set.
    const headers = Object.entries(message.properties.headers ?? {}).filter(([name]) => !name.startsWith("x-"));
    const properties = { ...message.properties, headers: Object.fromEntries(headers) };
    messages.push({ key: message.fields.routingKey, properties, body: fromBytes(message.content) });
  });
  await until(() => messages.length === messageCount);
  return messages;
}

/** `first` is a queue whose messages would expire while rabbitmqctl starts. */
export function dumpRabbit(server: RabbitServer, first?: string) {
  return server.withChannel(async (channel): Promise<RabbitDump> => {
    const early = first === undefined ? [] : await drain(channel, first);
    const all: RabbitDump = JSON.parse(await server.ctl("export_definitions", "-"));
    const sorted = <T>(items: T[]) => items.sort((a, b) => (JSON.stringify(a) < JSON.stringify(b) ? -1 : 1));
    const queues: RabbitDump["queues"] = [];
    for (const { name, arguments: settings } of all.queues) {
      if (settings["x-queue-type"] !== "quorum") continue;
      queues.push({ name, arguments: settings, messages: name === first ? early : await drain(channel, name) });
    }
    return {
      exchanges: sorted(all.exchanges.map(({ name, type, arguments: rest }) => ({ name, type, arguments: rest }))),
      queues: sorted(queues),
      bindings: sorted(
        all.bindings.map(({ source, destination, destination_type, routing_key, arguments: rest }) => {
          return { source, destination, destination_type, routing_key, arguments: rest };
        }),
      ),
    };
  });
}

export function restoreRabbit(server: RabbitServer, { exchanges, queues, bindings }: RabbitDump) {
  return server.withChannel(async (channel) => {
    for (const { name, type, ...options } of exchanges) await channel.assertExchange(name, type, options);
    for (const queue of queues) await channel.assertQueue(queue.name, { arguments: queue.arguments });
    for (const { source, destination, destination_type, routing_key, arguments: rest } of bindings) {
      await channel[destination_type === "queue" ? "bindQueue" : "bindExchange"](
        destination,
        source,
        routing_key,
        rest,
      );
    }
    // A fanout exchange puts a message in one queue and keeps its routing key, which the delay ladder needs.
    for (const { name, messages } of queues.filter(({ messages }) => messages.length > 0)) {
      await channel.assertExchange("restore", "fanout");
      await channel.bindQueue(name, "restore", "");
      for (const { key, properties, body } of messages) channel.publish("restore", key, toBytes(body), properties);
      await channel.waitForConfirms();
      await channel.deleteExchange("restore");
    }
  });
}
