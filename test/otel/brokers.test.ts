import pg from "pg";
import { expect, it } from "vitest";
import { PermanentError } from "../../src/index.ts";
import { range, until } from "../../src/testing/conformance/rig.ts";
import { eventStore } from "../../src/transports/eventstore/index.ts";
import { nats } from "../../src/transports/nats/index.ts";
import { postgres } from "../../src/transports/postgres/index.ts";
import { rabbitmq } from "../../src/transports/rabbitmq/index.ts";
import { fromUrl } from "../../src/url.ts";
import { Scene } from "../eventstore/scene.ts";
import { sdk } from "./sdk.ts";

// A transport connects to nothing until a bus opens it.
it.each([
  ["nats://user:secret@a.invalid,nats://b.invalid", "a.invalid", 4222],
  ["tls://[::1]:4443", "::1", 4443],
  ["nats://[::1]", "::1", 4222],
  ["amqps://user:secret@mq.invalid/shop", "mq.invalid", 5671],
  ["postgres://user:secret@db.invalid:6432/app", "db.invalid", 6432],
  ["postgres://user@/app?host=/no/such/socket", "/no/such/socket", 5432],
  ["https://user:secret@es.invalid/prefix", "es.invalid", 443],
])("finds the server in %s", (url, address, port) => {
  const create = { n: nats, t: nats, a: rabbitmq, p: postgres, h: eventStore }[url.charAt(0)];
  expect([create?.(url).server, fromUrl(url).server]).toEqual(Array(2).fill({ address, port }));
});

it("takes no part of a login for the server", () => {
  expect(fromUrl("amqp://user:12/34@mq.invalid").server).toBeUndefined();
});

it("finds the server of a pool", () => {
  const pools = [{ host: "db.invalid", port: 1 }, { connectionString: "postgres://db.invalid:1" }];
  for (const config of pools)
    expect(postgres({ pool: new pg.Pool(config) }).server).toEqual({ address: "db.invalid", port: 1 });
});

it.each(["on", "onBatch"] as const)("labels an external group's types only if a handler names them: %s", async (on) => {
  const { middleware, spans, points } = sdk();
  await using scene = await Scene.set();
  const types = ["opened", ...range(5).map((id) => `order.${id}`)];
  await scene.writer.append(
    scene.stream,
    types.map((eventType) => ({ eventType, data: {} })),
  );
  const fail = () => Promise.reject(new PermanentError("no"));
  const bus = scene.rig.bus({ middleware });
  const group = bus.group("g", { external: scene.stream, from: "beginning" });
  for (const pattern of ["opened", "order.*"]) {
    if (on === "on") group.on(pattern, fail);
    else group.onBatch(pattern, fail, { size: 1 });
  }
  await bus.start();
  await until(() => bus.health().groups[0]?.dead === types.length);

  const counters = ["messaging.client.consumed.messages", "lanebus.dead_letters"];
  for (const metric of [...counters, "messaging.process.duration", "lanebus.lag"]) {
    const labels = (await points(metric)).map(({ attributes }) =>
      ["messaging.destination.name", "messaging.destination.template", "server.port"].map((name) => attributes[name]),
    );
    expect(labels, metric).toEqual([
      ["opened", undefined, scene.port],
      [undefined, scene.stream, scene.port],
    ]);
  }
  expect(new Set(spans().map(({ name }) => name))).toEqual(new Set(["process opened", `process ${scene.stream}`]));
  expect(spans().map(({ attributes }) => attributes["messaging.destination.name"])).toEqual(types);
});
