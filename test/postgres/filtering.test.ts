import { afterAll, beforeAll, expect, it } from "vitest";
import type { QueueReader } from "../../src/port/driver.ts";
import { until } from "../../src/testing/conformance/rig.ts";
import { openDriver } from "../../src/transports/postgres/driver.ts";
import { resolveOptions } from "../../src/transports/postgres/options.ts";
import { appendMix, driverOn, Follower, INTEREST, ROOMY } from "../scenarios/filtering.ts";
import { PostgresServer, postgresPath } from "../support/postgres-server.ts";
import { describeWith } from "../support/requires.ts";

describeWith("postgres", postgresPath, "a reader with an interest, on PostgreSQL", () => {
  let server: PostgresServer;
  beforeAll(async () => {
    server = await PostgresServer.launch();
  });
  afterAll(() => server.dispose());

  it.each([
    { limit: "no limit", every: 7, with: ROOMY },
    { limit: "a limit on events", every: 101, with: { ...ROOMY, events: 3 } },
    { limit: "a limit on bytes", every: 101, with: { ...ROOMY, bytes: 50 } },
    { limit: "more between two events than one query looks at", every: 2500, with: ROOMY },
  ])("is sent only that, and passes the rest, with $limit", async ({ every, with: limit }) => {
    const { driver } = await driverOn((settings) => openDriver(resolveOptions(server.url), settings));
    const [heard] = await appendMix(driver, 6000, 1, every);
    const [, head] = await driver.heads(2);
    const follower = await Follower.open(driver, 0);
    expect(await follower.readUntil(({ position }) => position === head, limit)).toEqual(heard);
  });

  it.each([
    { record: "as it was", every: 7, limit: { ...ROOMY, bytes: 500 } },
    { record: "as it was", every: 2500, limit: ROOMY },
    { record: "changed", every: 7, limit: ROOMY },
  ])(
    "claims from a queue by it only if the record is as it was: $record, one in $every",
    async ({ record, every, limit }) => {
      const { driver } = await driverOn((settings) => openDriver(resolveOptions(server.url), settings));
      const revision = (await driver.stateStore.put("key", "old", undefined)) as number;
      if (record === "changed") await driver.stateStore.put("key", "new", { value: "old", revision });
      const heard = (await appendMix(driver, 5000, 1, every)).flat();
      await appendMix(driver, 3000, 1, Infinity);
      const queue = driver.queue("g", 2);
      await queue.create([0, 0]);
      const stop = new AbortController();
      const reader = (await queue.open({ draining: stop.signal, lost: new AbortController().signal })) as QueueReader;
      const sent: string[] = [];
      const reading = (async () => {
        while (!stop.signal.aborted) {
          for (const entry of await reader.read(limit, { ...INTEREST, record: { key: "key", revision } })) {
            sent.push(entry.body.toString());
            reader.ack(entry);
          }
        }
      })();
      const [, head] = await driver.heads(2);
      await until(async () => (await queue.progress())?.floors[1] === head);
      stop.abort();
      await reading.then(() => reader.close());
      const notForOthers = await (await driver.counts()).entries(1, 0, (_, to) => to !== "h");
      if (record === "changed") expect(new Set(sent).size).toBe(notForOthers);
      else expect(sent).toEqual(heard);
    },
  );
});
