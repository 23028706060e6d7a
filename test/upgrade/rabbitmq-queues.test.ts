import { join } from "node:path";
import { expect } from "vitest";
import type * as Lanebus from "../../src/index.ts";
import { Keyed, Loose, until } from "../../src/testing/conformance/rig.ts";
import type * as Rabbit from "../../src/transports/rabbitmq/index.ts";
import type { Stage } from "../scenarios/stage.ts";
import { rabbitServerPath } from "../support/rabbitmq-server.ts";
import { scenariosOnRabbit } from "../support/rabbitmq-stage.ts";
import { describeWith } from "../support/requires.ts";
import { describeRelease } from "./released.ts";

// A start that adds a pattern declares the group's queues again, and RabbitMQ 4.3 then compares their arguments.
describeRelease("the queues of one version, declared again by the other", (released) => {
  describeWith("rabbitmq-server", rabbitServerPath, "on RabbitMQ", () => {
    const { scenario, server } = scenariosOnRabbit();

    async function releasedBus(stage: Stage) {
      const { createBus }: typeof Lanebus = await import(join(released(), "src/index.ts"));
      const { rabbitmq }: typeof Rabbit = await import(join(released(), "src/transports/rabbitmq/index.ts"));
      return stage.keep(createBus({ transport: rabbitmq(server().url), namespace: stage.namespace, partitions: 2 }));
    }

    /** The first creates a group, the second adds a pattern to it, and both use a delay level. */
    async function expectShared(stage: Stage, first: Lanebus.Bus, second: Lanebus.Bus) {
      const seen: number[] = [];
      first.group("g").on(Keyed.type, () => {});
      await first.setup();
      second.group("g").on("step.*", (step) => seen.push((step as { n: number }).n));
      await second.start();
      for (const [n, bus] of [first, second].entries()) await bus.publish(Loose, { key: "", n }, { delay: 16 });
      await until(() => seen.length === 2);
      expect([seen, stage.errors]).toEqual([[0, 1], []]);
    }

    scenario("the release takes up a group that this code added to its namespace", async (stage) => {
      await (await releasedBus(stage)).start();
      await expectShared(stage, stage.bus(), await releasedBus(stage));
    });

    scenario("the release runs a group of this code's namespace, with the patterns that it has", async (stage) => {
      const seen: number[] = [];
      const [first, second] = [stage.bus({ partitions: 2 }), await releasedBus(stage)];
      for (const bus of [first, second]) bus.group("g").on(Keyed.type, (step) => seen.push((step as { n: number }).n));
      await first.setup();
      await second.start();
      await first.publish(Keyed, { key: "k", n: 1 });
      await until(() => seen.length === 1);
      expect([second.health().problems, stage.errors]).toEqual([[], []]);
    });

    scenario("this code takes up a group that the release added to its namespace", async (stage) => {
      await stage.bus({ partitions: 2 }).start();
      await expectShared(stage, await releasedBus(stage), stage.bus());
    });
  });
});
