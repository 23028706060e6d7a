import { expect } from "vitest";
import type { Bus } from "../../src/index.ts";
import { History } from "../../src/testing/conformance/history.ts";
import { Keyed, keysNamed, publishSteps, statsOf, untilSettled } from "../../src/testing/conformance/rig.ts";
import { withClient } from "../support/nats-broker.ts";
import { natsServerPath } from "../support/nats-server.ts";
import { describeWith } from "../support/requires.ts";
import { onOwnServer } from "./own-server.ts";

describeWith("nats-server", natsServerPath, "a reader that starts far behind", () => {
  onOwnServer(
    "marks its partition on a server that would miscount, and no group sees that",
    {},
    async (stage, server) => {
      const history = new History();
      const keys = keysNamed(100);
      const define = (bus: Bus) => bus.group("g").on("*", (step) => history.run(step as never));
      const publisher = stage.bus();
      define(publisher);
      await publisher.setup();
      await publishSteps(publisher, keys, 15, Keyed);
      await stage.instance(define);
      await untilSettled(publisher, "g");

      const filter = { subjects_filter: `lanebus.${stage.namespace}.events.*._40mark.*` };
      const { state } = await withClient(server.url, (jsm) =>
        jsm.streams.info(`LANEBUS_EVENTS_${stage.namespace}`, filter),
      );
      const { version } = await server.monitor<{ version: string }>("varz");
      const miscounts = version.localeCompare("2.9.15", "en", { numeric: true }) < 0;
      expect(Object.keys(state.subjects ?? {})).toHaveLength(miscounts ? 16 : 0);
      history.assertExact(keys, 15);
      expect([history.count, (await statsOf(publisher, "g")).dead, stage.errors]).toEqual([1500, 0, []]);
    },
  );
});
