/** Handlers that each insert a row once, against a loop by hand that keeps the same promise on the same pool. */
import { randomUUID } from "node:crypto";
import pg from "pg";
import {
  createBus,
  defineEvent,
  type Group,
  type HandlerTransaction,
  type InTransaction,
  type Transport,
} from "../dist/index.js";
import { postgresStore } from "../dist/transports/postgres/index.js";
import { PostgresServer } from "../test/support/postgres-server.ts";
import { TcpProxy } from "../test/support/proxy.ts";
import type { Payload } from "./contender.ts";
import { perSecond, timed } from "./figures.ts";
import { checked, publishAll, traffic } from "./traffic.ts";
import type { Run } from "./workload.ts";

const EVENTS = 16_000;
const WARM_UP_EVENTS = 3000;
const DISTANT_EVENTS = 4000;
const KEYS = 1000;
/** All of a default pool. */
const LOOPS = 10;
/** The inbox's part of one. */
const HANDLERS = 8;

const TABLES = "CREATE TABLE seen (id text PRIMARY KEY); CREATE TABLE notes (key text, version integer, body text)";

const Noted = defineEvent<Payload>("bench.noted", { key: ({ key }) => key });

const save = (tx: HandlerTransaction, { key, version, text }: Payload) =>
  tx.query("INSERT INTO notes VALUES ($1, $2, $3)", [key, version, text]);

/** It has no broker to read or ack, and keeps no order. */
function byHand(pool: pg.Pool, count: number) {
  const payloads = traffic(count, KEYS);
  const loop = async () => {
    for (const payload of payloads) {
      const tx = await pool.connect();
      await tx.query("BEGIN");
      const { rowCount } = await tx.query("INSERT INTO seen VALUES ($1) ON CONFLICT DO NOTHING", [randomUUID()]);
      if (rowCount) await save(tx, payload);
      await tx.query("COMMIT");
      tx.release();
    }
  };
  return timed(() => Promise.all(Array.from({ length: LOOPS }, loop)));
}

/** The inbox's own transactions, with no broker and no engine around them: the most that it could reach. */
async function storeAlone(pool: pg.Pool, namespace: string, count: number) {
  const { inbox } = postgresStore(pool).session(namespace, false);
  const owner = await inbox.enter("alone", undefined);
  const payloads = traffic(count, KEYS);
  const loop = async () => {
    for (const payload of payloads) {
      const transaction = await inbox.begin(owner, undefined);
      await transaction.record([{ source: "bench", type: Noted.type, id: randomUUID() }]);
      await save(transaction.tx as HandlerTransaction, payload);
      await transaction.commit();
    }
  };
  return timed(() => Promise.all(Array.from({ length: HANDLERS }, loop)));
}

const oneByOne = (group: Group<InTransaction>) => group.on(Noted, (payload, { tx }) => save(tx, payload));

const inBatches = (group: Group<InTransaction>) =>
  group.onBatch(Noted, async (payloads, { tx }) => {
    for (const payload of payloads) await save(tx, payload);
  });

async function throughInbox(pool: pg.Pool, transport: Transport, namespace: string, count: number, listen = oneByOne) {
  const { handle, done } = checked(count, true);
  // The hook runs after the commit.
  const hooks = { onAck: ({ data }: { data: unknown }) => void handle(data as Payload) };
  const bus = createBus({ transport, namespace, store: postgresStore(pool), hooks });
  listen(bus.group("bench", { inbox: true }));
  await bus.setup();
  await publishAll({ publish: (payload) => bus.publish(Noted, payload) }, traffic(count, KEYS));
  const ms = await timed(() => Promise.all([bus.start(), done]));
  await bus.stop();
  return ms;
}

/** The loop and the inbox with a millisecond each way to the database, so that round trips count more than processor time. */
async function atADistance(database: PostgresServer, transport: Transport, namespace: string) {
  const proxy = await TcpProxy.to(database);
  const pool = new pg.Pool({ connectionString: proxy.url });
  try {
    await byHand(pool, LOOPS);
    proxy.latency = 1;
    const before = await byHand(pool, DISTANT_EVENTS / 2);
    const inbox = await throughInbox(pool, transport, namespace, DISTANT_EVENTS);
    const hand = before + (await byHand(pool, DISTANT_EVENTS / 2));
    return [hand, inbox].map((ms) => perSecond(DISTANT_EVENTS, ms));
  } finally {
    await pool.end();
    await proxy[Symbol.asyncDispose]();
  }
}

export async function measureInbox({ contender, url, name }: Run) {
  const transport = contender.transport?.(url) as Transport;
  const database = await PostgresServer.launch(process.env.POSTGRESQL_CONF);
  const pool = new pg.Pool({ connectionString: database.url });
  try {
    await pool.query(TABLES);
    await byHand(pool, WARM_UP_EVENTS);
    await throughInbox(pool, transport, `${name}w`, WARM_UP_EVENTS);
    // Half before and half after, so that a drift of the machine's speed favours neither.
    const before = await byHand(pool, EVENTS / 2);
    const inbox = await throughInbox(pool, transport, name, EVENTS);
    const alone = await storeAlone(pool, name, EVENTS / 2);
    const batched = await throughInbox(pool, transport, `${name}b`, EVENTS, inBatches);
    const hand = before + (await byHand(pool, EVENTS / 2));
    const distant = await atADistance(database, transport, `${name}d`);
    const saved = Number((await pool.query("SELECT count(*) FROM notes")).rows[0].count);
    if (saved !== 2 * (WARM_UP_EVENTS + DISTANT_EVENTS) + LOOPS + 3.5 * EVENTS)
      throw new Error(`${saved} rows were saved`);
    const parts = [perSecond(EVENTS, hand), perSecond(EVENTS / 2, alone), perSecond(EVENTS, batched)];
    return { value: perSecond(EVENTS, inbox), parts: [...parts, ...distant] };
  } finally {
    await pool.end();
    await database.dispose();
  }
}
