import http from "node:http";
import https from "node:https";
import { busStopped, hasCode, LanebusError } from "../../../errors.ts";
import { BrokerClock } from "../../../kit/broker-clock.ts";
import { ignore } from "../../../support/async.ts";
import { messageOf } from "../../../support/describe.ts";
import { afterUnref, sleep } from "../../../support/time.ts";
import type { ResolvedOptions } from "../options.ts";
import { refusal, Unanswered } from "./errors.ts";

const PROBE_INTERVAL = 500;

interface HttpRequest {
  readonly method: "GET" | "POST" | "PUT" | "DELETE";
  /** Encoded, and below the configured URL. No address that the server gives is ever requested. */
  readonly path: string;
  readonly headers?: Record<string, string>;
  readonly body?: string;
  /** Statuses besides 2xx that are an answer, not an error. */
  readonly allow?: readonly number[];
  /** How long the server is asked to hold the request. */
  readonly wait?: number;
  readonly signal?: AbortSignal | undefined;
}

export interface HttpResponse {
  readonly status: number;
  readonly statusText: string;
  readonly headers: http.IncomingHttpHeaders;
  readonly body: Buffer;
}

interface ServerInfo {
  esVersion?: string;
  dbVersion?: string;
  features?: { atomPub?: boolean };
}

export function jsonOf<Shape>({ body }: HttpResponse): Shape {
  try {
    return JSON.parse(body.toString()) as Shape;
  } catch (cause) {
    const message = "The server's answer is not JSON. Check that the URL is that of an Event Store's HTTP port.";
    throw new LanebusError("BROKER_REFUSED", message, { cause });
  }
}

/** Requests to one origin over kept-alive sockets, and what they show of the server's health and clock. */
export class HttpClient {
  readonly clock: BrokerClock = new BrokerClock();
  readonly #options: ResolvedOptions;
  readonly #protocol: typeof http | typeof https;
  readonly #agent: http.Agent;
  readonly #target: http.RequestOptions;
  readonly #prefix: string;
  readonly #closed = new AbortController();
  #onOutage: ((error: LanebusError) => void) | undefined;
  #outage: LanebusError | undefined;
  #probing = false;
  #lastDate: string | undefined;

  constructor(options: ResolvedOptions) {
    const { url, tls } = options;
    this.#options = options;
    this.#protocol = url.protocol === "https:" ? https : http;
    this.#agent = new this.#protocol.Agent({ ...tls, keepAlive: true });
    this.#target = { agent: this.#agent, hostname: url.hostname.replace(/^\[|\]$/g, ""), port: url.port };
    this.#prefix = url.pathname.replace(/\/+$/, "");
  }

  /** Outages are told to `onOutage` from the first answer on. */
  async connect(onOutage: (error: LanebusError) => void): Promise<ServerInfo> {
    const answer = await this.#info();
    const info = jsonOf<ServerInfo | null>(answer);
    if (!(info?.esVersion ?? info?.dbVersion)) throw refusal("GET /info", 404, "No version is given");
    this.#onOutage = onOutage;
    return info as ServerInfo;
  }

  problem(): string | undefined {
    return this.#outage?.message;
  }

  now(): number {
    return this.clock.now();
  }

  async call(call: HttpRequest): Promise<HttpResponse> {
    try {
      const answer = await this.#exchange(call);
      const { status } = answer;
      if (status >= 300 && !call.allow?.includes(status)) throw refusal(this.#label(call), status, answer.statusText);
      this.#outage = undefined;
      return answer;
    } catch (error) {
      if (this.#closed.signal.aborted) throw busStopped();
      if (hasCode(error, "UNAVAILABLE") && !call.signal?.aborted) this.#noteOutage(error);
      throw error;
    }
  }

  /**
   * For a read whose 404 makes lanebus skip an event. A proxy that has lost its route says 404 to everything, so that
   * answer counts only if it comes again after the server itself has been heard.
   */
  async callDoubting404(call: HttpRequest): Promise<HttpResponse> {
    const answer = await this.call(call);
    if (answer.status !== 404) return answer;
    await this.#info();
    return this.call(call);
  }

  close(): void {
    this.#closed.abort();
    this.#agent.destroy();
  }

  #info(): Promise<HttpResponse> {
    return this.call({ method: "GET", path: "/info", headers: { accept: "application/json" } });
  }

  #label({ method, path }: HttpRequest): string {
    return `${method} ${this.#options.url.origin}${this.#prefix}${path.replace(/\?.*/, "")}`;
  }

  #exchange(call: HttpRequest, isRepeat = false): Promise<HttpResponse> {
    const { authorization, requestTimeout } = this.#options;
    const { method, body = "", signal, wait = 0 } = call;
    const headers: http.OutgoingHttpHeaders = { ...call.headers };
    if (authorization) headers.authorization = authorization;
    if (method !== "GET") headers["content-length"] = Buffer.byteLength(body);
    const sentAt = performance.now();
    return new Promise((resolve, reject) => {
      if (this.#closed.signal.aborted) return reject(busStopped());
      let answering = false;
      const fail = (cause: NodeJS.ErrnoException): void => {
        // The idle sockets have most likely gone the same way.
        if (!signal?.aborted) this.#dropIdleSockets();
        if (cause instanceof Unanswered) reject(cause);
        // A server may close a kept-alive socket just as it is used again.
        else if (!isRepeat && !answering && request.reusedSocket && cause.code === "ECONNRESET") {
          resolve(this.#exchange(call, true));
        } else {
          const message = `Event Store did not answer ${this.#label(call)}: ${messageOf(cause)}. Check that it is running and reachable.`;
          reject(new LanebusError("UNAVAILABLE", message, { cause }));
        }
      };
      const path = this.#prefix + call.path;
      const options = { ...this.#target, method, path, headers, signal, timeout: requestTimeout + wait };
      const request = this.#protocol.request(options, (response) => {
        const chunks: Buffer[] = [];
        answering = true;
        this.#setClock(response.headers.date, sentAt);
        response.on("data", (chunk: Buffer) => chunks.push(chunk)).on("error", fail);
        response.on("end", () => {
          const { statusCode: status = 0, statusMessage: statusText = "", headers } = response;
          resolve({ status, statusText, headers, body: Buffer.concat(chunks) });
        });
      });
      // If it was this process that stood still, the answer is waiting, and is read before the next immediate.
      const giveUp = (): unknown => setImmediate(() => request.destroy(new Unanswered(this.#label(call))));
      request.on("error", fail).on("timeout", giveUp);
      request.end(body || undefined);
    });
  }

  #dropIdleSockets(): void {
    for (const sockets of Object.values(this.#agent.freeSockets)) for (const socket of sockets ?? []) socket.destroy();
  }

  /** The header has whole seconds, so the local clock stands unless it is out by more than that. */
  #setClock(date: string | undefined, sentAt: number): void {
    if (date === this.#lastDate) return;
    this.#lastDate = date;
    const stamp = Date.parse(date ?? "");
    const [now, took] = [this.now(), performance.now() - sentAt];
    if (!Number.isNaN(stamp)) this.clock.set(now - took > stamp + 2000 ? stamp + 1000 + took : Math.max(now, stamp));
  }

  #noteOutage(error: LanebusError): void {
    if (!this.#onOutage) return;
    const isNews = !this.#outage && !this.#probing;
    this.#outage = error;
    if (!isNews) return;
    void this.#probe();
    this.#onOutage(error);
  }

  /** An instance with no reason to ask anything still has to find out that the server is back. */
  async #probe(): Promise<void> {
    const { signal } = this.#closed;
    this.#probing = true;
    while (this.#outage && !signal.aborted) {
      await sleep(PROBE_INTERVAL, signal, afterUnref);
      if (this.#outage) await this.#info().catch(ignore);
    }
    this.#probing = false;
  }
}
