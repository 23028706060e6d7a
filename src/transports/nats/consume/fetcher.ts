import { type Msg, nanos, type Subscription } from "@nats-io/transport-node";
import type { LanebusError } from "../../../errors.ts";
import { unavailable } from "../../../port/errors.ts";
import type { FetchLimit } from "../../../port/transport.ts";
import { Condition, ignore } from "../../../support/async.ts";
import { afterUnref, type Cancel, endsWithin } from "../../../support/time.ts";
import { translate } from "../client/errors.ts";
import { sizeOf } from "../client/internals.ts";
import type { FaultListener, Session } from "../client/session.ts";

const PULL_EXPIRY = 5000;
/** A pull that outlives its expiry by this much has been lost, as at a change of leader. */
const PULL_GRACE = 2000;
/** A pull's byte limit also counts subjects, and must admit the largest message or it would never be answered. */
const SUBJECT_ALLOWANCE = 8192;
const DRAIN_TIME = 1000;

/**
 * Pulls from a consumer, one request at a time and only as much as is asked for. The client's `consume` keeps its own
 * buffer full, which would hoard events that another instance could handle.
 */
export class Fetcher {
  readonly #session: Session;
  readonly #stream: string;
  readonly #consumer: string;
  readonly #subject: string;
  readonly #inbox: string;
  readonly #subscription: Subscription;
  readonly #stop: AbortSignal;
  readonly #onMessage: (message: Msg) => void;
  readonly #changed = new Condition();
  #arrived: Msg[] = [];
  #largestBatch = Infinity;
  #eventsDue = 0;
  #bytesDue = 0;
  #pulledAt = 0;
  #expiries = 0;
  #cancelWatch: Cancel | undefined;
  #fault: LanebusError | undefined;

  constructor(
    session: Session,
    stream: string,
    consumer: string,
    stop: AbortSignal,
    onMessage: (message: Msg) => void = ignore,
  ) {
    this.#session = session;
    this.#stream = stream;
    this.#consumer = consumer;
    this.#subject = `${session.apiPrefix}.CONSUMER.MSG.NEXT.${stream}.${consumer}`;
    this.#inbox = session.inbox();
    this.#stop = stop;
    this.#onMessage = onMessage;
    this.#fault = session.outage;
    this.#subscription = session.nc.subscribe(this.#inbox, {
      callback: (error, message) => (error ? this.#fail(translate(error)) : this.#receive(message)),
    });
    session.faultListeners.add(this.#onFault);
    stop.addEventListener("abort", this.#changed.notify);
  }

  /** Waits for messages, for `stop`, or for that many `pulls` to expire. After a rejection, the next call pulls afresh. */
  async fetch(limit: FetchLimit, pulls = Infinity): Promise<Msg[]> {
    const last = this.#expiries + pulls;
    while (this.#arrived.length === 0 && !this.#stop.aborted && this.#expiries < last) {
      const fault = this.#fault ?? this.#session.outage;
      this.#fault = undefined;
      if (fault) throw fault;
      if (this.#eventsDue === 0) this.#request(limit);
      await this.#changed.wait();
    }
    const messages = this.#arrived;
    this.#arrived = [];
    return messages;
  }

  /** With `drain`, messages that are on their way still reach `onMessage`. */
  async close(drain = false): Promise<void> {
    this.#cancelWatch?.();
    this.#stop.removeEventListener("abort", this.#changed.notify);
    this.#session.faultListeners.delete(this.#onFault);
    if (drain && !this.#session.outage) await endsWithin(DRAIN_TIME, this.#subscription.drain());
    this.#subscription.unsubscribe();
  }

  /** What the server is sending when the inbox goes counts as delivered, and is offered again only after `ack_wait`. */
  async letPullEnd(): Promise<void> {
    const session = this.#session;
    while (this.#eventsDue > 0) {
      const changed = this.#changed.wait();
      if ((await session.call(() => session.jsm.consumers.info(this.#stream, this.#consumer))).num_pending === 0)
        return;
      await changed;
    }
  }

  #request(limit: FetchLimit): void {
    const { nc, maxPayload } = this.#session;
    this.#eventsDue = Math.min(limit.events, this.#largestBatch);
    this.#bytesDue = Math.ceil(Math.max(limit.bytes, maxPayload + SUBJECT_ALLOWANCE));
    this.#pulledAt = performance.now();
    this.#cancelWatch ??= afterUnref(PULL_EXPIRY + PULL_GRACE, this.#checkPull);
    const request = `{"batch":${this.#eventsDue},"max_bytes":${this.#bytesDue},"expires":${nanos(PULL_EXPIRY)}}`;
    nc.publish(this.#subject, Buffer.from(request), { reply: this.#inbox });
  }

  #receive(message: Msg): void {
    if (message.reply) {
      this.#arrived.push(message);
      this.#onMessage(message);
      this.#bytesDue -= sizeOf(message);
      this.#eventsDue = this.#bytesDue > 0 ? Math.max(0, this.#eventsDue - 1) : 0;
    } else {
      const { code = 0, description = "" } = message.headers ?? {};
      // From 2.10, a pull that got its whole batch is confirmed, by when the next may be under way.
      if (/batch completed/i.test(description)) return;
      this.#eventsDue = 0;
      if (code === 408) this.#expiries++;
      const ranOut = code === 404 || code === 408 || /size exceeds/i.test(description);
      // The server's max_request_batch, which only a refusal tells.
      const largestBatch = Number(/MaxRequestBatch of (\d+)/.exec(description)?.[1]);
      if (largestBatch > 0) this.#largestBatch = largestBatch;
      else if (!ranOut)
        this.#fault = unavailable(`NATS answered a pull with "${code} ${description || "no consumer"}"`);
    }
    this.#changed.notify();
  }

  readonly #checkPull = (): void => {
    const left = this.#pulledAt + PULL_EXPIRY + PULL_GRACE - performance.now();
    this.#cancelWatch = this.#eventsDue > 0 && left > 0 ? afterUnref(left, this.#checkPull) : undefined;
    if (this.#eventsDue > 0 && left <= 0) this.#fail(unavailable("NATS did not answer a pull"));
  };

  readonly #onFault: FaultListener = (error, subject) => {
    if (subject === undefined || subject === this.#subject) this.#fail(error);
  };

  #fail(error: LanebusError): void {
    this.#eventsDue = 0;
    this.#fault = error;
    this.#changed.notify();
  }
}
