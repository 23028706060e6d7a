import type { ConfirmChannel, Message, Options } from "amqplib";
import { LanebusError } from "../../../errors.ts";
import { unavailable } from "../../../port/errors.ts";
import { ignore, onAbort, singleFlight } from "../../../support/async.ts";
import { ChurnSet } from "../../../support/churn.ts";
import { after, afterUnref, endsWithin } from "../../../support/time.ts";
import { newToken } from "../../../support/token.ts";
import { hasReply, Reply, translate } from "../client/errors.ts";
import type { Line } from "../client/line.ts";
import { awaitAbsence } from "../client/lock.ts";
import type { Wire } from "../client/wire.ts";
import type { Names } from "../storage/names.ts";
import { PRIVATE } from "../storage/topology.ts";

const CONFIRM_TIME = 5000;
/** The broker drops a silent connection within three heartbeats, but a cluster takes a minute over a silent node. */
const STRAGGLER_TIME = 20_000;
const LATE_CONFIRM_MEMORY = 60_000;
/** Each resend of a refused event gives the other groups another copy, so they are kept few. */
const REFUSAL_PAUSE = 2000;
/** The default limit of RabbitMQ 3. It does not tell its own until a message passes it. */
const LARGEST_MESSAGE = 128 * 1024 * 1024;

export interface Parcel {
  readonly exchange: string;
  readonly key: string;
  readonly content: Buffer;
  /** With `mandatory`, `messageId` must be the token. */
  readonly options: Options.Publish;
  readonly token: string;
}

/** "returned" means that a mandatory message reached no queue. */
export type Receipt = LanebusError | "returned" | undefined;

/** Publishes, with confirms. */
export class Outlet {
  maxSize: number = LARGEST_MESSAGE;
  /** Told when an exchange turns out to be gone. */
  onMissing: () => void = ignore;
  readonly #line: Line;
  readonly #names: Names;
  readonly #returned = new Set<string>();
  /** For each batch that waits for confirms, what ends it with the channel. */
  readonly #unconfirmed = new ChurnSet<(reason: LanebusError) => void>();
  /** For each caller that waits, what sends it away. */
  readonly #waiting = new ChurnSet<() => void>();
  /** Messages that were given up on, but are still on their way. A resend waits for these, and makes no copy. */
  readonly #overdue = new Map<string, Promise<Receipt>>();
  #wire: Wire<ConfirmChannel> | undefined;
  #lastGone: Promise<void> | undefined;
  /** The queue that lasts as long as the last channel, if that ended with messages unconfirmed. */
  #straggler: string | undefined;

  constructor(line: Line, names: Names) {
    this.#line = line;
    this.#names = names;
    line.onBlocked = (): void => {
      for (const giveUp of [...this.#waiting]) giveUp();
    };
  }

  /** Why nothing can be sent just now. */
  get problem(): LanebusError | undefined {
    return this.#line.problem;
  }

  /** Settles within seconds. */
  send(parcels: readonly Parcel[]): Promise<Receipt[]> {
    if (this.#line.problem) return Promise.reject(this.#line.problem);
    const wire = this.#wire;
    if (!wire) return this.#open().then(() => this.send(parcels));
    const resent = this.#overdue.size > 0 && parcels.some(({ token }) => this.#overdue.has(token));
    const receipts = resent ? this.#resend(wire, parcels) : this.#publish(wire, parcels);
    return new Promise((resolve, reject) => {
      const giveUp = (): void => {
        stopWaiting();
        this.#remember(parcels, receipts);
        reject(this.#line.problem ?? unavailable(`RabbitMQ confirmed nothing for ${CONFIRM_TIME} ms`));
      };
      const cancel = after(CONFIRM_TIME, () => {
        giveUp();
        if (resent && !this.#line.problem)
          this.#abandon(wire, unavailable(`RabbitMQ confirmed nothing for ${2 * CONFIRM_TIME} ms`));
      });
      const stopWaiting = (): void => {
        cancel();
        this.#waiting.delete(giveUp);
      };
      this.#waiting.add(giveUp);
      void receipts.then((settled) => {
        stopWaiting();
        resolve(settled);
      });
    });
  }

  /** False if the message reached no queue. */
  async sendJson(exchange: string, key: string, value: unknown, more?: Options.Publish): Promise<boolean> {
    const token = newToken();
    const options = { contentType: "application/json", persistent: true, mandatory: true, messageId: token, ...more };
    const [receipt] = await this.send([{ exchange, key, content: Buffer.from(JSON.stringify(value)), options, token }]);
    if (receipt instanceof LanebusError) throw receipt;
    return receipt === undefined;
  }

  /** A channel that first meets a queue while it has no leader can go on waiting, or refusing, long after. */
  #abandon(wire: Wire, reason: LanebusError): void {
    if (wire === this.#wire) void wire.close(reason);
  }

  async #open(): Promise<void> {
    const opening = this.#openWire();
    if (!(await endsWithin(CONFIRM_TIME, opening)))
      throw this.#line.problem ?? unavailable("RabbitMQ opened no channel");
    await opening;
  }

  readonly #openWire = singleFlight(async (): Promise<void> => {
    // What the old channel still holds must not land after the resends.
    await this.#lastGone;
    const straggler = this.#straggler;
    // A connection that has closed at this end can still be open at the broker's, with messages on their way.
    if (straggler) await awaitAbsence(this.#line, (channel) => channel.checkQueue(straggler), STRAGGLER_TIME);
    this.#straggler = undefined;
    const wire = await this.#line.openConfirming();
    const sign = this.#names.own(`publisher/${newToken()}`);
    const { channel } = wire;
    await wire.race(Promise.all([channel.assertQueue(sign, PRIVATE), channel.consume(sign, ignore)]));
    this.#wire = wire;
    this.#lastGone = wire.gone;
    channel.on("return", ({ properties }: Message) => this.#returned.add(properties.messageId));
    onAbort(wire.ended, () => {
      if (this.#unconfirmed.size > 0) this.#straggler = sign;
      this.#ended(wire.ended.reason as LanebusError);
    });
  });

  #ended(reason: LanebusError): void {
    const limit = /larger than (?:configured )?max size (\d+)/.exec(reason.message)?.[1];
    this.#wire = undefined;
    this.#returned.clear();
    if (limit) this.maxSize = Number(limit);
    if (hasReply(reason, Reply.notFound)) this.onMissing();
    // One large message fails all that were behind it. On the resend, it alone is refused.
    const error = limit || reason.code === "OWNERSHIP_LOST" ? new LanebusError("UNAVAILABLE", reason.message) : reason;
    for (const end of [...this.#unconfirmed]) end(error);
  }

  #publish(wire: Wire<ConfirmChannel>, parcels: readonly Parcel[]): Promise<Receipt[]> {
    return new Promise((resolve) => {
      const receipts = new Array<Receipt | null>(parcels.length).fill(null);
      let left = parcels.length;
      const end = (reason?: LanebusError): void => {
        this.#unconfirmed.delete(end);
        resolve(reason ? receipts.map((receipt) => (receipt === null ? reason : receipt)) : (receipts as Receipt[]));
      };
      const settle = (index: number, receipt: Receipt): void => {
        receipts[index] = receipt;
        if (--left === 0) end();
      };
      this.#unconfirmed.add(end);
      if (left === 0) end();
      parcels.forEach(({ exchange, key, content, options, token }, index) => {
        const confirmed = (error: Error | null): void => {
          if (!error) settle(index, options.mandatory && this.#returned.delete(token) ? "returned" : undefined);
          else if (error.message === "message nacked") afterUnref(REFUSAL_PAUSE, () => this.#abandon(wire, refused()));
        };
        try {
          wire.channel.publish(exchange, key, content, options, confirmed);
        } catch (error) {
          settle(index, translate(error));
        }
      });
    });
  }

  #resend(wire: Wire<ConfirmChannel>, parcels: readonly Parcel[]): Promise<Receipt[]> {
    const alone = (parcel: Parcel): Promise<Receipt> => this.#publish(wire, [parcel]).then(([receipt]) => receipt);
    return Promise.all(parcels.map((parcel) => this.#overdue.get(parcel.token) ?? alone(parcel)));
  }

  #remember(parcels: readonly Parcel[], receipts: Promise<Receipt[]>): void {
    parcels.forEach(({ token }, index) => {
      if (this.#overdue.has(token)) return;
      const receipt = receipts.then((settled) => settled[index]);
      const forget = (): unknown => this.#overdue.delete(token);
      this.#overdue.set(token, receipt);
      void receipt.then((failure) => (failure ? forget() : afterUnref(LATE_CONFIRM_MEMORY, forget)));
    });
  }
}

/** AMQP does not say which of the two it is, and an election passes. */
function refused(): LanebusError {
  return new LanebusError(
    "UNAVAILABLE",
    "A queue refused the event: it is full, or has no leader. Check the cluster's nodes, and any policy that limits its length.",
  );
}
