import pg from "pg";
import { endsWithin } from "../../../support/time.ts";
import { destroySocket, settingsOf } from "./internals.ts";
import { guard } from "./pool.ts";

export const CONNECT_TIMEOUT = 4000;
const CLOSE_TIME = 300;

/** A pool that lanebus opened. pg waits for ever on a socket that has gone silent, so this one can cut them. */
export class OwnPool {
  readonly pool: pg.Pool;
  readonly #clients = new Set<pg.Client>();

  constructor(config: pg.PoolConfig, Base: typeof pg.Client = pg.Client) {
    const clients = this.#clients;
    class Client extends Base {
      constructor(options?: pg.ClientConfig) {
        super(options);
        clients.add(this);
        this.once("end", () => clients.delete(this));
      }
    }
    this.pool = new pg.Pool({ ...config, connectionTimeoutMillis: CONNECT_TIMEOUT, Client });
    guard(this.pool);
  }

  /** A pool of one lasting connection, made the way that `model` makes its own. */
  static singleLike(model: pg.Pool, isOwn: boolean): OwnPool {
    const { config, Client } = settingsOf(model);
    const lasting = { max: 1, min: 0, idleTimeoutMillis: 0, maxUses: Infinity };
    // An own pool's class would enter this connection among that pool's.
    const single = new OwnPool({ ...config, ...lasting }, isOwn ? undefined : Client);
    for (const listener of model.listeners("connect")) single.pool.on("connect", listener as () => void);
    return single;
  }

  /** Fails the queries under way. The pool stays open, and connects afresh. */
  cut(): void {
    for (const client of this.#clients) destroySocket(client);
  }

  async close(): Promise<void> {
    const ended = [...this.#clients].map((client) => new Promise((resolve) => client.once("end", resolve)));
    await endsWithin(CLOSE_TIME, Promise.all([this.pool.end(), ...ended]));
    this.cut();
  }
}
