import type { Message } from "amqplib";
import { BrokerClock } from "../../../kit/broker-clock.ts";
import { ignore } from "../../../support/async.ts";
import { endsWithin } from "../../../support/time.ts";
import { newToken } from "../../../support/token.ts";
import { PRIVATE } from "../storage/topology.ts";
import type { ManagedChannel } from "./managed-channel.ts";
import type { Session } from "./session.ts";

const READING_TIME = 3000;
const READING_INTERVAL = 10 * 60_000;
/** The broker gives whole seconds, so a smaller difference says nothing. */
const TOLERANCE = 1000;
/** The most that an envelope's time may be out, if it is to stand for the broker's. */
const ENVELOPE_TOLERANCE = 100;

/** This host's clock as at the last reading, unless that was far from the broker's, which shows when a message expires. */
export class RabbitClock extends BrokerClock {
  readonly #session: Session;
  #corrects = false;

  constructor(session: Session) {
    super();
    this.#session = session;
  }

  override now(): number {
    return Math.round(super.now());
  }

  /** Whether this host's clock has ever been wrong. An envelope that was written then may be sent after it is put right. */
  get corrects(): boolean {
    this.#corrects ||= Math.abs(Date.now() - this.now()) > ENVELOPE_TOLERANCE;
    return this.#corrects;
  }

  /** Without an answer, as during an alarm, the clock stays as it was. */
  read(): Promise<void> {
    return this.#session.connection.use((channel) => this.#read(channel)).catch(ignore);
  }

  follow(): Promise<void> {
    return this.keep(() => this.read(), READING_INTERVAL, this.#session.closed);
  }

  async #read(channel: ManagedChannel): Promise<void> {
    const { names, publisher } = this.#session;
    const { amqp } = channel;
    const [there, back] = [`clock/${newToken()}`, `clock/${newToken()}`];
    const expiry = { messageTtl: 0, expires: 60_000, deadLetterExchange: names.control, deadLetterRoutingKey: back };
    for (const key of [there, back]) {
      await amqp.assertQueue(names.own(key), key === there ? { ...PRIVATE, ...expiry } : PRIVATE);
      await amqp.bindQueue(names.own(key), names.control, key);
    }
    const expired = new Promise<Message>((resolve) => {
      channel.onDelivery = resolve;
    });
    await channel.subscribe(names.own(back), 1);
    const sentAt = performance.now();
    await publisher.sendJson(names.control, there, null, { persistent: false });
    if (await endsWithin(READING_TIME, channel.race(expired))) {
      const time = Number((await expired).properties.headers?.["x-death"]?.[0]?.time.value) * 1000 + 500;
      const [host, took] = [Date.now(), performance.now() - sentAt];
      const far = time < host - took - TOLERANCE || time > host + TOLERANCE;
      this.#corrects = this.corrects || far;
      this.set(far ? time + took / 2 : host);
    }
    await amqp.deleteQueue(names.own(there));
  }
}
