import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { isDeepStrictEqual, parseArgs } from "node:util";
import { fromUrl } from "lanebus/url";
import type { Ticket } from "./events.ts";
import { startOrders } from "./orders.ts";
import type { Service } from "./service.ts";
import { startTickets } from "./tickets.ts";

const USAGE = `Usage: npm run ticketing -- --tickets-db <URL> --orders-db <URL> [--url <broker URL>]

Starts a tickets service and an orders service, sends 400 creates and 800 updates over HTTP, and compares their
databases. Then it orders two tickets and pays for one. Exits with 1 if the databases differ, or the other is not released.

  --tickets-db, --orders-db   Two empty PostgreSQL databases, or those of an earlier run
  --url                       A broker, such as nats://localhost:4222. Default: memory://`;

const TICKETS = 400;
const CLIENTS = 20;
const STALL_TIME = 30_000;
const EXPIRY = 2000;

async function call<Result>(method: string, url: string, body: object): Promise<Result> {
  const response = await fetch(url, { method, body: JSON.stringify(body) });
  if (!response.ok) throw new Error(`${method} ${url} gave ${response.status}: ${await response.text()}`);
  return (await response.json()) as Result;
}

async function sellTickets({ url }: Service): Promise<string[]> {
  const ids: string[] = [];
  const client = async (): Promise<void> => {
    for (let count = 0; count < TICKETS / CLIENTS; count++) {
      const { id } = await call<Ticket>("POST", `${url}/tickets`, { title: "Concert", price: 5 });
      // The two updates race, so only the tickets database knows which price is last.
      await Promise.all([10, 15].map((price) => call("PUT", `${url}/tickets/${id}`, { price })));
      ids.push(id);
    }
  };
  await Promise.all(Array.from({ length: CLIENTS }, client));
  return ids;
}

async function read({ pool }: Service, ids: string[]): Promise<Map<string, Ticket>> {
  const { rows } = await pool.query<Ticket>("SELECT id, title, price, version FROM tickets WHERE id = ANY($1)", [ids]);
  return new Map(rows.map((ticket) => [ticket.id, ticket]));
}

async function awaitAgreement(tickets: Service, orders: Service, ids: string[]): Promise<void> {
  const originals = await read(tickets, ids);
  let [fewest, movedAt] = [Infinity, performance.now()];
  while (fewest > 0) {
    const replicas = await read(orders, ids);
    const differing = ids.filter((id) => !isDeepStrictEqual(originals.get(id), replicas.get(id)));
    if (differing.length < fewest) [fewest, movedAt] = [differing.length, performance.now()];
    if (performance.now() - movedAt > STALL_TIME) throw new Error(`${fewest} tickets differ, such as ${differing[0]}.`);
    await sleep(100);
  }
}

async function awaitRow({ pool }: Service, what: string, text: string, values: unknown[]): Promise<void> {
  for (const start = performance.now(); (await pool.query(text, values)).rowCount === 0; await sleep(50))
    if (performance.now() - start > STALL_TIME) throw new Error(`Gave up waiting until ${what}.`);
  console.log(`Saw that ${what}`);
}

async function orderTwo(tickets: Service, orders: Service, [first, second]: string[]): Promise<void> {
  const [paid, unpaid] = [randomUUID(), randomUUID()];
  const hasStatus = "SELECT FROM orders WHERE id = $1 AND status = $2";
  const isHeldBy = "SELECT FROM tickets WHERE id = $1 AND order_id IS NOT DISTINCT FROM $2";
  await call("PUT", `${orders.url}/orders/${paid}`, { ticketId: first });
  await call("PUT", `${orders.url}/payments/${paid}`, {});
  await call("PUT", `${orders.url}/orders/${unpaid}`, { ticketId: second });
  await awaitRow(orders, "the first order is paid", hasStatus, [paid, "paid"]);
  await awaitRow(orders, "the second has expired", hasStatus, [unpaid, "cancelled"]);
  await awaitRow(tickets, "the first ticket is sold", isHeldBy, [first, paid]);
  await awaitRow(tickets, "the second is free", isHeldBy, [second, null]);
}

async function main(): Promise<void> {
  const text = { type: "string" } as const;
  const options = { url: text, "tickets-db": text, "orders-db": text, help: { type: "boolean", short: "h" } } as const;
  const { url = "memory://", "tickets-db": ticketsDb, "orders-db": ordersDb, help } = parseArgs({ options }).values;
  if (help) return console.log(USAGE);
  if (!ticketsDb || !ordersDb || ticketsDb === ordersDb) throw new Error(`Give two different databases.\n\n${USAGE}`);

  const shared = { transport: fromUrl(url), namespace: `ticketing-${randomUUID().slice(0, 8)}` };
  const tickets = await startTickets({ ...shared, databaseUrl: ticketsDb });
  const orders = await startOrders({ ...shared, databaseUrl: ordersDb, expiry: EXPIRY });
  try {
    const ids = await sellTickets(tickets);
    console.log(`Sent ${ids.length} creates and ${2 * ids.length} updates to ${tickets.url}`);
    await awaitAgreement(tickets, orders, ids);
    await orderTwo(tickets, orders, ids);
    console.log(`OK: the two databases agree on all ${ids.length} tickets.`);
  } finally {
    for (const group of ["orders", "reservations"]) await orders.bus.deleteGroup(group);
    await tickets.bus.deleteGroup("tickets");
    await Promise.all([tickets.stop(), orders.stop()]);
  }
}

await main().catch((error) => {
  console.error(`FAILED: ${error.message || error.code}`);
  process.exit(1);
});
