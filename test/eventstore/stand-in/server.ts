import { once } from "node:events";
import { createServer, type IncomingMessage, type ServerResponse } from "node:http";
import { freePort } from "../../support/programs.ts";
import { type Clock, realClock } from "./clock.ts";
import { laterHeaders, serverInfo, type Version } from "./later.ts";
import { bare, json, NOT_FOUND, type Reply, type Request } from "./reply.ts";
import { Store } from "./store.ts";
import { streamsApi } from "./streams-api.ts";
import { SubscriptionsApi } from "./subscriptions-api.ts";

/** Event Store's well-known default. */
const LOGIN = "admin:changeit";
const ADMIN = `Basic ${Buffer.from(LOGIN).toString("base64")}`;
/** A user who is no admin, and whom a real server does not have. */
export const READER = { user: "reader", password: "changeit" };
const NO_ADMIN = `Basic ${Buffer.from(`${READER.user}:${READER.password}`).toString("base64")}`;
const TICK = 1000;

export interface StandInOptions {
  port?: number;
  clock?: Clock;
  /** Whose answers it gives. Default "5.0.11". */
  version?: Version;
  /** Serves requests that have no credentials, which the recorded server refuses. */
  anonymous?: boolean;
}

function decode(text: string) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

/** Event Store 5.0.11's HTTP API as it was recorded, faults and all, in memory and on loopback. */
export class StandIn implements AsyncDisposable {
  readonly port: number;
  /** With the admin's credentials. */
  readonly url: string;
  requests = 0;
  /** Requests that wait for the clock or for an event. */
  held = 0;
  readonly #origin: string;
  readonly #clock: Clock;
  readonly #anonymous: boolean;
  readonly #version: Version;
  readonly store: Store;
  readonly #subscriptions: SubscriptionsApi;
  readonly #server = createServer((request, response) => this.#serve(request, response));
  #cancelTick = () => {};

  private constructor(options: StandInOptions & { port: number }) {
    const { port, clock = realClock, anonymous = false, version = "5.0.11" } = options;
    this.#version = version;
    this.port = port;
    this.url = `http://${LOGIN}@127.0.0.1:${port}`;
    this.#origin = `http://127.0.0.1:${port}`;
    this.#clock = clock;
    this.#anonymous = anonymous;
    this.store = new Store(clock);
    this.#subscriptions = new SubscriptionsApi(this.store, clock);
  }

  static async launch(options: StandInOptions = {}) {
    const standIn = new StandIn({ ...options, port: options.port ?? (await freePort()) });
    await standIn.start();
    return standIn;
  }

  /** After a stop, the streams are as they were, and each subscription is back at its checkpoint. */
  async start() {
    for (const subscription of this.#subscriptions.all.values()) subscription.restart();
    await once(this.#server.listen(this.port, "127.0.0.1"), "listening");
    this.#tick();
  }

  async stop() {
    if (!this.#server.listening) return;
    this.#cancelTick();
    const closed = once(this.#server.close(), "close");
    this.#server.closeAllConnections();
    await closed;
  }

  /** Each is "stream::group". */
  subscriptions() {
    return [...this.#subscriptions.all.keys()].sort();
  }

  connections() {
    return new Promise<number>((resolve) => this.#server.getConnections((_, count) => resolve(count)));
  }

  [Symbol.asyncDispose]() {
    return this.stop();
  }

  #tick() {
    for (const subscription of this.#subscriptions.all.values()) subscription.tick();
    this.#cancelTick = this.#clock.after(TICK, () => this.#tick());
  }

  #serve(incoming: IncomingMessage, response: ServerResponse) {
    const chunks: Buffer[] = [];
    this.requests++;
    incoming.on("data", (chunk) => chunks.push(chunk));
    incoming.on("end", async () => {
      let reply: Reply;
      try {
        reply = await this.#answer(incoming, Buffer.concat(chunks), response);
      } catch (error) {
        reply = { ...bare(500, "Internal Server Error"), body: String(error) };
      }
      const { status, statusText, body = "" } = reply;
      // An answer that a handler has worked out has a type, even if it is empty. The recordings leave that out.
      const type = status !== 202 && status !== 401 && { "content-type": "text/plain; charset=utf-8" };
      const headers = { ...type, ...laterHeaders(this.#version, reply.headers) };
      response.writeHead(status, statusText, { ...headers, "content-length": Buffer.byteLength(body) }).end(body);
    });
  }

  #answer(incoming: IncomingMessage, body: Buffer, response: ServerResponse): Reply | Promise<Reply> {
    const headers = incoming.headers as Request["headers"];
    if (!headers.host?.startsWith("127.0.0.1")) {
      const html = { "content-type": "text/html; charset=utf-8" };
      return { ...bare(400, "Bad Request", html), body: "<h1>Bad Request (Invalid host)</h1>" };
    }
    // The server decodes a path twice, and the first time before it looks for "/", "?" and "#".
    const [, path = "", query] = /^([^?#]*)\??([^#]*)/.exec(decode(incoming.url ?? "")) ?? [];
    const [, area, ...parts] = path.split(/[/\\]/).map(decode);
    if (area === "info") return json(serverInfo(this.#version));
    const isChange = area === "subscriptions" && parts.length === 2 && incoming.method !== "GET";
    const needsAdmin = isChange || /^\$(?!\$)/.test(parts[0] ?? "");
    const allowed = needsAdmin ? [ADMIN] : [ADMIN, NO_ADMIN];
    if (headers.authorization ? !allowed.includes(headers.authorization) : !this.#anonymous) {
      return bare(401, "Unauthorized", { "www-authenticate": 'BasicCustom realm="ES"' });
    }
    const request: Request = {
      version: this.#version,
      method: incoming.method ?? "",
      parts,
      query: new URLSearchParams(query),
      headers,
      body,
      base: this.#baseOf(headers),
      hold: (ms, listen) => this.#hold(response, ms, listen),
    };
    if (area === "streams") return streamsApi(this.store, request);
    return area === "subscriptions" ? this.#subscriptions.answer(request) : NOT_FOUND;
  }

  #baseOf(headers: Request["headers"]) {
    const [proto, host, port, prefix] = ["proto", "host", "port", "prefix"].map(
      (name) => headers[`x-forwarded-${name}`],
    );
    return host ? `${proto ?? "http"}://${host}:${port ?? this.port}${prefix ? `/${prefix}` : ""}` : this.#origin;
  }

  async #hold(response: ServerResponse, ms: number, listen?: (wake: () => void) => () => void) {
    const cancels: ((() => void) | undefined)[] = [];
    this.held++;
    await new Promise<void>((wake) => {
      cancels.push(this.#clock.after(ms, wake), listen?.(wake));
      response.once("close", wake);
    });
    this.held--;
    for (const cancel of cancels) cancel?.();
  }
}
