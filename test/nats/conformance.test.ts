import { afterAll, beforeAll, expect, it } from "vitest";
import { Rig } from "../../src/testing/conformance/rig.ts";
import { nats } from "../../src/transports/nats/index.ts";
import { Names } from "../../src/transports/nats/storage/names.ts";
import { itLeavesNothing } from "../scenarios/deletion.ts";
import { itConforms } from "../support/conformance.ts";
import { withClient } from "../support/nats-broker.ts";
import { NatsServer, natsServerPath } from "../support/nats-server.ts";
import { describeWith } from "../support/requires.ts";

describeWith("nats-server", natsServerPath, "conformance on NATS", () => {
  let server: NatsServer;
  beforeAll(async () => {
    server = await NatsServer.launch();
  });
  afterAll(() => server.dispose());

  itConforms(() => nats(server.url), { retains: true });
  itLeavesNothing(
    () => server.url,
    () => withClient(server.url, (jsm) => jsm.streams.names().next()),
    (namespace) => withClient(server.url, (jsm) => jsm.streams.delete(new Names(namespace).stream("events"))),
  );

  it("deleteNamespace takes its consumers off an external stream, and leaves the stream", async () => {
    await using rig = new Rig(nats(server.url));
    await withClient(server.url, async (jsm) => {
      await jsm.streams.add({ name: "orders", subjects: ["orders.>"] });
      await jsm.jetstream().publish("orders.paid", "{}");
      const bus = await rig.instance((bus) => {
        bus.group("plain", { external: "orders.>" }).on("*", () => {});
        bus.group("keyed", { external: "orders.>", key: () => "k" }).on("*", () => {});
      });
      const durables = async () =>
        (await jsm.consumers.list("orders").next()).filter(({ config }) => config.durable_name);
      expect(await durables()).toHaveLength(2);
      await bus.deleteNamespace();
      expect([await durables(), (await jsm.streams.info("orders")).state.messages]).toEqual([[], 1]);
      await jsm.streams.delete("orders");
    });
  });
});
