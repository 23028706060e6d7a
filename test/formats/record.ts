/**
 * Records the fixtures: `npx tsx test/formats/record.ts <folder>`. Those in fixtures/1 stand for data that users hold,
 * so they are never recorded again. A new format gets a folder of its own.
 */
import assert from "node:assert/strict";
import { mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import pg from "pg";
import { partitionOf } from "../../src/event/partition.ts";
import {
  type Bus,
  type BusOptions,
  type Context,
  createBus,
  defineEvent,
  PermanentError,
  type PublishOptions,
  RetryableError,
} from "../../src/index.ts";
import { latch, statsOf, until } from "../../src/testing/conformance/rig.ts";
import { postgresStore } from "../../src/transports/postgres/index.ts";
import { unreachable } from "../store/tap.ts";
import type { Broker } from "../support/broker.ts";
import { brokerOn as natsOn } from "../support/nats-broker.ts";
import { NatsServer } from "../support/nats-server.ts";
import { launchPostgres } from "../support/postgres-broker.ts";
import { brokerOn as rabbitOn } from "../support/rabbitmq-broker.ts";
import { RabbitServer } from "../support/rabbitmq-server.ts";
import * as set from "./data-set.ts";
import { dumpNats } from "./nats-dump.ts";
import { dumpPostgres } from "./postgres-dump.ts";
import { dumpRabbit } from "./rabbitmq-dump.ts";

// A dead letter keeps its error's stack, which would name the files of this machine.
Error.stackTraceLimit = 0;

const folder = process.argv[2];
assert(folder, "Name a folder for the fixtures.");

function publish(bus: Bus, sample: set.Sample, options: PublishOptions = {}, to?: string) {
  const { id, type, key, version, data, metadata } = sample;
  const event = defineEvent<unknown>(
    type,
    version === undefined ? {} : { key: () => key ?? "", version: () => version },
  );
  const all = { id, metadata, ...options };
  return to === undefined ? bus.publish(event, data, all) : bus.send(to, event, data, all);
}

/** Leaves what an application would that was stopped in mid-work. The last step starts the delays, so dump at once. */
async function fill(name: set.BrokerName, broker: Broker, pool: pg.Pool) {
  const namespace = set.namespaceOn(name);
  const busWith = (options: Partial<BusOptions> = {}) =>
    createBus({
      transport: broker.transport(),
      namespace,
      service: set.SERVICE,
      partitions: set.PARTITIONS,
      store: postgresStore(pool),
      hooks: { onError() {} },
      ...options,
    });
  const inTransaction = async (work: (tx: pg.PoolClient) => Promise<unknown>) => {
    const tx = await pool.connect();
    await tx.query("BEGIN");
    await work(tx);
    await tx.query("COMMIT").finally(() => tx.release());
  };
  const begun = new Set<string>();
  const failLoose = latch();
  const handle = async (_: unknown, { id, key }: Context) => {
    begun.add(id);
    if ([...set.dead, set.replayed].some((sample) => sample.id === id)) throw new PermanentError(`No stock for ${id}`);
    if (!set.retrying.some((sample) => sample.id === id)) return;
    if (key === undefined) await failLoose.opened;
    throw new RetryableError("Not yet", { delay: key === undefined ? set.DELAY : 600_000 });
  };

  const first = busWith();
  first.group("orders").on("order.*", handle);
  first.group("Audit.v2", { ordered: false }).on("refund:*", () => {});
  await first.setup();
  await publish(first, set.unheard);
  await first.stop();

  const bus = busWith();
  const orders = bus.group("orders").on("order.*", handle).on("refund:*", handle);
  const billing = bus.group("billing", { inbox: true }).on("payment.*", handle);
  await bus.start();
  const [a1, ...others] = set.settled as [set.Sample, ...set.Sample[]];
  const [a2, looseRetrying] = set.retrying as [set.Sample, set.Sample];
  assert.equal(partitionOf("a", set.PARTITIONS), partitionOf("b", set.PARTITIONS));
  for (const sample of [a1, a2, set.behindRetry, ...others, set.payments[0] as set.Sample]) await publish(bus, sample);
  let letters = 0;
  const buried = async () => {
    letters++;
    await until(async () => (await statsOf(bus, "orders")).dead === letters);
  };
  for (const sample of [set.replayed, ...set.dead]) await publish(bus, sample).then(buried);
  for (const body of set.unreadable) await broker.inject(namespace, "order.changed", 0, body).then(buried);
  await inTransaction((tx) => publish(bus, set.refused, { tx }, "returns"));
  await until(async () => (await bus.refused().list()).length === 1);
  await until(() => [...set.settled, a2].every(({ id }) => begun.has(id)) && begun.has("p1"));
  await billing.pause();

  // A group that pauses waits for its running handler, which fails only when the rest is stored.
  await publish(bus, looseRetrying);
  await until(() => begun.has(looseRetrying.id));
  const paused = orders.pause();
  await until(() => bus.health().groups[0]?.partitions.length === 0);
  assert.equal(await bus.deadLetters("orders").replay({ key: set.replayed.key }), 1);
  for (const sample of [...set.backlog, ...set.payments]) await publish(bus, sample);
  await publish(bus, set.sent, {}, "orders");
  await publish(bus, set.fallenDue, { delay: 16 });
  await sleep(1000);
  for (const sample of set.delayed) await publish(bus, sample, { delay: set.DELAY });
  failLoose.open();
  await paused;
  await bus.stop();

  const writer = busWith({ transport: unreachable(broker.transport()) });
  await inTransaction(async (tx) => {
    for (const sample of set.outbox) await publish(writer, sample, { tx });
    await publish(writer, set.outboxDelayed, { tx, delay: set.DELAY });
  });
  return writer;
}

const [postgres, nats, rabbit] = await Promise.all([
  launchPostgres(),
  NatsServer.launch("max_payload: 4096"),
  RabbitServer.launch(),
]);
const pool = new pg.Pool({ connectionString: postgres.url });
const write = (name: string, text: string) => writeFileSync(join(folder, name), text);
const json = (dump: unknown) => `${JSON.stringify(dump, null, 2)}\n`;
try {
  mkdirSync(folder, { recursive: true });
  const writers = [await fill("nats", natsOn(nats), pool)];
  write("nats.json", json(await dumpNats(nats.url)));
  writers.push(await fill("rabbitmq", rabbitOn(rabbit), pool));
  write("rabbitmq.json", json(await dumpRabbit(rabbit, `lanebus/${set.namespaceOn("rabbitmq")}/@wait/4096`)));
  writers.push(await fill("postgres", postgres, pool));
  await Promise.all(writers.map((writer) => writer.stop({ timeout: 0 })));
  write("postgres.sql", await dumpPostgres(postgres.url));
} finally {
  await pool.end();
  await Promise.all([postgres, nats, rabbit].map((server) => server.dispose()));
}
