import { afterAll, beforeAll } from "vitest";
import { rabbitmq } from "../../src/transports/rabbitmq/index.ts";
import { Names } from "../../src/transports/rabbitmq/storage/names.ts";
import { itLeavesNothing } from "../scenarios/deletion.ts";
import { itConforms } from "../support/conformance.ts";
import { RabbitServer, rabbitServerPath } from "../support/rabbitmq-server.ts";
import { describeWith } from "../support/requires.ts";

describeWith("rabbitmq-server", rabbitServerPath, "conformance on RabbitMQ", () => {
  let server: RabbitServer;
  beforeAll(async () => {
    server = await RabbitServer.launch();
  });
  afterAll(() => server.dispose());

  itConforms(() => rabbitmq(server.url), { retains: false });
  itLeavesNothing(
    () => server.url,
    async () => {
      const lists = await Promise.all(["list_exchanges", "list_queues"].map((list) => server.ctl(list, "name")));
      return lists.join("\n").match(/^lanebus.*/gm) ?? [];
    },
    (namespace) =>
      server.withChannel(async (channel) => {
        const names = new Names(namespace);
        for (const exchange of [names.own("whole"), names.control]) await channel.deleteExchange(exchange);
      }),
  );
});
