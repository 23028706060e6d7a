import type { Transport } from "../../port/transport.ts";
import { RabbitConnection } from "./connection.ts";
import { type RabbitMQOptions, resolveOptions } from "./options.ts";

export type { AmqpConnection, RabbitMQOptions } from "./options.ts";
export type { RabbitMQMessage } from "./storage/message.ts";

/** RabbitMQ, from 3.10 on, with no plugin. With no URL and no connection, it reads `AMQP_URL`. */
export function rabbitmq(urlOrOptions?: string | RabbitMQOptions): Transport {
  const options = resolveOptions(urlOrOptions);
  const { hostname: address, port } = options.nodes[0]?.address ?? {};
  const server = address && port ? { address, port } : undefined;
  return { name: "RabbitMQ", server, open: (settings) => RabbitConnection.open(options, settings) };
}

rabbitmq.schemes = ["amqp", "amqps"];
