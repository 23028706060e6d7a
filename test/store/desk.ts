import pg from "pg";
import { afterAll, beforeAll } from "vitest";
import { type Bus, type BusOptions, memory, type Store, type Transport } from "../../src/index.ts";
import { Keyed, Rig, range, type Step, until, untilCount } from "../../src/testing/conformance/rig.ts";
import { postgresStore } from "../../src/transports/postgres/index.ts";
import { PostgresServer } from "../support/postgres-server.ts";
import { unreachable } from "./tap.ts";

/** One server for the suite that calls this. */
export function usePostgres(config = "fsync = off") {
  const holder = {} as { server: PostgresServer };
  beforeAll(async () => {
    holder.server = await PostgresServer.launch(config);
  });
  afterAll(() => holder.server.dispose());
  return holder;
}

/** A database, with buses that have it as their store. */
export class Desk extends Rig {
  readonly url: string;
  readonly pool: pg.Pool;
  /** The transport, for a bus that only writes to the outbox. */
  readonly outOfReach: Transport;
  readonly #clients = new Set<pg.PoolClient>();
  readonly #rounds = new Map<Bus, { count: number }>();

  constructor(url: string, transport: Transport = memory(), max = 10) {
    super(transport);
    this.url = url;
    this.outOfReach = unreachable(transport);
    this.pool = new pg.Pool({ connectionString: url, max }).on("error", () => {});
  }

  static async on(server: PostgresServer, transport?: Transport, max?: number) {
    return new Desk(await server.createDatabase(), transport, max);
  }

  override bus(options: Partial<BusOptions> = {}) {
    const store = postgresStore(this.pool);
    const rounds = { count: 0 };
    const session: Store["session"] = (...args) => {
      const made = store.session(...args);
      const claim = made.outbox.claim.bind(made.outbox);
      made.outbox.claim = (lease) => {
        rounds.count++;
        return claim(lease);
      };
      return made;
    };
    const bus = super.bus({ store: { session }, ...options });
    this.#rounds.set(bus, rounds);
    return bus;
  }

  /** Waits until the bus's relay has begun `count` more rounds, and so has ended the one that it was in. */
  untilRounds(bus: Bus, count: number) {
    const rounds = this.#rounds.get(bus) ?? { count: 0 };
    return untilCount(rounds.count + count, () => rounds.count);
  }

  /** A started bus with no store, so no relay. Gives what its group hears. */
  async listen(group = "audit", options: Partial<BusOptions> = {}) {
    const heard: (Step & { id: string })[] = [];
    const define = (bus: Bus) => bus.group(group).on("*", (step, { id }) => heard.push({ ...(step as Step), id }));
    await this.instance(define, { store: undefined, ...options });
    return heard;
  }

  async begin() {
    const client = await this.pool.connect();
    this.#clients.add(client);
    await client.query("BEGIN");
    const end = (how: string) => () =>
      client.query(how).finally(() => this.#clients.delete(client) && client.release());
    return { tx: client, commit: end("COMMIT"), rollback: end("ROLLBACK") };
  }

  async commit<T>(work: (tx: pg.PoolClient) => Promise<T>) {
    const { tx, commit } = await this.begin();
    const result = await work(tx);
    await commit();
    return result;
  }

  commitStep(bus: Bus, key: string, n: number) {
    return this.commit((tx) => bus.publish(Keyed, { key, n }, { tx }));
  }

  /** Commits steps 1 to `count` of each key, for a relay to find. */
  async stock(keys: string[], count: number, options: Partial<BusOptions> = {}) {
    await using writer = this.bus({ transport: this.outOfReach, hooks: { onError() {} }, ...options });
    await this.commit(async (tx) => {
      for (const n of range(count, 1)) for (const key of keys) await writer.publish(Keyed, { key, n }, { tx });
    });
  }

  /** The same for a long run of one key, which the database makes as copies of the first row. */
  async stockRun(key: string, count: number) {
    await this.stock([key], 1);
    const body = `jsonb_set(convert_from(body, 'UTF8')::jsonb, '{data,n}', to_jsonb(n)) || jsonb_build_object('id', token || '-copy-' || n)`;
    await this.rows(`
      INSERT INTO lanebus.outbox (namespace, target, type, key, token, body)
      SELECT namespace, target, type, key, token || '-copy-' || n, convert_to((${body})::text, 'UTF8')
      FROM (SELECT * FROM lanebus.outbox ORDER BY id DESC LIMIT 1) first, generate_series(2, ${count}) n ORDER BY n`);
  }

  async rows(text: string) {
    return (await this.pool.query(text)).rows;
  }

  async count(table: string) {
    return Number((await this.rows(`SELECT count(*) FROM ${table}`))[0].count);
  }

  untilRelayed() {
    return until(async () => (await this.count("lanebus.outbox WHERE refused_at IS NULL")) === 0);
  }

  override async [Symbol.asyncDispose]() {
    for (const client of this.#clients) client.release(true);
    await super[Symbol.asyncDispose]();
    await this.pool.end();
  }
}

export const numbers = (steps: readonly Step[]) => steps.map(({ n }) => n);

/** Each key's numbers in the order of their first arrival. */
export function firstArrivals(steps: readonly Step[]) {
  const byKey: Record<string, number[]> = {};
  for (const { key, n } of steps) if (!byKey[key]?.includes(n)) byKey[key] = [...(byKey[key] ?? []), n];
  return byKey;
}
