import type { ConfirmChannel, Message, Options } from "amqplib";
import { LanebusError } from "../../../errors.ts";
import { unavailable } from "../../../port/errors.ts";
import { ignore, onAbort, singleFlight } from "../../../support/async.ts";
import { ChurnSet } from "../../../support/churn.ts";
import { after, afterUnref } from "../../../support/time.ts";
import { newToken } from "../../../support/token.ts";
import type { Names } from "../storage/names.ts";
import { PRIVATE } from "../storage/topology.ts";
import { hasReply, inTime, Reply, translate } from "./errors.ts";
import { NACKED, SIZE_LIMIT } from "./internals.ts";
import type { ManagedChannel } from "./managed-channel.ts";
import type { ManagedConnection } from "./managed-connection.ts";

const CONFIRM_TIME = 5000;
/** The broker drops a silent connection within three heartbeats. */
const STRAGGLER_TIME = 20_000;
const LATE_CONFIRM_MEMORY = 60_000;
/** Each resend of a refused event gives the other groups another copy, so they are kept few. */
const REFUSAL_PAUSE = 2000;
/** The default limit of RabbitMQ 3. It does not tell its own until a message passes it. */
const LARGEST_MESSAGE = 128 * 1024 * 1024;

export interface OutgoingMessage {
  readonly exchange: string;
  readonly key: string;
  readonly content: Buffer;
  /** With `mandatory`, `messageId` must be the token. */
  readonly options: Options.Publish;
  readonly token: string;
}

/** "returned" means that a mandatory message reached no queue. */
export type Confirm = LanebusError | "returned" | undefined;

/** Publishes, with confirms. */
export class ConfirmPublisher {
  maxSize: number = LARGEST_MESSAGE;
  /** Told when an exchange turns out to be gone. */
  onMissing: () => void = ignore;
  readonly #connection: ManagedConnection;
  readonly #names: Names;
  readonly #returned = new Set<string>();
  /** For each batch that waits for confirms, what ends it with the channel. */
  readonly #unconfirmed = new ChurnSet<(reason: LanebusError) => void>();
  /** For each caller that waits, what sends it away. */
  readonly #waiting = new ChurnSet<() => void>();
  /** Messages that were given up on, but are still on their way. A resend waits for these, and makes no copy. */
  readonly #overdue = new Map<string, Promise<Confirm>>();
  #channel: ManagedChannel<ConfirmChannel> | undefined;
  #lastGone: Promise<void> | undefined;
  /** The queue that lasts as long as the last channel, if that ended with messages unconfirmed. */
  #straggler: string | undefined;

  constructor(connection: ManagedConnection, names: Names) {
    this.#connection = connection;
    this.#names = names;
    connection.onBlocked = (): void => {
      for (const giveUp of [...this.#waiting]) giveUp();
    };
  }

  /** Why nothing can be sent just now. */
  get problem(): LanebusError | undefined {
    return this.#connection.problem;
  }

  /** Settles within seconds. */
  send(messages: readonly OutgoingMessage[]): Promise<Confirm[]> {
    if (this.#connection.problem) return Promise.reject(this.#connection.problem);
    const channel = this.#channel;
    if (!channel) {
      const fault = (): LanebusError => this.#connection.problem ?? unavailable("RabbitMQ opened no channel");
      return inTime(this.#open(), fault).then(() => this.send(messages));
    }
    const resent = this.#overdue.size > 0 && messages.some(({ token }) => this.#overdue.has(token));
    const confirms = resent ? this.#resend(channel, messages) : this.#publish(channel, messages);
    return new Promise((resolve, reject) => {
      const giveUp = (): void => {
        stopWaiting();
        this.#remember(messages, confirms);
        reject(this.#connection.problem ?? unavailable(`RabbitMQ confirmed nothing for ${CONFIRM_TIME} ms`));
      };
      const cancel = after(CONFIRM_TIME, () => {
        giveUp();
        // A caller that tries again with new messages would otherwise wait on this channel for ever.
        const cancelAbandoning = afterUnref(resent ? 0 : CONFIRM_TIME, () => {
          if (!this.#connection.problem)
            this.#abandon(channel, unavailable(`RabbitMQ confirmed nothing for ${2 * CONFIRM_TIME} ms`));
        });
        void confirms.then(cancelAbandoning);
      });
      const stopWaiting = (): void => {
        cancel();
        this.#waiting.delete(giveUp);
      };
      this.#waiting.add(giveUp);
      void confirms.then((settled) => {
        stopWaiting();
        resolve(settled);
      });
    });
  }

  /** False if the message reached no queue. */
  async sendJson(exchange: string, key: string, value: unknown, more?: Options.Publish): Promise<boolean> {
    const token = newToken();
    const options = { contentType: "application/json", persistent: true, mandatory: true, messageId: token, ...more };
    const [confirm] = await this.send([{ exchange, key, content: Buffer.from(JSON.stringify(value)), options, token }]);
    if (confirm instanceof LanebusError) throw confirm;
    return confirm === undefined;
  }

  /** A channel that first meets a queue while it has no leader can go on waiting, or refusing, long after. */
  #abandon(channel: ManagedChannel, reason: LanebusError): void {
    if (channel === this.#channel) void channel.close(reason);
  }

  readonly #open = singleFlight(async (): Promise<void> => {
    // What the old channel still holds must not land after the resends.
    await this.#lastGone;
    const straggler = this.#straggler;
    // A connection that has closed at this end can still be open at the broker's, with messages on their way.
    if (straggler) await this.#connection.exclusiveQueues.awaitRelease(straggler, STRAGGLER_TIME);
    this.#straggler = undefined;
    const channel = await this.#connection.openConfirming();
    const marker = this.#names.own(`publisher/${newToken()}`);
    const { amqp } = channel;
    await channel.race(Promise.all([amqp.assertQueue(marker, PRIVATE), amqp.consume(marker, ignore)]));
    this.#channel = channel;
    this.#lastGone = channel.gone;
    amqp.on("return", ({ properties }: Message) => this.#returned.add(properties.messageId));
    onAbort(channel.ended, () => {
      if (this.#unconfirmed.size > 0) this.#straggler = marker;
      this.#ended(channel.ended.reason as LanebusError);
    });
  });

  #ended(reason: LanebusError): void {
    const limit = SIZE_LIMIT.exec(reason.message)?.[1];
    this.#channel = undefined;
    this.#returned.clear();
    if (limit) this.maxSize = Number(limit);
    if (hasReply(reason, Reply.notFound)) this.onMissing();
    // One large message fails all that were behind it. On the resend, it alone is refused.
    const error = limit || reason.code === "OWNERSHIP_LOST" ? new LanebusError("UNAVAILABLE", reason.message) : reason;
    for (const end of [...this.#unconfirmed]) end(error);
  }

  #publish(channel: ManagedChannel<ConfirmChannel>, messages: readonly OutgoingMessage[]): Promise<Confirm[]> {
    return new Promise((resolve) => {
      const confirms = new Array<Confirm | null>(messages.length).fill(null);
      let left = messages.length;
      const end = (reason?: LanebusError): void => {
        this.#unconfirmed.delete(end);
        resolve(reason ? confirms.map((confirm) => (confirm === null ? reason : confirm)) : (confirms as Confirm[]));
      };
      const settle = (index: number, confirm: Confirm): void => {
        confirms[index] = confirm;
        if (--left === 0) end();
      };
      this.#unconfirmed.add(end);
      if (left === 0) end();
      messages.forEach(({ exchange, key, content, options, token }, index) => {
        const confirmed = (error: Error | null): void => {
          if (!error) settle(index, options.mandatory && this.#returned.delete(token) ? "returned" : undefined);
          else if (NACKED.test(error.message)) afterUnref(REFUSAL_PAUSE, () => this.#abandon(channel, refused()));
        };
        try {
          channel.amqp.publish(exchange, key, content, options, confirmed);
        } catch (error) {
          settle(index, translate(error));
        }
      });
    });
  }

  #resend(channel: ManagedChannel<ConfirmChannel>, messages: readonly OutgoingMessage[]): Promise<Confirm[]> {
    const alone = (outgoing: OutgoingMessage): Promise<Confirm> =>
      this.#publish(channel, [outgoing]).then(([confirm]) => confirm);
    return Promise.all(messages.map((outgoing) => this.#overdue.get(outgoing.token) ?? alone(outgoing)));
  }

  #remember(messages: readonly OutgoingMessage[], confirms: Promise<Confirm[]>): void {
    messages.forEach(({ token }, index) => {
      if (this.#overdue.has(token)) return;
      const confirm = confirms.then((settled) => settled[index]);
      const forget = (): unknown => this.#overdue.delete(token);
      this.#overdue.set(token, confirm);
      void confirm.then((failure) => (failure ? forget() : afterUnref(LATE_CONFIRM_MEMORY, forget)));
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
