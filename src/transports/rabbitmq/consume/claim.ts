import type { Message } from "amqplib";
import type { LanebusError } from "../../../errors.ts";
import type { AssignmentController } from "../../../kit/assignment.ts";
import { type Claim, type Delivery, type FetchLimit, type History, MAX_WINDOW } from "../../../port/transport.ts";
import { Condition, onAbort } from "../../../support/async.ts";
import { endsWithin } from "../../../support/time.ts";
import { translate } from "../client/errors.ts";
import type { Wire } from "../client/wire.ts";
import type { Occupancy } from "../membership/occupancy.ts";
import type { CrashMark } from "../state/starts.ts";
import { Acks } from "./acks.ts";
import type { Attempts } from "./attempts.ts";
import { ForeignDelivery, INCARNATION, identityOf, OwnDelivery, returnsOf } from "./message.ts";
import { Rescue, RescuedMessage, type RescueSetup } from "./rescue.ts";
import { Spool } from "./spool.ts";

/** A read takes no trip to the broker, and what the engine has read takes twice the memory or more. */
const READ_BYTES = 128 * 1024;
const UPKEEP_INTERVAL = 1000;
const RECORDING_TIME = 1500;
const LOADING_TIME = 5000;
/** Returned messages come in one run, and nothing marks its end. */
const LAST_RETURN_TIME = 200;

export interface Source {
  readonly queue: string;
  readonly partition: number | undefined;
  /** Whether other software fills it. */
  readonly foreign: boolean;
  /** Set if this instance alone reads it. It must be the same for every reader: a smaller one would reorder returns. */
  readonly prefetch: number | undefined;
}

export interface ClaimSetup {
  readonly source: Source;
  readonly wire: Wire;
  readonly controller: AssignmentController;
  readonly mark: CrashMark;
  /** For a queue that passes from one instance to another. */
  readonly occupancy: Occupancy | undefined;
  /** It outlives the claim. */
  readonly attempts: Attempts;
  readonly holdTime: number;
  /** For a foreign source. */
  readonly rescue: RescueSetup | undefined;
  /** Whether an incarnation is that of a deleted group of the same name. */
  isBygone(incarnation: string): boolean;
  report(error: LanebusError): void;
}

/** One channel's reading of one queue. */
export abstract class QueueClaim implements Claim {
  readonly exclusive: boolean;
  readonly partition: number | undefined;
  readonly draining: AbortSignal;
  readonly lost: AbortSignal;
  readonly acks: Acks;
  protected readonly setup: ClaimSetup;
  protected readonly rescue: Rescue | undefined;
  /** Deliveries that the engine has had no room for yet. */
  protected readonly unread: Spool;
  protected readonly arrived: Condition = new Condition();
  readonly #upkeep: NodeJS.Timeout;
  /** The deliveries in hand that have an entry in `attempts`, with its key. */
  readonly #failed = new Map<Delivery, string>();
  #redeliveredInHand = 0;
  #entered = false;
  #loading: Promise<unknown> | undefined;

  constructor(setup: ClaimSetup) {
    const { source, wire, controller, holdTime } = setup;
    this.setup = setup;
    this.exclusive = source.prefetch !== undefined;
    this.partition = source.partition;
    this.draining = controller.draining;
    this.lost = controller.lost;
    this.acks = new Acks(wire, (source.prefetch ?? 0) / 8);
    this.unread = this.newSpool();
    this.rescue = setup.rescue && new Rescue(setup.rescue, this.acks, controller, this.newSpool());
    this.#upkeep = setInterval(() => this.upkeep(), Math.min(UPKEEP_INTERVAL, holdTime / 4)).unref();
    onAbort(wire.ended, () => clearInterval(this.#upkeep));
    onAbort(controller.draining, this.arrived.notify);
    wire.onDelivery = (message): void => {
      this.acks.received(message);
      this.receive(message);
    };
  }

  /** Rejects if the queue is not there. */
  abstract start(): Promise<void>;
  /** Sees to it that the broker sends what there is room for. */
  protected abstract request(room: FetchLimit): void;
  protected abstract receive(message: Message): void;
  protected abstract awaitAcks(): Promise<unknown>;

  held(): boolean {
    return this.setup.controller.held();
  }

  async read(room: FetchLimit): Promise<readonly Delivery[]> {
    while (!this.draining.aborted) {
      this.request(room);
      if (this.unread.length > 0) break;
      await this.arrived.wait();
    }
    if (!this.#entered && !this.draining.aborted) await this.#enter();
    if (this.draining.aborted) return [];
    const { source, mark, attempts } = this.setup;
    const messages: Message[] = [];
    const mostBytes = Math.min(room.bytes, READ_BYTES);
    let bytes = 0;
    while (this.unread.length > 0 && messages.length < room.events && bytes < mostBytes) bytes += this.#take(messages);
    if (messages.some(({ fields }) => fields.redelivered)) {
      const isFirst = !this.#loading;
      this.#loading ??= endsWithin(LOADING_TIME, attempts.load());
      await Promise.all([mark.place(), this.#loading]);
      if (isFirst && this.exclusive && attempts.any)
        await this.#takeReturned(messages, { events: room.events + (room.spare ?? 0), bytes: room.bytes - bytes });
    }
    return messages.map((message) =>
      source.foreign || message instanceof RescuedMessage
        ? new ForeignDelivery(message, mark.found && message.fields.redelivered)
        : new OwnDelivery(message),
    );
  }

  ack(delivery: Delivery): void {
    const message = delivery.raw as Message;
    const { attempts } = this.setup;
    if (this.lost.aborted) return;
    this.acks.ack(message);
    if (this.#failed.size > 0 && this.#failed.has(delivery)) {
      attempts.delete(this.#failed.get(delivery) as string);
      this.#failed.delete(delivery);
    }
    if (message.fields.redelivered) this.#redeliveredInHand--;
  }

  history(delivery: Delivery): History | undefined {
    const message = delivery.raw as Message;
    const returns = returnsOf(message);
    if (returns === 0) return undefined;
    const { attempts, mark } = this.setup;
    const digest = attempts.any ? identityOf(delivery) : "";
    const count = attempts.get(digest);
    if (count !== undefined) this.#failed.set(delivery, digest);
    // The broker counts a handover as a return too, and the first crash leaves no mark to tell it by.
    return { attempts: count ?? 0, crashes: mark.found ? returns : 1 };
  }

  recordAttempts(delivery: Delivery, count: number): void {
    const { attempts } = this.setup;
    const digest = this.#failed.get(delivery) ?? identityOf(delivery);
    this.#failed.set(delivery, digest);
    attempts.set(digest, count);
  }

  /** An ack is the end of a message, so one with no handler is never dropped. */
  mustKeep(): boolean {
    return true;
  }

  /** Makes the acks stick. The channel may then be closed. */
  async finish(): Promise<void> {
    const { wire, mark, source, attempts } = this.setup;
    if (this.rescue && !this.lost.aborted) {
      // Once the queue has answered, what it sent before is here. So even the shortest of readings rescues.
      await wire.race(wire.channel.checkQueue(source.queue));
      await wire.race(this.rescue.end());
    }
    this.acks.flush();
    if (this.lost.aborted) return;
    const recorded = endsWithin(RECORDING_TIME, Promise.all([mark.remove(), attempts.save()]));
    await Promise.all([this.acks.used && wire.race(this.awaitAcks()), recorded]);
  }

  protected newSpool(): Spool {
    const { wire, source, report } = this.setup;
    return new Spool(wire, source.prefetch ?? MAX_WINDOW, report);
  }

  /** Lets the engine read a message. */
  protected offer(message: Message): void {
    this.unread.push(message);
    this.arrived.notify();
  }

  /** Adds the next unread message to `messages`, unless it is to be passed over, and gives the bytes added. */
  #take(messages: Message[]): number {
    const message = this.unread.shift();
    if (!message) return 0;
    const incarnation: unknown = message.properties.headers?.[INCARNATION];
    if (!this.setup.source.foreign && typeof incarnation === "string" && this.setup.isBygone(incarnation)) {
      this.acks.ack(message);
      return 0;
    }
    messages.push(message);
    if (message.fields.redelivered) this.#redeliveredInHand++;
    return message.content.length;
  }

  /** Takes all that the last reader returned, if they fit, so that no early version overtakes a retry that is unread. */
  async #takeReturned(messages: Message[], room: FetchLimit): Promise<void> {
    for (let bytes = 0; messages.length < room.events && bytes < room.bytes; bytes += this.#take(messages)) {
      if (this.unread.length === 0) await this.arrived.waitAtMost(LAST_RETURN_TIME);
      if (this.draining.aborted || !this.unread.first?.fields.redelivered) return;
    }
  }

  /** Returned messages come first, so the first one tells whether there are any. */
  async #enter(): Promise<void> {
    const { occupancy, wire } = this.setup;
    this.#entered = true;
    if (!occupancy) return;
    const inherited = (this.unread.first as Message).fields.redelivered;
    const entering = wire.race(occupancy.enter(wire, inherited, this.draining));
    await entering.catch((error: unknown) => wire.close(translate(error)));
  }

  protected upkeep(): void {
    const { controller, mark, holdTime, attempts } = this.setup;
    // The broker ends a channel that holds a delivery for too long. Giving all back first restarts that clock.
    if (this.acks.age > holdTime) controller.drain();
    if (this.#redeliveredInHand === 0) void mark.remove();
    attempts.saveInPassing();
  }
}

/** The reading of a queue with a single active consumer. It never nacks or cancels, since either would break order. */
export class SoleClaim extends QueueClaim {
  async start(): Promise<void> {
    const { wire, source } = this.setup;
    await wire.subscribe(source.queue, source.prefetch as number);
  }

  protected request(): void {}

  protected receive(message: Message): void {
    this.offer(message);
  }

  protected awaitAcks(): Promise<void> {
    return this.setup.wire.awaitAcks(this.setup.source.queue);
  }
}
