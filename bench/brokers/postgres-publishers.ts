/**
 * Many publishers that each await one event at a time, so that every event takes the namespace's lock and a commit.
 * After a build: npx tsx bench/brokers/postgres-publishers.ts [publishers, such as 1,20,200]
 */
import pg from "pg";
import { createBus, defineEvent } from "../../dist/index.js";
import { postgres } from "../../dist/transports/postgres/index.js";
import { PostgresServer } from "../../test/support/postgres-server.ts";
import type { Payload } from "../contender.ts";
import { format, markdownTable, median, perSecond, timed } from "../figures.ts";
import { payloadOf } from "../traffic.ts";

const [WARM_UP_TIME, TIME] = [500, 2000];
const COUNTS = (process.argv[2] ?? "1,20,200").split(",").map(Number);
const Event = defineEvent<Payload>("bench.event", { key: ({ key }) => key });

type Publish = (payload: Payload) => Promise<unknown>;

async function drive(publishers: readonly Publish[], time: number) {
  const waits: number[] = [];
  const end = performance.now() + time;
  const loop = async (publish: Publish, index: number) => {
    for (let version = 1; performance.now() < end; version++)
      waits.push(await timed(() => publish(payloadOf(`key-${index}`, version, index))));
  };
  const ms = await timed(() => Promise.all(publishers.map(loop)));
  return { rate: perSecond(waits.length, ms), waits: waits.sort((a, b) => a - b) };
}

async function measure(publishers: readonly Publish[]) {
  await drive(publishers, WARM_UP_TIME);
  return drive(publishers, TIME);
}

/** A bus for each, as separate processes would have. */
async function withBuses(url: string, count: number) {
  const buses = Array.from({ length: count }, () => createBus({ transport: postgres(url) }));
  for (const bus of buses) await bus.setup();
  const figures = await measure(buses.map((bus) => (payload) => bus.publish(Event, payload)));
  await Promise.all(buses.map((bus) => bus.stop()));
  return figures;
}

/** With no lock, commits share their flushes. */
async function withInserts(url: string, count: number) {
  const clients = Array.from({ length: count }, () => new pg.Client(url));
  await Promise.all(clients.map((client) => client.connect()));
  await clients[0].query("CREATE TABLE plain (id bigserial PRIMARY KEY, body text)");
  const text = "INSERT INTO plain (body) VALUES ($1)";
  const figures = await measure(clients.map((client) => (payload) => client.query(text, [JSON.stringify(payload)])));
  await Promise.all(clients.map((client) => client.end()));
  return figures;
}

const server = await PostgresServer.launch(`max_connections = ${Math.max(...COUNTS) * 4 + 20}`);
try {
  const rows: string[][] = [];
  for (const count of COUNTS) {
    const url = await server.createDatabase();
    const { rate, waits } = await withBuses(url, count);
    const plain = await withInserts(url, count);
    rows.push([count, rate, median(waits), waits[Math.floor(waits.length * 0.99)], plain.rate].map(format));
  }
  console.log(markdownTable(["Publishers", "Events/s", "Median, ms", "99th percentile, ms", "Plain inserts/s"], rows));
} finally {
  await server.dispose();
}
