import { readFileSync } from "node:fs";
import { describe, expect, it, type TestContext } from "vitest";
import { createBus, type LanebusError } from "../../src/index.ts";
import { range, until, untilDead, untilParked, untilSettled } from "../../src/testing/conformance/rig.ts";
import { fromUrl } from "../../src/url.ts";
import { NatsServer, natsServerPath } from "../support/nats-server.ts";
import { PostgresServer, postgresPath } from "../support/postgres-server.ts";
import { RabbitServer, rabbitServerPath } from "../support/rabbitmq-server.ts";
import { RedisServer, redisPath } from "../support/redis-server.ts";
import { describeWith } from "../support/requires.ts";
import { hasSqlite, SqliteFolder } from "../support/sqlite-folder.ts";
import { restoreNats } from "./nats-dump.ts";
import * as set from "./parked-set.ts";
import { restorePostgres } from "./postgres-dump.ts";
import { restoreRabbit } from "./rabbitmq-dump.ts";
import { restoreRedis } from "./redis-dump.ts";
import { expectRedisRestOpens } from "./redis-set.ts";
import { restoreSqlite } from "./sqlite-dump.ts";
import { expectRestOpens } from "./sqlite-set.ts";

const read = (name: string) => readFileSync(set.fixture(name), "utf8");
const stepsOf = (key: string, from: number, to: number) => range(to - from + 1, from).map((n) => set.stepOf(key, n));

async function expectOpensWhole(url: string) {
  const errors: LanebusError[] = [];
  const hooks = { onError: (error: LanebusError) => errors.push(error) };
  await using bus = createBus({ transport: fromUrl(url), namespace: set.NAMESPACE, hooks });
  const heard: Record<string, set.Step[]> = {};
  const retried: unknown[] = [];
  bus.group(set.GROUP).on(set.Changed, (step, { id, attempt }) => {
    heard[step.key] = [...(heard[step.key] ?? []), step];
    if (attempt > 1) retried.push([id, attempt]);
  });
  const letters = bus.deadLetters(set.GROUP);
  const listed = (await letters.list()).map(({ event, parked, behind }) => `${event.id}: ${parked} ${behind}`);
  expect(listed.sort()).toEqual(["alone 2: true 0", "größe 2: true 4", "parked 2: true 3"]);
  expect((await bus.stats()).groups).toMatchObject([{ dead: 3, parked: { keys: 5, events: 11 } }]);

  await bus.start();
  await untilParked(bus, set.GROUP, { keys: 3, events: 8 });
  const free = {
    replayed: stepsOf("replayed", 2, 5),
    dropped: stepsOf("dropped", 3, 4),
    spilled: stepsOf("spilled", 2, 13),
  };
  const untilHeard = (owed: typeof heard) =>
    until(
      () => Object.values(heard).flat().length >= Object.values(owed).flat().length,
      () => [heard, errors],
    );
  await untilHeard(free);
  expect(heard).toEqual(free);

  await bus.publish(set.Changed, set.stepOf("alone", 3));
  expect(await letters.drop({ key: "größe" })).toBe(1);
  expect(await letters.replay("all")).toBe(2);
  const all = {
    ...free,
    parked: stepsOf("parked", 2, 6),
    größe: stepsOf("größe", 3, 6),
    alone: stepsOf("alone", 2, 3),
  };
  await untilHeard(all);
  await untilParked(bus, set.GROUP, { keys: 0, events: 0 });
  await Promise.all([untilSettled(bus, set.GROUP), untilDead(bus, set.GROUP, 0)]);
  expect([heard, retried, errors]).toEqual([all, [["spilled 2", 2]], []]);
}

describe("the parked and spilled keys that format 2 stored open whole", () => {
  describeWith("postgres", postgresPath, "on PostgreSQL", () => {
    it("and run in order", async ({ onTestFinished }: TestContext) => {
      const server = await PostgresServer.launch();
      onTestFinished(() => server.dispose());
      await restorePostgres(server.url, read("postgres.sql"), "SELECT max(due_at) FROM lanebus.events");
      await expectOpensWhole(server.url);
    });
  });

  describeWith("better-sqlite3", hasSqlite, "on SQLite", () => {
    it("and run in order, as do its delays, claims and store", async () => {
      await using files = new SqliteFolder();
      restoreSqlite(files, read("sqlite.sql"));
      await Promise.all([expectOpensWhole(files.url), expectRestOpens(fromUrl(files.url))]);
    });
  });

  describeWith("redis-server", redisPath, "on Redis", () => {
    it("and run in order, as do its unkeyed and delayed events", async () => {
      await using server = await RedisServer.launch();
      await restoreRedis(server, JSON.parse(read("redis.json")));
      await Promise.all([expectOpensWhole(server.url), expectRedisRestOpens(server.url)]);
    });
  });

  describeWith("nats-server", natsServerPath, "on NATS", () => {
    it("and run in order", async ({ onTestFinished }: TestContext) => {
      const server = await NatsServer.launch();
      onTestFinished(() => server.dispose());
      await restoreNats(server.url, JSON.parse(read("nats.json")));
      await expectOpensWhole(server.url);
    });
  });

  describeWith("rabbitmq-server", rabbitServerPath, "on RabbitMQ", () => {
    it("and run in order", async ({ onTestFinished }: TestContext) => {
      const server = await RabbitServer.launch();
      onTestFinished(() => server.dispose());
      await restoreRabbit(server, JSON.parse(read("rabbitmq.json")));
      await expectOpensWhole(server.url);
    });
  });
});
