import type pg from "pg";
import type { LanebusError } from "../../../errors.ts";
import { BrokerClock } from "../../../kit/broker-clock.ts";
import { keys } from "../../../kit/state/keys.ts";
import { Topics } from "../../../kit/topics.ts";
import { Condition, ignore } from "../../../support/async.ts";
import { sleep } from "../../../support/time.ts";
import type { ResolvedOptions } from "../options.ts";
import { coalesce } from "./coalesce.ts";
import type { Database } from "./database.ts";
import { processIdOf } from "./internals.ts";
import { queryText } from "./pool.ts";

const PULSE_INTERVAL = 1500;
const RETRY_INTERVAL = 250;
const SHORTEST_POLL = 25;
/** In times that the last poll took, so that polling gives way when the pooler is crowded. */
const REST_PER_POLL = 10;

/** The topics that the SQL functions announce. Any other is a key of the state store. */
export const topics = {
  route: (route: number): string => String(route),
  delayed: "delayed",
  claims: (group: string): string => `claims.${group}`,
};

/**
 * Tells listeners when to look at the database. Notifications are quick but can be missed, so a pulse also asks what
 * has changed. It checks the connection and reads the server's clock as well. Without LISTEN, it beats faster.
 */
export class Watch {
  /** The server's. It errs late, so nothing expires early. */
  readonly clock: BrokerClock = new BrokerClock();
  readonly #database: Database;
  readonly #options: ResolvedOptions;
  readonly #topics = new Topics();
  readonly #wakeUp = new Condition();
  #states = new Map<string, string>();
  #listening = false;
  /** Every append wakes every connection that listens, so a bus that only publishes does not. */
  #wantsNews = false;
  /** Quoted. Set until the control connection listens, if it can. */
  #channelToJoin: string | undefined;
  #pollInterval = SHORTEST_POLL;
  #closed = false;

  constructor(database: Database, options: ResolvedOptions) {
    this.#database = database;
    this.#options = options;
    database.beforeControl = async (client, isNew) => {
      if (isNew) await this.#adopt(client);
      if (this.#mustJoin) {
        await client.query(`LISTEN ${this.#channelToJoin}`);
        this.#channelToJoin = undefined;
      }
    };
  }

  async start(): Promise<void> {
    await this.#pulse();
    void this.#run();
  }

  listen(topic: string, listener: () => void): () => void {
    // A bus that stands by for the leader can wait for its next heartbeat.
    if (!this.#wantsNews && topic !== keys.leader) {
      this.#wantsNews = true;
      this.#wakeUp.notify();
    }
    return this.#topics.listen(topic, listener);
  }

  /** Tells every process, or without LISTEN this one. */
  signal(topic: string): void {
    this.#notify(topic).then(() => this.echo(() => [topic]), ignore);
  }

  /** For a change that this bus has made, of which no notification will reach it without LISTEN. */
  echo(changed: () => string[]): void {
    if (!this.#listening) this.#topics.notify(new Set(changed()));
  }

  close(): void {
    this.#closed = true;
    this.#wakeUp.notify();
  }

  get #mustJoin(): boolean {
    return this.#wantsNews && this.#channelToJoin !== undefined;
  }

  readonly #notify = coalesce((announced: string[]) => {
    const text = `SELECT pg_notify(${this.#database.schema}.channel($1), unnest($2::text[]))`;
    return this.#database.control(text, [announced]);
  });

  async #adopt(client: pg.Client): Promise<void> {
    const { schema, namespace } = this.#database;
    const [row] = await queryText(client, `SELECT pg_backend_pid(), ${schema}.channel($1)`, [namespace]);
    const [backend, channel] = row as [string, string];
    // A pooler gives its clients a made-up process id. LISTEN would stick to a connection that others then use.
    const direct = Number(backend) === processIdOf(client);
    this.#listening = this.#options.listen ?? direct;
    client.once("end", this.#wakeUp.notify);
    this.#channelToJoin = this.#listening ? client.escapeIdentifier(channel) : undefined;
    client.on("notification", ({ payload = "" }) => this.#topics.notify(payload.split(" ")));
  }

  async #run(): Promise<void> {
    while (!this.#closed) {
      // The first listener may have come during the last pulse, when nothing waited to be woken.
      if (!this.#mustJoin) await this.#wakeUp.waitAtMost(this.#listening ? PULSE_INTERVAL : this.#pollInterval);
      while (!this.#closed && !(await this.#check())) await sleep(RETRY_INTERVAL);
    }
  }

  async #check(): Promise<boolean> {
    try {
      await this.#pulse();
      this.#database.up();
      return true;
    } catch (error) {
      this.#database.down(error as LanebusError);
      return false;
    }
  }

  async #pulse(): Promise<void> {
    const routes = this.#topics.watched.filter((topic) => /^\d+$/.test(topic));
    const sentAt = performance.now();
    const text = `SELECT * FROM ${this.#database.schema}.pulse($1, $2)`;
    const states = new Map(await this.#database.control<[string, string]>(text, [routes]));
    this.clock.observe(Number(states.get("clock")) / 1000, sentAt);
    const changed = [...states.keys()].filter((topic) => states.get(topic) !== this.#states.get(topic));
    const busy = changed.some((topic) => routes.includes(topic));
    const shortest = Math.max(SHORTEST_POLL, REST_PER_POLL * (performance.now() - sentAt));
    this.#pollInterval = Math.min(Math.max(shortest, busy ? 0 : 1.5 * this.#pollInterval), this.#options.pollInterval);
    this.#states = states;
    this.#topics.notify(changed);
  }
}
