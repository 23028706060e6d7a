import { expect } from "vitest";
import { range } from "../../src/testing/conformance/rig.ts";
import { NatsLog } from "../../src/transports/nats/log.ts";
import { resolveOptions } from "../../src/transports/nats/options.ts";
import { natsServerPath } from "../support/nats-server.ts";
import { describeWith } from "../support/requires.ts";
import { onOwnServer } from "./own-server.ts";

describeWith("nats-server", natsServerPath, "dead letters on NATS", () => {
  for (const others of [5, 1500]) {
    onOwnServer(
      `one outlasts the removal of its neighbours (beside ${others} of another group)`,
      {},
      async (_, { url }) => {
        const settings = { namespace: "n", service: "test", partitions: undefined, retention: undefined, report() {} };
        const log = await NatsLog.open(resolveOptions(url), settings);
        const [letters, otherLetters] = [log.deadLetters("g"), log.deadLetters("other")];
        const ids = async (after?: string) => (await letters.list(10, after)).map(({ id }) => id);
        try {
          for (const n of range(3)) await letters.add(`${n}`, "{}");
          await Promise.all(range(others).map((n) => otherLetters.add(`${n}`, "{}")));
          expect([await ids(), await ids("1")]).toEqual([
            ["1", "2", "3"],
            ["2", "3"],
          ]);
          for (const id of ["3", "1"]) await letters.take([id], async () => {});
          expect(await ids()).toEqual(["2"]);
          expect(await letters.take("all", async () => {})).toBe(1);
          expect(await otherLetters.list(others + 1, undefined)).toHaveLength(others);
        } finally {
          await log.close();
        }
      },
    );
  }
});
