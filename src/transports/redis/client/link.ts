import { createHash } from "node:crypto";
import type { Redis, RedisOptions } from "ioredis";
import * as kit from "../../../driver.ts";
import type { Target } from "../options.ts";
import { infoField, translate } from "./errors.ts";

const PING_INTERVAL = 1000;
/** Counted in pings and not in time, so that a process that was frozen does not blame the server. */
const SILENT_PINGS = 4;
const DIAL_TIMEOUT = 5000;
const MOST_REDIRECTS = 5;

/** The client must not reconnect, queue or resend: a command would then reach a server that nobody has checked. */
const ONE_SESSION = {
  lazyConnect: true,
  retryStrategy: null,
  sentinelRetryStrategy: () => null,
  reconnectOnError: null,
  enableOfflineQueue: false,
  enableReadyCheck: false,
  enableAutoPipelining: false,
  maintNotifications: "disabled",
  connectTimeout: 2000,
  sentinelCommandTimeout: 2000,
  disconnectTimeout: 0,
  failoverDetector: true,
  // Whatever the user's own client has chosen.
  protocol: 2,
  replyMapping: "legacy",
  keyPrefix: "",
  stringNumbers: false,
  readOnly: false,
} as RedisOptions;

export type Argument = string | number | Buffer;

export interface Script {
  readonly text: string;
  readonly sha: string;
}

export function script(text: string): Script {
  return { text, sha: createHash("sha1").update(text).digest("hex") };
}

export interface LinkSetup {
  /** In a cluster, the link goes to the node that has this key. */
  readonly key: string;
  targets(): Promise<Target[]>;
  /** Readies each new pair of connections, before any other call. `listener` is free to block or subscribe. */
  greet(commands: Redis, listener: Redis, info: string): Promise<void>;
  report(error: kit.LanebusError): void;
}

/**
 * Two connections to the master that has a key, replaced together when either fails. Calls fail at once meanwhile, and
 * every topic is notified afterwards, since news was lost.
 */
export class Link extends kit.Topics {
  /** Rises when the server is another, or has restarted. */
  era = 0;
  outage: kit.LanebusError | undefined;
  readonly clock: kit.BrokerClock = new kit.BrokerClock();
  readonly #setup: LinkSetup;
  readonly #closed = new AbortController();
  #clients: Redis[] = [];
  #isUp = false;
  #history: string | undefined;

  constructor(setup: LinkSetup) {
    super();
    this.#setup = setup;
  }

  /** Tries each server once. */
  async open(): Promise<void> {
    const targets = [...(await this.#setup.targets())];
    let [failure, redirects] = [kit.unavailable("No Redis server is known"), 0];
    for (let target = targets.shift(); target && !this.#closed.signal.aborted; target = targets.shift()) {
      const dialled = this.#dial(target);
      try {
        if (await kit.endsWithin(DIAL_TIMEOUT, dialled)) return await dialled;
        throw new Error(`it did not answer in ${DIAL_TIMEOUT} ms`);
      } catch (error) {
        this.#hangUp();
        failure = translate(error);
        if (failure.code !== "UNAVAILABLE") break;
        const [from, [, host, port] = []] = [target, /^MOVED \d+ (.*):(\d+)/.exec(kit.messageOf(error)) ?? undefined];
        if (port && redirects++ < MOST_REDIRECTS)
          targets.unshift((overrides) => from({ ...(host && { host }), port: Number(port), ...overrides }));
      }
    }
    throw failure;
  }

  /** Texts come back as buffers. */
  async call<Reply>(command: string, args: Argument[]): Promise<Reply> {
    const client = this.#isUp && this.#clients[0];
    if (!client) throw this.outage ?? kit.unavailable("The connection to Redis is closed");
    try {
      return (await client.callBuffer(command, args)) as Reply;
    } catch (error) {
      if (/^(READONLY|MOVED)/.test(kit.messageOf(error))) this.#drop(client, error);
      throw translate(error);
    }
  }

  run<Reply>({ sha, text }: Script, keys: readonly string[], args: readonly Argument[]): Promise<Reply> {
    return this.call<Reply>("evalsha", [sha, keys.length, ...keys, ...args]).catch((error: Error) => {
      if (!error.message.includes("NOSCRIPT")) throw error;
      return this.call<Reply>("eval", [text, keys.length, ...keys, ...args]);
    });
  }

  close(): void {
    this.#closed.abort();
    this.#hangUp();
  }

  async #dial(target: Target): Promise<void> {
    const clients = [target(ONE_SESSION), target(ONE_SESSION)] as [Redis, Redis];
    const [commands, listener] = clients;
    this.#clients = clients;
    // A refused login or database comes only as an event.
    let fault: unknown;
    for (const client of clients) {
      client.on("error", (error) => (fault ??= error));
      client.on("end", () => this.#drop(client, fault ?? "the connection was closed"));
    }
    await Promise.all(clients.map((client) => client.connect())).catch((error) => (fault ??= error));
    if (fault) throw fault;
    const [, info] = await Promise.all([commands.exists(this.#setup.key), commands.info(), this.#readClock(commands)]);
    if (infoField(info, "role") === "slave") throw new Error("the server is a replica");
    await this.#setup.greet(commands, listener, info);
    if (this.#clients !== clients || clients.some(({ status }) => status !== "ready"))
      throw new Error("the connection was closed");
    const history = infoField(info, "master_replid");
    if (history !== this.#history) this.era++;
    [this.#history, this.#isUp, this.outage] = [history, true, undefined];
    for (const client of clients)
      this.#watch(client, () => (client === commands ? this.#readClock(client) : client.ping()));
    this.notify(this.watched);
  }

  async #readClock(client: Redis): Promise<void> {
    const sentAt = performance.now();
    const [seconds, micros] = await client.time();
    this.clock.observe(Number(seconds) * 1000 + Number(micros) / 1000, sentAt);
  }

  #watch(client: Redis, ping: () => Promise<unknown>): void {
    let [heard, silence] = [0, 0];
    const timer = setInterval(() => {
      silence = client.stream.bytesRead === heard ? silence + 1 : 0;
      heard = client.stream.bytesRead;
      if (silence >= SILENT_PINGS) this.#drop(client, "it has stopped answering");
      else ping().catch(kit.ignore);
    }, PING_INTERVAL).unref();
    client.once("end", () => clearInterval(timer));
  }

  #drop(client: Redis, cause: unknown): void {
    if (!this.#isUp || !this.#clients.includes(client)) return;
    this.#hangUp();
    this.outage = kit.asOutage(translate(cause));
    this.#setup.report(this.outage);
    void this.#redial();
  }

  async #redial(): Promise<void> {
    const [backoff, { signal }] = [new kit.Backoff(50, 500), this.#closed];
    while (!this.#isUp && !signal.aborted) {
      await kit.sleep(backoff.nextWithJitter(), signal);
      await this.open().catch((error) => (this.outage = kit.asOutage(translate(error))));
    }
  }

  #hangUp(): void {
    this.#isUp = false;
    for (const client of this.#clients) if (client.status !== "end") client.disconnect();
    this.#clients = [];
  }
}
