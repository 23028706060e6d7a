// Owns the tickets, and knows which order holds each one.

import { createBus } from "lanebus";
import { postgresStore } from "lanebus/postgres";
import pg from "pg";
import { OrderCancelled, TicketCreated, TicketReserved, TicketUpdated, ticket } from "./events.ts";
import { change, type Service, type Settings, serve } from "./service.ts";

const AS_TICKET = "RETURNING id, title, price, version";

export async function startTickets({ transport, namespace, databaseUrl }: Settings): Promise<Service> {
  const pool = new pg.Pool({ connectionString: databaseUrl });
  await pool.query(`CREATE TABLE IF NOT EXISTS tickets (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(), title text NOT NULL, price integer NOT NULL, version integer NOT NULL,
    order_id uuid
  )`);
  const bus = createBus({ transport, namespace, service: "tickets", store: postgresStore(pool) });

  const reserve = "UPDATE tickets SET order_id = $2 WHERE id = $1";
  const release = "UPDATE tickets SET order_id = NULL WHERE id = $1 AND order_id = $2";
  bus
    .group("tickets", { inbox: true })
    .on(TicketReserved, ({ ticketId, orderId }, { tx }) => tx.query(reserve, [ticketId, orderId]))
    .on(OrderCancelled, ({ ticketId, orderId }, { tx }) => tx.query(release, [ticketId, orderId]));

  return serve(bus, pool, {
    "POST /tickets"(body) {
      const { title, price } = ticket.pick({ title: true, price: true }).parse(body);
      const insert = `INSERT INTO tickets (title, price, version) VALUES ($1, $2, 0) ${AS_TICKET}`;
      return change(bus, pool, TicketCreated, insert, [title, price]);
    },
    "PUT /tickets"(body, id) {
      const values = [ticket.shape.id.parse(id), ticket.pick({ price: true }).parse(body).price];
      const update = `UPDATE tickets SET price = $2, version = version + 1 WHERE id = $1 ${AS_TICKET}`;
      return change(bus, pool, TicketUpdated, update, values);
    },
  });
}
