import { expect, it } from "vitest";
import { createBus, defineEvent } from "../../src/index.ts";
import { keysNamed, publishSteps, range, statsOf, until } from "../../src/testing/conformance/rig.ts";
import { fromUrl } from "../../src/url.ts";
import { NatsServer, natsServerPath } from "../support/nats-server.ts";
import { PostgresServer, postgresPath } from "../support/postgres-server.ts";
import { describeWith } from "../support/requires.ts";
import type { Step } from "./instance.ts";
import { describeRelease, Instance, urlOf } from "./released.ts";

const namespace = "bindings";

async function bindUnderAReader(released: string, broker: string) {
  const handled: Step[] = [];
  await using bus = createBus({ transport: fromUrl(broker), namespace, partitions: 4 });
  // It alone has a handler for every binding, so it keeps the partitions.
  bus
    .group("g")
    .on(defineEvent("other"), () => {})
    .on("stepped", (step) => handled.push(step as Step), { bind: false });
  await bus.start();
  // With this much that it does not hear, it has the broker filter.
  await publishSteps(bus, keysNamed(1000), 1);

  await using old = new Instance({ name: "old", root: released, broker, namespace });
  await old.until(() => old.said("published").some(({ key, n }) => key && n === 3));
  old.tell("quiet");
  await old.until(() => old.said("quiet").length > 0);
  await until(async () => (await statsOf(bus, "g")).backlog === 0);

  const keyed = old.said("published").filter(({ key }) => key !== null);
  for (const key of new Set(keyed.map((step) => step.key))) {
    const count = keyed.filter((step) => step.key === key).length;
    expect(handled.filter((step) => step.key === key).map(({ n }) => n)).toEqual(range(count, 1));
  }
}

describeRelease("a binding that the released version adds while this one reads", (released) => {
  const title = "is collected from its first event";

  describeWith("nats-server", natsServerPath, "on NATS", () => {
    it(title, async () => bindUnderAReader(released(), await urlOf(NatsServer.launch())));
  });

  describeWith("postgres", postgresPath, "on PostgreSQL", () => {
    it(title, async () => bindUnderAReader(released(), await urlOf(PostgresServer.launch())));
  });
});
