import { expect } from "vitest";
import type { DeadLetterTable } from "../../src/port/driver.ts";
import type { LetterQuery } from "../../src/port/transport.ts";
import { range } from "../../src/testing/conformance/rig.ts";
import { NatsLog } from "../../src/transports/nats/driver.ts";
import { resolveOptions } from "../../src/transports/nats/options.ts";
import { natsServerPath } from "../support/nats-server.ts";
import { describeWith } from "../support/requires.ts";
import { onOwnServer } from "./own-server.ts";

async function read(table: DeadLetterTable, range: LetterQuery = {}) {
  const found = [];
  for await (const letter of table.scan(range)) found.push(letter);
  return found;
}

describeWith("nats-server", natsServerPath, "dead letters on NATS", () => {
  for (const others of [5, 1500]) {
    onOwnServer(
      `one outlasts the removal of its neighbours (beside ${others} of another group)`,
      {},
      async (_, { url }) => {
        const settings = { namespace: "n", service: "test", partitions: undefined, retention: undefined, report() {} };
        const log = await NatsLog.open(resolveOptions(url), settings);
        const [letters, otherLetters] = [log.deadLetters("g"), log.deadLetters("other")];
        const ids = async (after?: string) => (await read(letters, { after })).map(({ id }) => id);
        try {
          for (const n of range(3)) await letters.add(`${n}`, "{}");
          await Promise.all(range(others).map((n) => otherLetters.add(`${n}`, "{}")));
          expect([await ids(), await ids("1")]).toEqual([
            ["1", "2", "3"],
            ["2", "3"],
          ]);
          for (const id of ["3", "1"]) await letters.remove(await read(letters, { ids: [id] }));
          expect(await ids()).toEqual(["2"]);
          expect(await letters.remove(await read(letters))).toBe(1);
          expect(await read(otherLetters)).toHaveLength(others);
        } finally {
          await log.close();
        }
      },
    );
  }

  onOwnServer("later ones are found once the storage block of the first is gone", {}, async (_, { url }) => {
    const settings = { namespace: "n", service: "test", partitions: undefined, retention: undefined, report() {} };
    const log = await NatsLog.open(resolveOptions(url), settings);
    const letters = log.deadLetters("g");
    try {
      for (const _ of range(12)) await letters.add("x".repeat(1_000_000), "{}");
      await letters.remove((await read(letters)).slice(0, -1));
      expect((await read(letters)).map(({ id }) => id)).toEqual(["12"]);
      expect(await letters.snapshot()).toMatchObject({ count: 1 });
    } finally {
      await log.close();
    }
  });
});
