import { rabbitmq } from "../../src/transports/rabbitmq/index.ts";
import { eventKey, Names } from "../../src/transports/rabbitmq/storage/names.ts";
import type { Broker } from "./broker.ts";
import { RabbitServer } from "./rabbitmq-server.ts";

/** `server` is for the tests that only RabbitMQ has. */
export function brokerOn(server: RabbitServer): Broker {
  const { url, port } = server;
  const list = async (...args: string[]) =>
    (await server.ctl(...args, "--no-table-headers")).split("\n").filter((line) => line !== "");
  const within = (namespace: string) => (line: string) => line.startsWith(`${new Names(namespace).events}/`);
  return {
    url,
    port,
    transport: (through = url) => rabbitmq(through),
    stop: (how) => server.stop(how),
    start: () => server.start(),
    dispose: () => server.dispose(),
    async inject(namespace, type, partition, body) {
      const { events } = new Names(namespace);
      await server.withChannel(async (channel) =>
        channel.publish(events, eventKey(partition, type), Buffer.from(body)),
      );
    },
    async census(namespace) {
      const [connections, consumers] = await Promise.all([
        list("list_connections", "name"),
        list("list_consumers", "queue_name"),
      ]);
      // A shared queue gets more consumers whenever its handlers could take more.
      return { connections: connections.length, consumers: withoutExtras(consumers.filter(within(namespace))).length };
    },
    async resources(namespace) {
      const queues = (await list("list_queues", "name", "type")).filter(within(namespace));
      return queues.filter((line) => line.endsWith("\tquorum")).map((line) => line.split("\t")[0] as string);
    },
    async deleteQueue(namespace, group) {
      const names = new Names(namespace);
      await server.withChannel(async (channel) => {
        for (const route of [3, undefined]) await channel.deleteQueue(names.ofGroup(group, route));
      });
    },
    async raiseAlarm() {
      await server.ctl("set_vm_memory_high_watermark", "0");
      return async () => void (await server.ctl("set_vm_memory_high_watermark", "0.4"));
    },
  };
}

function withoutExtras(queues: string[]) {
  return queues.filter((queue, index) => !queue.endsWith("/shared") || queues.indexOf(queue) === index);
}

export async function launchRabbit() {
  return brokerOn(await RabbitServer.launch());
}
