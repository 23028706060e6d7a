import { randomInt, randomUUID } from "node:crypto";
import { type Bus, createBus } from "../../src/index.ts";
import { ignore } from "../../src/support/async.ts";
import { sleep } from "../../src/support/time.ts";
import { StandIn } from "../../test/eventstore/stand-in/server.ts";
import { Writer } from "../../test/eventstore/writer.ts";
import { PostgresServer, sql } from "../../test/support/postgres-server.ts";
import { bundleWorker, MUTANTS } from "../bundle.ts";
import { type Broker, launchBroker } from "../servers.ts";
import { transportTo } from "../worker/connect.ts";
import type { TransportName } from "../worker/plan.ts";
import { Books, type Placed } from "./books.ts";
import { Instances } from "./instances.ts";

export interface Settings {
  /** Event Store takes no publishes, so it brings the payments, and PostgreSQL carries the rest. */
  readonly transport: TransportName | "eventstore";
  readonly orders: number;
  readonly kills: number;
  readonly mutant?: keyof typeof MUTANTS;
}

export interface Result {
  readonly findings: readonly string[];
  readonly tally: Books["tally"];
}

const EXPIRY = 1000;
const CLIENTS = 16;
/** Longer than a suspect waits. */
const PATIENCE = 90_000;

/** Calls `work` for each item, a few at a time. */
async function share<Item>(items: readonly Item[], work: (item: Item) => Promise<unknown>): Promise<void> {
  const left = items.values();
  const client = async (): Promise<void> => {
    for (const item of left) await work(item);
  };
  await Promise.all(Array.from({ length: CLIENTS }, client));
}

/** Two in three pay. Each ticket is wanted by two orders on average, so some find it taken, and some released. */
function drawOrders(count: number, tickets: readonly string[]): Placed[] {
  return Array.from({ length: count }, () => ({
    orderId: randomUUID(),
    ticketId: tickets[randomInt(tickets.length)] as string,
    pays: randomInt(3) > 0,
  }));
}

/** Runs the ticketing example's services, kills them and crashes their database while orders come, and checks the books. */
export async function runTicketing(settings: Settings, folder: string): Promise<Result> {
  const transport = settings.transport === "eventstore" ? "postgres" : settings.transport;
  const program = await bundleWorker(folder, settings.mutant && MUTANTS[settings.mutant], "./ticketing/service.ts");
  const database = await PostgresServer.launch();
  let broker: Broker | undefined;
  try {
    // As a broker, it crashes with the services' databases.
    broker = transport === "postgres" ? undefined : await launchBroker(transport, false);
    const urls = broker?.nodes.map(({ url }) => url) ?? [database.url];
    await using standIn = settings.transport === "eventstore" ? await StandIn.launch() : undefined;
    const plan = { transport, urls, eventStoreUrl: standIn?.url, expiry: EXPIRY };
    const [ticketsUrl, ordersUrl] = [await database.createDatabase(), await database.createDatabase()];
    await using tickets = new Instances(program, { ...plan, name: "tickets", databaseUrl: ticketsUrl });
    await using orders = new Instances(program, { ...plan, name: "orders", databaseUrl: ordersUrl });
    await using bus = createBus({ transport: await transportTo(transport, urls), hooks: { onError: ignore } });
    await orders.start();
    await tickets.start();
    const provider = standIn && new Writer(standIn.url);
    return await play(settings, { database, ticketsUrl, ordersUrl, tickets, orders, bus, provider });
  } finally {
    await Promise.all([database, ...(broker?.nodes ?? [])].map((server) => server.dispose()));
  }
}

interface Stage {
  readonly database: PostgresServer;
  readonly ticketsUrl: string;
  readonly ordersUrl: string;
  readonly tickets: Instances;
  readonly orders: Instances;
  readonly bus: Bus;
  /** Writes payments to Event Store, in place of a request to the orders service. */
  readonly provider: Writer | undefined;
}

async function play(settings: Settings, stage: Stage): Promise<Result> {
  const { database, tickets, orders, bus, provider } = stage;
  const ticketIds: string[] = [];
  await share(Array.from({ length: Math.ceil(settings.orders / 2) }), async () => {
    ticketIds.push((await tickets.call("POST", "/tickets", { title: "Concert", price: 5 })).id);
  });
  const placed = drawOrders(settings.orders, ticketIds);
  const books = new Books(placed);
  books.listenOn(bus);
  await bus.start();

  const payments: Promise<unknown>[] = [];
  const pay = (orderId: string): Promise<unknown> =>
    provider?.append("payments", [{ eventType: "PaymentCaptured", data: { orderId } }]) ??
    orders.call("PUT", `/payments/${orderId}`);
  const place = async ({ orderId, ticketId, pays }: Placed): Promise<void> => {
    await orders.call("PUT", `/orders/${orderId}`, { ticketId });
    if (!pays) return;
    // Around the expiry, so that payments race with timers.
    const payment = sleep(randomInt(2 * EXPIRY)).then(() => pay(orderId));
    payment.catch(ignore);
    payments.push(payment);
  };
  const harms = Array.from(
    { length: settings.kills },
    (_, kill) => () => (kill % 3 === 2 ? tickets : orders).killOne(),
  );
  harms.splice(randomInt(harms.length + 1), 0, () => database.stop("kill").then(() => database.start()));
  for (const [index, harm] of harms.entries()) {
    const [from, to] = [index, index + 1].map((part) => Math.round((placed.length * part) / harms.length));
    const part = placed.slice(from, to);
    const cue = Math.floor(part.length * (0.25 + Math.random() / 2));
    await share(part.slice(0, cue), place);
    // Late enough to find requests in flight.
    await Promise.all([share(part.slice(cue), place), sleep(randomInt(50)).then(harm)]);
  }
  await Promise.all(payments);
  return { findings: await audit(books, stage), tally: books.tally };
}

/** Waits until all is finished, and nothing more is on its way that could spoil it. */
async function audit(books: Books, { ticketsUrl, ordersUrl, tickets, orders, bus }: Stage): Promise<string[]> {
  const mapOf = async (url: string, text: string) =>
    new Map((await sql(url, text)).map(({ id, value }) => [id, value]));
  const waiting = async (url: string, table: string): Promise<string[]> =>
    (await sql(url, `SELECT FROM lanebus.${table}`)).map(() => `A row is left in ${table}`);
  for (let [fewest, nearerAt] = [Infinity, 0]; ; await sleep(500)) {
    for (const service of [tickets, orders]) service.checkAlive();
    // In the order in which work flows, so that none can slip from a later look to an earlier one.
    const left = [
      ...(await waiting(ordersUrl, "saga_timers")),
      ...(await waiting(ordersUrl, "outbox")),
      ...(await bus.stats().then(backlogsOf, (error) => [String(error)])),
      ...books.unfinished({
        statuses: await mapOf(ordersUrl, "SELECT id, status AS value FROM orders"),
        holders: await mapOf(ticketsUrl, "SELECT id, order_id AS value FROM tickets"),
      }),
    ];
    if (books.wrongs.length > 0) return books.wrongs;
    if (left.length < fewest) [fewest, nearerAt] = [left.length, performance.now()];
    if (left.length === 0 || performance.now() - nearerAt > PATIENCE) return left;
  }
}

function backlogsOf({ groups }: Awaited<ReturnType<Bus["stats"]>>): string[] {
  return groups.flatMap(({ name, backlog, dead }) =>
    backlog + dead > 0 ? `Group "${name}" has ${backlog} events waiting, and ${dead} dead letters` : [],
  );
}
