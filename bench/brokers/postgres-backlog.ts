/**
 * Whether a large backlog slows PostgreSQL's consumers, and whether its tables shrink afterwards.
 * After a build: npx tsx bench/brokers/postgres-backlog.ts [keyed | unkeyed]
 */
import { setTimeout as sleep } from "node:timers/promises";
import { createBus, defineEvent } from "../../dist/index.js";
import { postgres } from "../../dist/transports/postgres/index.js";
import { PostgresServer, sql } from "../../test/support/postgres-server.ts";
import { type Client, IN_FLIGHT, type Payload } from "../contender.ts";
import { median } from "../figures.ts";
import { publishAll, traffic } from "../traffic.ts";

const [SMALL, LARGE, TURN] = [20_000, 2_000_000, 250_000];
const Event = defineEvent<Payload>("bench.event", process.argv[2] === "unkeyed" ? {} : { key: ({ key }) => key });
// Only so as not to wait minutes for autovacuum.
const server = await PostgresServer.launch("autovacuum_naptime = 5s\nautovacuum_vacuum_cost_delay = 0");
const urls = { small: await server.createDatabase(), large: await server.createDatabase() };

function busOn(url: string, handler: () => void) {
  const bus = createBus({ transport: postgres(url) });
  bus.group("bench", { concurrency: IN_FLIGHT }).on(Event, handler);
  return bus;
}

async function fill(url: string, count: number) {
  const bus = busOn(url, () => {});
  await bus.setup();
  const start = performance.now();
  await publishAll({ publish: (payload) => bus.publish(Event, payload) } as Client, traffic(count, 1000));
  const rate = (count / (performance.now() - start)) * 1000;
  await bus.stop();
  return rate;
}

/** Events a second, from when the group has started to its `count`th handler. */
async function drain(url: string, count: number) {
  let [handled, finish] = [0, (_: number) => {}];
  const ended = new Promise<number>((resolve) => {
    finish = resolve;
  });
  const bus = busOn(url, () => {
    if (++handled === count) finish(performance.now());
  });
  await bus.start();
  const start = performance.now();
  const rate = (count / ((await ended) - start)) * 1000;
  await bus.stop();
  return { rate, handled };
}

async function megabytes() {
  const text = "SELECT pg_table_size('lanebus.events') AS heap, pg_indexes_size('lanebus.events') AS index";
  const [{ heap, index }] = await sql(urls.large, text);
  return { table: Math.round(heap / 1e6), index: Math.round(index / 1e6) };
}

try {
  console.log("Published, events/s:", Math.round(await fill(urls.large, LARGE)), "MB:", await megabytes());
  const rates = { small: [] as number[], large: [] as number[] };
  // In turns, so that both meet the same noise. A turn at the large backlog is long, to outweigh what is read ahead.
  for (let left = LARGE; left > 0; ) {
    await fill(urls.small, SMALL);
    rates.small.push((await drain(urls.small, SMALL)).rate);
    const { rate, handled } = await drain(urls.large, Math.min(left, TURN));
    rates.large.push(rate);
    left -= handled;
  }
  for (const [size, list] of Object.entries(rates))
    console.log(
      `Consumed, events/s, ${size} backlog: median ${Math.round(median(list))} of`,
      list.map(Math.round).join(),
    );
  const leader = busOn(urls.large, () => {});
  await leader.setRetention(0);
  await leader.start();
  const start = performance.now();
  while ((await megabytes()).table > 10) await sleep(500);
  console.log(`${Math.round((performance.now() - start) / 1000)} s after retention: 0, MB:`, await megabytes());
  await leader.stop();
} finally {
  await server.dispose();
}
