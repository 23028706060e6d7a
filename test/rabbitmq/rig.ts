import { type Channel, connect } from "amqplib";
import type { scenariosOnRabbit } from "../support/rabbitmq-stage.ts";

/** Each partition is a quorum queue, and those are slow to declare. */
export const FEW = { partitions: 2 };

/** The one node that the suites of transport.test.ts share, since a node is slow to start. */
export type OnRabbit = ReturnType<typeof scenariosOnRabbit>;

/** A connection whose plain channels have some of their methods replaced. */
export async function connectWith(url: string, replace: (channel: Channel) => Partial<Channel>) {
  const connection = await connect(url, { noDelay: true });
  const create = connection.createChannel.bind(connection);
  connection.createChannel = () => create().then((channel) => Object.assign(channel, replace(channel)));
  return connection;
}
