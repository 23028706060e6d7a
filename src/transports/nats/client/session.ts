import { setImmediate } from "node:timers/promises";
import { type JetStreamManager, jetstreamManager } from "@nats-io/jetstream";
import { createInbox, type NatsConnection, PermissionViolationError, type Status } from "@nats-io/transport-node";
import { hasCode, LanebusError } from "../../../errors.ts";
import { unavailable } from "../../../port/errors.ts";
import type { OpenSettings } from "../../../port/transport.ts";
import { ignore } from "../../../support/async.ts";
import { endsWithin, sleep } from "../../../support/time.ts";
import type { ResolvedOptions } from "../options.ts";
import { dial } from "./dial.ts";
import { ApiCode, hasApiCode, translate } from "./errors.ts";
import { closeSockets, dropStaleSocket, stopStatuses } from "./internals.ts";

export const REQUEST_TIMEOUT = 4000;
const DEFAULT_MAX_PAYLOAD = 1024 * 1024;
const FLUSH_TIME = 300;
/** A cluster takes four to nine seconds to replace a leader. */
const ELECTION_TIME = 12_000;
const ELECTION_POLL_INTERVAL = 100;
/** An event whose ack was refused comes again within this time, and renews the refusal. */
const REFUSAL_TIME = 10_000;
/** The subjects of `send`, whose refusal no call would hear of. */
const UNCONFIRMED_SUBJECT = /^\$JS\.ACK\..*\bLANEBUS_|^lanebus\.[^.]+\.signal\./;

/** Told when the link drops, and when the server refuses a subject. */
export type FaultListener = (error: LanebusError, subject?: string) => void;

/** A NATS connection, and whether it is up. */
export class Session {
  readonly nc: NatsConnection;
  readonly jsm: JetStreamManager;
  readonly apiPrefix: string;
  readonly faultListeners: Set<FaultListener> = new Set();
  /** Work that failed in an outage, to do once after it. */
  readonly afterReconnect: Set<() => Promise<unknown>> = new Set();
  outage: LanebusError | undefined;
  readonly #options: ResolvedOptions;
  readonly #report: OpenSettings["report"];
  readonly #statuses: AsyncIterable<Status>;
  #refusal: { error: LanebusError; until: number } | undefined;
  #closed = false;

  private constructor(nc: NatsConnection, jsm: JetStreamManager, options: ResolvedOptions, settings: OpenSettings) {
    this.nc = nc;
    this.jsm = jsm;
    this.apiPrefix = options.domain ? `$JS.${options.domain}.API` : "$JS.API";
    this.#options = options;
    this.#report = settings.report;
    this.#statuses = nc.status();
    this.#watch().catch(ignore);
  }

  static async open(options: ResolvedOptions, settings: OpenSettings): Promise<Session> {
    const nc = options.connection ?? (await dial(options.client, settings.service));
    const jsm = await jetstreamManager(nc, { domain: options.domain, timeout: REQUEST_TIMEOUT, checkAPI: false });
    return new Session(nc, jsm, options, settings);
  }

  /** A permission that was lately found missing, or a limit that was lately met. */
  get refusal(): LanebusError | undefined {
    return this.#refusal && performance.now() < this.#refusal.until ? this.#refusal.error : undefined;
  }

  get maxPayload(): number {
    return this.nc.info?.max_payload ?? DEFAULT_MAX_PAYLOAD;
  }

  inbox(): string {
    return createInbox(this.#options.inboxPrefix);
  }

  /** Runs a request, failing at once if the link is down or drops. */
  call<T>(request: () => Promise<T>): Promise<T> {
    if (this.outage) return Promise.reject(this.outage);
    return new Promise((resolve, reject) => {
      const onFault: FaultListener = (error, subject) => subject === undefined && reject(error);
      this.faultListeners.add(onFault);
      Promise.resolve()
        .then(request)
        .then(resolve, (error: unknown) => reject(translate(error)))
        .finally(() => this.faultListeners.delete(onFault));
    });
  }

  /** On a cluster, a stream or consumer answers only once it has a leader, and word of that has spread. */
  async whileElecting<T>(work: () => Promise<T>): Promise<T> {
    const deadline = performance.now() + (this.nc.info?.cluster ? ELECTION_TIME : 0);
    for (;;) {
      try {
        return await work();
      } catch (error) {
        const mayPass = hasCode(error, "UNAVAILABLE") && !this.outage && !hasApiCode(error, ApiCode.noSuitablePeers);
        if (!mayPass || performance.now() >= deadline) throw error;
        await sleep(ELECTION_POLL_INTERVAL);
      }
    }
  }

  /** Rejects if the server has refused a subscription for lack of room, which it tells only in passing. */
  async checkSubscriptions(): Promise<void> {
    if (!this.outage) await endsWithin(REQUEST_TIMEOUT, this.nc.flush());
    // The client's statuses come through an iterator, a little after the answer to the flush.
    await setImmediate();
    if (this.refusal?.code === "BROKER_REFUSED") throw this.refusal;
  }

  /** For messages whose loss the protocol gets over, such as acks. */
  send(subject: string, data?: Uint8Array | string): void {
    try {
      this.nc.publish(subject, data);
    } catch {
      // The connection is closed, which `outage` says.
    }
  }

  async close(): Promise<void> {
    const flushed = this.outage ? undefined : this.nc.flush();
    this.#closed = true;
    if (flushed) await endsWithin(FLUSH_TIME, flushed);
    this.#fail(unavailable("The connection to NATS is closed"));
    stopStatuses(this.#statuses);
    if (!this.#options.connection) await closeSockets(this.nc);
  }

  async #watch(): Promise<void> {
    for await (const status of this.#statuses) {
      if (this.#closed) return;
      if (status.type === "staleConnection" && !this.#options.connection) dropStaleSocket(this.nc);
      if (status.type === "disconnect" || status.type === "staleConnection") {
        if (!this.outage)
          this.#report(this.#fail(unavailable("The connection to NATS was lost, and is being retried")));
      } else if (status.type === "reconnect") this.#recover();
      else if (status.type === "error") this.#refused(status.error);
    }
    if (this.#closed) return;
    const message = "The NATS connection was closed for good. Create a new connection and a new bus.";
    this.#report(this.#fail(new LanebusError("UNAVAILABLE", message)));
  }

  #recover(): void {
    this.outage = undefined;
    const tasks = [...this.afterReconnect];
    this.afterReconnect.clear();
    for (const task of tasks) task().catch(ignore);
  }

  #refused(cause: Error): void {
    const error = translate(cause);
    if (cause instanceof PermissionViolationError) {
      for (const listener of [...this.faultListeners]) listener(error, cause.subject);
      if (UNCONFIRMED_SUBJECT.test(cause.subject)) this.#noteRefusal(error);
    } else if (error.code === "BROKER_REFUSED") {
      // A subscription too many. The server does not say which, and its reader just hears nothing.
      this.#noteRefusal(error);
    } else if (error.code === "ACCESS_DENIED") {
      // New credentials may yet come, so publishes go on waiting.
      if (this.outage?.cause === undefined) this.#report(error);
      this.#fail(new LanebusError("UNAVAILABLE", error.message, { cause }));
    }
  }

  #noteRefusal(error: LanebusError): void {
    if (!this.refusal) this.#report(error);
    this.#refusal = { error, until: performance.now() + REFUSAL_TIME };
  }

  #fail(error: LanebusError): LanebusError {
    this.outage = error;
    for (const listener of [...this.faultListeners]) listener(error);
    return error;
  }
}
