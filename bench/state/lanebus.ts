import pg from "pg";
import { launchBroker } from "../../chaos/servers.ts";
import { createBus, defineEvent } from "../../dist/index.js";
import { postgresStore } from "../../dist/transports/postgres/index.js";
import { fromUrl } from "../../dist/url.js";
import { PostgresServer } from "../../test/support/postgres-server.ts";
import { IN_FLIGHT, type Payload } from "../contender.ts";
import type { Open } from "./counters.ts";

export const Counted = defineEvent<Payload>("bench.counted", { key: ({ key }) => key });

/** With no `broker`, the store's database carries the events too. */
export function lanebusOn(broker?: "nats" | "rabbitmq"): Open {
  return async (onApplied) => {
    const database = await PostgresServer.launch(process.env.POSTGRESQL_CONF);
    const server = broker && (await launchBroker(broker, false)).nodes[0];
    const pool = new pg.Pool({ connectionString: database.url });
    const bus = createBus({
      transport: fromUrl((server ?? database).url),
      store: postgresStore(pool),
      // The hook runs after the commit.
      hooks: { onAck: ({ data }) => onApplied(data as Payload) },
    });
    const saga = bus.saga<number>("counters", { concurrency: IN_FLIGHT }).on(Counted, (_, ctx) => {
      ctx.state = (ctx.state ?? 0) + 1;
    });
    await bus.start();
    return {
      publish: (payload) => bus.publish(Counted, payload),
      read: (key) => saga.get(key),
      async close() {
        await bus.stop();
        await pool.end();
        await Promise.all([database.dispose(), server?.dispose()]);
      },
    };
  };
}
