import type { Message } from "amqplib";
import { LanebusError } from "../../../errors.ts";
import { unavailable } from "../../../port/errors.ts";
import type { Assignment, GroupSpec } from "../../../port/transport.ts";
import { ignore } from "../../../support/async.ts";
import { sleep } from "../../../support/time.ts";
import { newToken } from "../../../support/token.ts";
import type { OutgoingMessage } from "../client/confirm-publisher.ts";
import { translate } from "../client/errors.ts";
import type { Acks } from "../consume/acks.ts";
import type { DiskBuffer } from "../consume/disk-buffer.ts";
import type { Services } from "../services.ts";
import { originOf, returnsOf } from "../storage/message.ts";
import { ORIGIN_SIZE } from "./message.ts";

/** Half of the delivery limit that RabbitMQ 4 gives a quorum queue by default. */
const MANY_RETURNS = 10;
/** A message that has come back this often has missed several chances to be moved. */
const TOO_MANY_RETURNS = 15;
const BATCH_SIZE = 256;
const BATCH_BYTES = 4 * 1024 * 1024;
const RETRY_PAUSE = 500;
/**
 * Every restart and handover counts against the delivery limit of an external quorum queue, for each message in hand,
 * and past the limit the broker drops the message. So one that has come back often is copied to the group, then acked.
 */
export class Rescue {
  /** Told when `isMoving` turns false. */
  onMoved: () => void = ignore;
  /** The queue of the group that takes the copies. It has no delivery limit. */
  readonly to: string;
  readonly #services: Services;
  readonly #spec: GroupSpec;
  readonly #acks: Acks;
  readonly #assignment: Assignment;
  readonly #waiting: DiskBuffer;
  /** Those that are being sent, with their copies. */
  readonly #batch: [Message, OutgoingMessage][] = [];
  readonly #token = newToken();
  #moving: Promise<void> | undefined;
  #ended = false;
  #reported = false;

  constructor(services: Services, spec: GroupSpec, acks: Acks, assignment: Assignment, waiting: DiskBuffer) {
    this.to = services.registry.topologyOf(spec).rescued ?? services.names.ofGroup(spec.name, undefined);
    this.#services = services;
    this.#spec = spec;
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
    const { publisher } = this.#services;
    const outgoing = this.#outgoingOf(message);
    // Only consuming can end an alarm, so it must not wait for a publish.
    if (publisher.problem || outgoing.content.length > publisher.maxSize) {
      if (returnsOf(message) >= TOO_MANY_RETURNS) this.#report(publisher.problem?.message ?? "It is too large.");
      return undefined;
    }
    this.#waiting.push(message);
    this.#moving ??= this.#move();
    return outgoing.token;
  }

  /** Finishes what it has taken, unless the broker fails, and takes no more. */
  async end(): Promise<void> {
    await this.#moving;
    this.#ended = true;
  }

  #outgoingOf(message: Message): OutgoingMessage {
    const { content, fields } = message;
    const origin = Buffer.from(originOf(message));
    const token = `${this.#token}-${fields.deliveryTag}`;
    const options = { persistent: true, mandatory: true, messageId: token, headers: { [ORIGIN_SIZE]: origin.length } };
    return {
      exchange: this.#services.names.control,
      key: this.to,
      content: Buffer.concat([origin, content]),
      options,
      token,
    };
  }

  async #move(): Promise<void> {
    const { connection, names, registry } = this.#services;
    const { draining, lost } = this.#assignment;
    const goesOn = (): boolean => this.#batch.length + this.#waiting.length > 0 && !this.#ended && !lost.aborted;
    while (goesOn()) {
      try {
        await registry.ensure();
        await connection.use(({ amqp }) => amqp.bindQueue(this.to, names.control, this.to));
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
    if (this.#batch.length === 0) this.#fillBatch();
    const confirms = await this.#services.publisher.send(this.#batch.map(([, outgoing]) => outgoing));
    for (const confirm of confirms) {
      if (confirm) throw confirm === "returned" ? unavailable(`The queue "${this.to}" was not bound`) : confirm;
      this.#acks.ack((this.#batch.shift() as [Message, OutgoingMessage])[0]);
    }
    // A long move can outlast a stop, and each ack that still waited then would leave its message in both queues.
    this.#acks.flush();
  }

  #fillBatch(): void {
    // The broker can refuse one copy and take the next, so ordered ones go one at a time.
    const size = this.#spec.mode === "ordered" ? 1 : BATCH_SIZE;
    for (let bytes = 0; this.#batch.length < size && bytes < BATCH_BYTES; ) {
      const message = this.#waiting.shift();
      if (!message) return;
      this.#batch.push([message, this.#outgoingOf(message)]);
      bytes += message.content.length;
    }
  }

  #report(why: string): void {
    const message = `A message has gone back to the external queue "${this.#spec.external}" ${MANY_RETURNS} times or more, and could not be moved out of reach of that queue's delivery limit. ${why}`;
    if (!this.#reported) this.#services.report(new LanebusError("BROKER_REFUSED", message));
    this.#reported = true;
  }
}
