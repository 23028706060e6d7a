// Takes orders at the prices in its own replica of the tickets, so it never has to call the tickets service.

import { createBus, defineEvent, type Transport } from "lanebus";
import { postgresStore } from "lanebus/postgres";
import pg from "pg";
import { z } from "zod";
import {
  OrderCancelled,
  OrderPaid,
  OrderPlaced,
  PaymentReceived,
  type Ticket,
  TicketCreated,
  TicketUpdated,
} from "./events.ts";
import { defineReservations } from "./reservations.ts";
import { change, type Service, type Settings, serve } from "./service.ts";

export interface OrdersSettings extends Settings {
  /** How long an unpaid order holds its ticket. */
  expiry?: number;
  /** An Event Store, to whose stream "payments" a payment provider writes. */
  payments?: Transport;
}

const PaymentCaptured = defineEvent("PaymentCaptured", { schema: z.object({ orderId: z.uuid() }) });

const AS_ORDER = `RETURNING id AS "orderId", ticket_id AS "ticketId"`;

export async function startOrders(settings: OrdersSettings): Promise<Service> {
  const { transport, namespace, databaseUrl, expiry = 15 * 60_000, payments } = settings;
  const pool = new pg.Pool({ connectionString: databaseUrl });
  await pool.query(`
    CREATE TABLE IF NOT EXISTS tickets (id uuid PRIMARY KEY, title text NOT NULL, price integer NOT NULL, version integer NOT NULL);
    CREATE TABLE IF NOT EXISTS orders (
      id uuid PRIMARY KEY, ticket_id uuid NOT NULL REFERENCES tickets, price integer NOT NULL,
      is_charged boolean NOT NULL DEFAULT false, status text NOT NULL DEFAULT 'open'
    )`);
  const bus = createBus({ transport, namespace, service: "orders", store: postgresStore(pool) });

  const gate = {
    currentVersion: async (id: string) =>
      (await pool.query("SELECT version FROM tickets WHERE id = $1", [id])).rows[0]?.version,
    firstVersion: 0,
  };
  // The conditions make a retry harmless, and a handler that has lost its partition too.
  const insert = "INSERT INTO tickets VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING";
  const update = "UPDATE tickets SET title = $2, price = $3, version = $4 WHERE id = $1 AND version = $4 - 1";
  const valuesOf = ({ id, title, price, version }: Ticket) => [id, title, price, version];
  const setStatus = "UPDATE orders SET status = $2 WHERE id = $1";

  bus
    .group("orders")
    .on(TicketCreated, (ticket) => pool.query(insert, valuesOf(ticket)), gate)
    .on(TicketUpdated, (ticket) => pool.query(update, valuesOf(ticket)), gate)
    .on(OrderPaid, ({ orderId }) => pool.query(setStatus, [orderId, "paid"]))
    .on(OrderCancelled, ({ orderId }) => pool.query(setStatus, [orderId, "cancelled"]));
  defineReservations(bus, expiry);

  // A request that is sent again changes no row, and so publishes nothing.
  const place = `INSERT INTO orders (id, ticket_id, price) SELECT $1, id, price FROM tickets WHERE id = $2 ON CONFLICT DO NOTHING ${AS_ORDER}`;
  const charge = `UPDATE orders SET is_charged = true WHERE id = $1 AND NOT is_charged ${AS_ORDER}`;
  const pay = (id: string) => change(bus, pool, PaymentReceived, charge, [id]);
  const find = async (id: string) => (await pool.query("SELECT * FROM orders WHERE id = $1", [id])).rows[0];

  if (payments) {
    bus
      .group("payments", { transport: payments, external: "payments", key: ({ id }) => id, from: "beginning" })
      .on(PaymentCaptured, ({ orderId }) => pay(orderId));
  }

  return serve(bus, pool, {
    async "PUT /orders"(body, id) {
      const orderId = z.uuid().parse(id);
      await change(bus, pool, OrderPlaced, place, [orderId, z.object({ ticketId: z.uuid() }).parse(body).ticketId]);
      return find(orderId);
    },
    async "PUT /payments"(_, id) {
      const orderId = z.uuid().parse(id);
      await pay(orderId);
      return find(orderId);
    },
  });
}
