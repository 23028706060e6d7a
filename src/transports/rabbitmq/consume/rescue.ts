import type { Message } from "amqplib";
import { LanebusError } from "../../../errors.ts";
import { unavailable } from "../../../port/errors.ts";
import type { Assignment } from "../../../port/transport.ts";
import { ignore } from "../../../support/async.ts";
import { stringifyLossless } from "../../../support/lossless-json.ts";
import { sleep } from "../../../support/time.ts";
import { newToken } from "../../../support/token.ts";
import { translate } from "../client/errors.ts";
import type { Parcel } from "../publish/outlet.ts";
import type { Access } from "../state/record-queue.ts";
import type { Acks } from "./acks.ts";
import { returnsOf, reviveMessage } from "./message.ts";
import type { Spool } from "./spool.ts";

/** Half of the delivery limit that RabbitMQ 4 gives a quorum queue by default. */
const MANY_RETURNS = 10;
/** A message that has come back this often has missed several chances to be moved. */
const TOO_MANY_RETURNS = 15;
const BATCH_SIZE = 256;
const BATCH_BYTES = 4 * 1024 * 1024;
const RETRY_PAUSE = 500;
/** The body is led by this many bytes of JSON. Properties such as `expiration` and `userId` would act if they were set. */
const ORIGIN_SIZE = "lanebus-origin-size";

/** An external message as it first came, but with the tag of its delivery from the group's own queue. */
export class RescuedMessage implements Message {
  readonly content: Buffer;
  readonly fields: Message["fields"];
  readonly properties: Message["properties"];

  constructor({ content, fields }: Message, originSize: number) {
    const original = reviveMessage(content.toString("utf8", 0, originSize), content.subarray(originSize));
    this.content = original.content;
    this.fields = { ...original.fields, deliveryTag: fields.deliveryTag };
    this.properties = original.properties;
  }
}

/** For a message from one of the group's own queues. */
export function unwrap(message: Message): Message {
  const originSize = message.properties.headers?.[ORIGIN_SIZE];
  try {
    return typeof originSize === "number" ? new RescuedMessage(message, originSize) : message;
  } catch {
    // Not written by lanebus, so it becomes a dead letter like any unreadable event.
    return message;
  }
}

export interface RescueSetup {
  readonly access: Access;
  /** The external queue. */
  readonly from: string;
  /** A queue of the group, which has no delivery limit. */
  readonly to: string;
  /** The broker can refuse one copy and take the next, so ordered ones go one at a time. */
  readonly ordered: boolean;
  /** Declares whatever the namespace lacks. */
  ensure(): Promise<void>;
  /** Declares whatever the group lacks, unless it has been deleted. */
  repair(): Promise<unknown>;
}

/**
 * Every restart and handover counts against the delivery limit of an external quorum queue, for each message in hand,
 * and past the limit the broker drops the message. So one that has come back often is copied to the group, then acked.
 */
export class Rescue {
  /** Told when `isMoving` turns false. */
  onMoved: () => void = ignore;
  readonly #setup: RescueSetup;
  readonly #acks: Acks;
  readonly #assignment: Assignment;
  readonly #waiting: Spool;
  /** Those that are being sent, with their copies. */
  readonly #batch: [Message, Parcel][] = [];
  readonly #token = newToken();
  #moving: Promise<void> | undefined;
  #ended = false;
  #reported = false;

  constructor(setup: RescueSetup, acks: Acks, assignment: Assignment, waiting: Spool) {
    this.#setup = setup;
    this.#acks = acks;
    this.#assignment = assignment;
    this.#waiting = waiting;
  }

  /** While it is, a copy that has arrived may still be sent again. */
  get isMoving(): boolean {
    return this.#moving !== undefined;
  }

  /** Gives the `messageId` of the copy to come, or undefined if the message stays. Copies keep the order of the calls. */
  take(message: Message): string | undefined {
    if (returnsOf(message) < MANY_RETURNS || this.#ended) return undefined;
    const { outlet } = this.#setup.access;
    const parcel = this.#parcelOf(message);
    // Only consuming can end an alarm, so it must not wait for a publish.
    if (outlet.problem || parcel.content.length > outlet.maxSize) {
      if (returnsOf(message) >= TOO_MANY_RETURNS) this.#report(outlet.problem?.message ?? "It is too large.");
      return undefined;
    }
    this.#waiting.push(message);
    this.#moving ??= this.#move();
    return parcel.token;
  }

  /** Finishes what it has taken, unless the broker fails, and takes no more. */
  async end(): Promise<void> {
    await this.#moving;
    this.#ended = true;
  }

  #parcelOf({ content, fields, properties }: Message): Parcel {
    const { access, to } = this.#setup;
    const origin = Buffer.from(stringifyLossless({ fields, properties }));
    const token = `${this.#token}-${fields.deliveryTag}`;
    const options = { persistent: true, mandatory: true, messageId: token, headers: { [ORIGIN_SIZE]: origin.length } };
    return { exchange: access.names.control, key: to, content: Buffer.concat([origin, content]), options, token };
  }

  async #move(): Promise<void> {
    const { access, to, ensure } = this.#setup;
    const { draining, lost } = this.#assignment;
    const goesOn = (): boolean => this.#batch.length + this.#waiting.length > 0 && !this.#ended && !lost.aborted;
    while (goesOn()) {
      try {
        await ensure();
        await access.line.use(({ channel }) => channel.bindQueue(to, access.names.control, to));
        while (goesOn()) await this.#moveBatch();
      } catch (error) {
        // Giving the messages back would only use up their deliveries, so they wait here.
        this.#ended = draining.aborted;
        if (!this.#ended) this.#report(translate(error).message);
        await sleep(RETRY_PAUSE, draining);
      }
    }
    this.#moving = undefined;
    this.onMoved();
  }

  async #moveBatch(): Promise<void> {
    const { access, to } = this.#setup;
    if (this.#batch.length === 0) this.#fillBatch();
    const receipts = await access.outlet.send(this.#batch.map(([, parcel]) => parcel));
    for (const receipt of receipts) {
      if (receipt) throw receipt === "returned" ? unavailable(`The queue "${to}" was not bound`) : receipt;
      this.#acks.ack((this.#batch.shift() as [Message, Parcel])[0]);
    }
    // A long move can outlast a stop, and each ack that still waited then would leave its message in both queues.
    this.#acks.flush();
  }

  #fillBatch(): void {
    const size = this.#setup.ordered ? 1 : BATCH_SIZE;
    for (let bytes = 0; this.#batch.length < size && bytes < BATCH_BYTES; ) {
      const message = this.#waiting.shift();
      if (!message) return;
      this.#batch.push([message, this.#parcelOf(message)]);
      bytes += message.content.length;
    }
  }

  #report(why: string): void {
    const { access, from } = this.#setup;
    const message = `A message has gone back to the external queue "${from}" ${MANY_RETURNS} times or more, and could not be moved out of reach of that queue's delivery limit. ${why}`;
    if (!this.#reported) access.report(new LanebusError("BROKER_REFUSED", message));
    this.#reported = true;
  }
}
