import { readFileSync } from "node:fs";
import pg from "pg";
import { expect, it, type TestContext } from "vitest";
import { type Context, createBus, defineEvent, type LanebusError } from "../../src/index.ts";
import { statsOf, until, untilSettled } from "../../src/testing/conformance/rig.ts";
import { postgresStore } from "../../src/transports/postgres/index.ts";
import { fromUrl } from "../../src/url.ts";
import { usePostgres } from "../store/desk.ts";
import { NatsServer, natsServerPath } from "../support/nats-server.ts";
import { type PostgresServer, postgresPath } from "../support/postgres-server.ts";
import { RabbitServer, rabbitServerPath } from "../support/rabbitmq-server.ts";
import { describeWith } from "../support/requires.ts";
import * as set from "./data-set.ts";
import { restoreNats } from "./nats-dump.ts";
import { restorePostgres } from "./postgres-dump.ts";
import { restoreRabbit } from "./rabbitmq-dump.ts";

const read = (name: string) => readFileSync(set.fixture(name), "utf8");
const byId = <T extends { id: string }>(events: T[]) => events.toSorted((a, b) => a.id.localeCompare(b.id));

/** With no `url`, the store's database is the broker. */
async function expectOpensWhole(name: set.BrokerName, server: PostgresServer, url?: string) {
  const database = await server.createDatabase();
  await restorePostgres(database, read("postgres.sql"), "SELECT max(due_at) FROM lanebus.outbox WHERE NOT delayed");
  const pool = new pg.Pool({ connectionString: database });
  await using _ = { [Symbol.asyncDispose]: () => pool.end() };
  const errors: LanebusError[] = [];
  await using bus = createBus({
    transport: fromUrl(url ?? database),
    namespace: set.namespaceOn(name),
    store: postgresStore(pool),
    hooks: { onError: (error) => errors.push(error) },
  });
  const heard = { orders: [], billing: [], audit: [], returns: [] } as Record<string, set.Sample[]>;
  const attempts = new Map<string, number>();
  const into = (group: string) => (data: unknown, ctx: Context) => {
    const { id, type, key, version, metadata } = ctx;
    heard[group]?.push({ id, type, key, version, data, metadata });
    if (ctx.attempt > 1) attempts.set(id, ctx.attempt);
    expect([ctx.source, ctx.correlationId, ctx.time]).toEqual([set.SERVICE, id, expect.stringMatching(/^\d{4}-.*Z$/)]);
  };
  bus.group("orders").on("order.*", into("orders")).on("refund:*", into("orders"));
  bus.group("billing", { inbox: true }).on("payment.*", into("billing"));
  bus.group("Audit.v2", { ordered: false }).on("refund:*", into("audit"));
  bus.group("returns").on("order.*", into("returns"), { bind: false });

  const { groups } = await bus.stats();
  expect(groups.map(({ name }) => name).sort()).toEqual(["Audit.v2", "billing", "orders"]);
  const letters = await bus.deadLetters("orders").list();
  expect(letters.map(({ body, ...letter }) => ({ ...letter, body: Buffer.from(body).toString("hex") }))).toMatchObject([
    ...set.dead.map((event) => {
      const error = { name: "PermanentError", message: `No stock for ${event.id}` };
      return { event, reason: "failed", attempts: 1, error };
    }),
    ...set.unreadable.map((body) => ({
      body: body.toString("hex"),
      reason: "unreadable",
      error: { code: "UNREADABLE" },
    })),
  ]);
  for (const { failedAt } of letters) expect(Date.parse(failedAt)).toBeGreaterThan(0);
  expect(await bus.refused().list()).toMatchObject([
    { event: set.refused, group: "returns", error: { code: "UNKNOWN_GROUP" } },
  ]);

  await bus.start();
  expect(await bus.deadLetters("orders").replay("all")).toBe(4);
  expect(await bus.refused().replay("all")).toBe(1);
  const fresh = { ...set.behindRetry, id: "a5", version: 5 };
  const Changed = defineEvent<unknown>(fresh.type, { key: () => "a", version: () => 5 });
  await using publisher = createBus({
    transport: fromUrl(url ?? database),
    namespace: set.namespaceOn(name),
    service: set.SERVICE,
  });
  await publisher.publish(Changed, fresh.data, { id: fresh.id, metadata: fresh.metadata });

  const owed = {
    orders: [
      ...[...set.retrying, set.behindRetry, ...set.backlog, set.sent, set.replayed, ...set.dead, fresh],
      ...[set.fallenDue, ...set.delayed, ...set.outbox, set.outboxDelayed],
    ],
    billing: set.payments.slice(1),
    audit: [set.unheard, ...set.backlog.filter(({ type }) => type === "refund:issued")],
    returns: [set.refused],
  };
  await until(
    () => Object.entries(owed).every(([group, events]) => Number(heard[group]?.length) >= events.length),
    () => [Object.values(heard).map((events) => events.map(({ id }) => id)), errors],
  );
  for (const group of ["orders", "billing", "Audit.v2", "returns"]) await untilSettled(bus, group);
  for (const [group, events] of Object.entries(owed)) expect(byId(heard[group] ?? []), group).toEqual(byId(events));
  const versionsOf = (key: string) => heard.orders?.filter((event) => event.key === key).map(({ version }) => version);
  expect(["a", "b", "größe"].map((key) => versionsOf(key)?.join(" "))).toEqual(["2 3 4 5", "3 4 5", "1 2"]);
  // RabbitMQ has nowhere to store the attempts of an event that is retried in place.
  expect(Object.fromEntries(attempts)).toEqual({ "loose-retrying": 2, ...(name !== "rabbitmq" && { a2: 2 }) });

  await until(async () => (await statsOf(bus, "orders")).dead === 2);
  const unread = (await bus.deadLetters("orders").list()).map(({ body }) => Buffer.from(body));
  expect(unread.sort((a, b) => a.length - b.length)).toEqual(set.unreadable);
  expect(errors.map(({ code }) => code)).toEqual(["UNREADABLE", "UNREADABLE"]);
  expect(bus.health().groups[0]?.partitions).toHaveLength(set.PARTITIONS);
  await until(async () => (await bus.stats()).outbox?.depth === 0);
}

describeWith(
  "postgres, nats-server and rabbitmq-server",
  postgresPath && natsServerPath && rabbitServerPath,
  "what format 1 stored opens whole",
  () => {
    const db = usePostgres();

    it.concurrent("on PostgreSQL", () => expectOpensWhole("postgres", db.server));

    it.concurrent("on NATS", async ({ onTestFinished }: TestContext) => {
      const server = await NatsServer.launch();
      onTestFinished(() => server.dispose());
      await restoreNats(server.url, JSON.parse(read("nats.json")));
      await expectOpensWhole("nats", db.server, server.url);
    });

    it.concurrent("on RabbitMQ", async ({ onTestFinished }: TestContext) => {
      const server = await RabbitServer.launch();
      onTestFinished(() => server.dispose());
      await restoreRabbit(server, JSON.parse(read("rabbitmq.json")));
      await expectOpensWhole("rabbitmq", db.server, server.url);
    });
  },
);
