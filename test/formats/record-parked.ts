/** Records the fixtures of format 2: `npx tsx test/formats/record-parked.ts <folder>`. See `record.ts`. */
import assert from "node:assert/strict";
import { mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { Prefetch } from "../../src/consume/schedule/prefetch.ts";
import { createBus, PermanentError, RetryableError } from "../../src/index.ts";
import { range, until, untilParked } from "../../src/testing/conformance/rig.ts";
import { fromUrl } from "../../src/url.ts";
import { NatsServer } from "../support/nats-server.ts";
import { PostgresServer } from "../support/postgres-server.ts";
import { RabbitServer } from "../support/rabbitmq-server.ts";
import { RedisServer } from "../support/redis-server.ts";
import { SqliteFolder } from "../support/sqlite-folder.ts";
import { dumpNats } from "./nats-dump.ts";
import * as set from "./parked-set.ts";
import { dumpPostgres } from "./postgres-dump.ts";
import { dumpRabbit } from "./rabbitmq-dump.ts";
import { dumpRedis } from "./redis-dump.ts";
import { fillRedisRest } from "./redis-set.ts";
import { dumpSqlite } from "./sqlite-dump.ts";
import { fillRest } from "./sqlite-set.ts";

// A dead letter keeps its error's stack, which would name the files of this machine.
Error.stackTraceLimit = 0;

// It would take thousands of events to fill a real window, and its size is not stored.
const { next } = Prefetch.prototype;
Prefetch.prototype.next = function (...args) {
  Object.assign(this.route.window, { events: 8 });
  return next.apply(this, args);
};

const folder = process.argv[2];
assert(folder, "Name a folder for the fixtures.");

async function fill(url: string) {
  const options = { namespace: set.NAMESPACE, service: "checkout", partitions: 1, hooks: { onError() {} } };
  await using operator = createBus({ transport: fromUrl(url), ...options });
  await using bus = createBus({ transport: fromUrl(url), ...options });
  const publish = (key: string, n: number) => operator.publish(set.Changed, set.stepOf(key, n), { id: `${key} ${n}` });
  let hasPassed = false;
  bus.group(set.GROUP).on(set.Changed, ({ key, n }) => {
    hasPassed ||= key === "passing";
    if (n !== set.FAILING) return;
    throw key === "spilled" ? new RetryableError("Not yet", { delay: 600_000 }) : new PermanentError("No stock");
  });
  await bus.setup();
  for (const [key, count] of Object.entries(set.COUNTS)) for (const n of range(count, 1)) await publish(key, n);
  // It runs only once the window has been spilled.
  await publish("passing", 1);
  await bus.start();
  await until(() => hasPassed);
  await untilParked(operator, set.GROUP, { keys: 5, events: 11 });
  await bus.stop();

  assert.equal(await operator.deadLetters(set.GROUP).replay({ key: "replayed" }), 1);
  assert.equal(await operator.deadLetters(set.GROUP).drop({ key: "dropped" }), 1);
  for (const [key, count] of Object.entries(set.COUNTS))
    if (set.WITH_BACKLOG.includes(key)) await publish(key, count + 1);
}

const [postgres, nats, rabbit] = await Promise.all([
  PostgresServer.launch(),
  NatsServer.launch("max_payload: 4096"),
  RabbitServer.launch(),
]);
const write = (name: string, text: string) => writeFileSync(join(folder, name), text);
const json = (dump: unknown) => `${JSON.stringify(dump, null, 2)}\n`;
try {
  mkdirSync(folder, { recursive: true });
  for (const { url } of [postgres, nats, rabbit]) await fill(url);
  await using files = new SqliteFolder();
  await fill(files.url);
  await fillRest(files.path);
  write("sqlite.sql", dumpSqlite(files));
  await using redis = await RedisServer.launch();
  await fill(redis.url);
  await fillRedisRest(redis.url);
  write("redis.json", await dumpRedis(redis));
  write("postgres.sql", await dumpPostgres(postgres.url));
  write("nats.json", json(await dumpNats(nats.url)));
  write("rabbitmq.json", json(await dumpRabbit(rabbit)));
} finally {
  await Promise.all([postgres, nats, rabbit].map((server) => server.dispose()));
}
