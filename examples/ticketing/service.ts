import { once } from "node:events";
import { createServer, type IncomingMessage } from "node:http";
import type { AddressInfo } from "node:net";
import { json } from "node:stream/consumers";
import type { Bus, EventDefinition, Transport } from "lanebus";
import type pg from "pg";
import { ZodError } from "zod";

export interface Settings {
  transport: Transport;
  namespace: string;
  databaseUrl: string;
}

export interface Service {
  url: string;
  bus: Bus;
  pool: pg.Pool;
  stop(): Promise<void>;
}

/** By method and collection, such as "PUT /tickets". `id` is the rest of the path. Undefined means 404. */
type Routes = Record<string, (body: unknown, id: string | undefined) => Promise<object | undefined>>;

async function answer(routes: Routes, request: IncomingMessage): Promise<[status: number, body: object]> {
  const [, collection, id] = (request.url ?? "").split("/");
  try {
    const result = await routes[`${request.method} /${collection}`]?.(await json(request), id);
    return result ? [200, result] : [404, { error: "Not found" }];
  } catch (error) {
    if (error instanceof ZodError || error instanceof SyntaxError) return [400, { error: error.message }];
    console.error(error);
    return [500, { error: "Internal error" }];
  }
}

/** Runs a statement, and publishes the row that it returns, if any, in the same transaction. */
export async function change<Row extends object>(
  bus: Bus,
  pool: pg.Pool,
  event: EventDefinition<Row, Row>,
  statement: string,
  values: unknown[],
): Promise<Row | undefined> {
  const tx = await pool.connect();
  try {
    await tx.query("BEGIN");
    // The row stays locked until COMMIT, so its events are written in the order of its changes.
    const [row] = (await tx.query<Row>(statement, values)).rows;
    if (row) await bus.publish(event, row, { tx });
    await tx.query("COMMIT");
    return row;
  } catch (error) {
    await tx.query("ROLLBACK");
    throw error;
  } finally {
    tx.release();
  }
}

/** Starts the bus, and then serves JSON on a free port of this machine. */
export async function serve(bus: Bus, pool: pg.Pool, routes: Routes): Promise<Service> {
  await bus.start();
  const server = createServer(async (request, response) => {
    const [status, body] = await answer(routes, request);
    response.writeHead(status, { "content-type": "application/json" }).end(JSON.stringify(body));
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  return {
    url: `http://127.0.0.1:${(server.address() as AddressInfo).port}`,
    bus,
    pool,
    async stop() {
      await once(server.close(), "close");
      await bus.stop();
      await pool.end();
    },
  };
}
