import type { Message } from "amqplib";
import type { AssignmentController } from "../../../kit/assignment.ts";
import {
  type Claim,
  type Delivery,
  type FetchLimit,
  type GroupSpec,
  type History,
  MAX_WINDOW,
} from "../../../port/transport.ts";
import { Condition, onAbort } from "../../../support/async.ts";
import { endsWithin } from "../../../support/time.ts";
import { translate } from "../client/errors.ts";
import { keepIntegersExact } from "../client/internals.ts";
import type { ManagedChannel } from "../client/managed-channel.ts";
import { ExternalDelivery, RescuedMessage } from "../external/message.ts";
import { Rescue } from "../external/rescue.ts";
import type { OwnershipFence } from "../membership/ownership-fence.ts";
import type { GroupJournal } from "../route-store/journal.ts";
import { RabbitRouteStore } from "../route-store/route-store.ts";
import type { WakeUps } from "../route-store/wake-up.ts";
import type { Services } from "../services.ts";
import { INCARNATION, identityOf, OwnDelivery, returnsOf } from "../storage/message.ts";
import { Acks } from "./acks.ts";
import type { AttemptCounts } from "./attempts.ts";
import { CrashMark } from "./crash-mark.ts";
import { DiskBuffer } from "./disk-buffer.ts";

/** A read takes no trip to the broker, and what the engine has read takes twice the memory or more. */
const READ_BYTES = 128 * 1024;
const UPKEEP_INTERVAL = 1000;
const RECORDING_TIME = 1500;
const LOADING_TIME = 5000;
/** Returned messages come in one run, and nothing marks its end. */
const LAST_RETURN_TIME = 200;

export interface QueueSpec {
  readonly queue: string;
  readonly partition: number | undefined;
  /** Whether other software fills it. */
  readonly external: boolean;
  /** Set if this instance alone reads it. It must be the same for every reader: a smaller one would reorder returns. */
  readonly prefetch: number | undefined;
  /** Read for as long as each claim of this one lasts. */
  readonly beside?: QueueSpec;
  /** Without `prefetch`: the most that this instance may ask for. */
  readonly maxCredit?: number;
}

/** What all the claims of one instance of a group share. */
export interface GroupSetup {
  readonly services: Services;
  readonly spec: GroupSpec;
  /** Whether an incarnation is that of a deleted group of the same name. */
  wasDeleted(incarnation: string): boolean;
  readonly journal: GroupJournal;
  readonly wakeUps: WakeUps;
  /** Called when one of lanebus's own queues is gone. */
  repair(queue: string): Promise<void>;
}

interface ChannelClaimSetup extends GroupSetup {
  readonly source: QueueSpec;
  readonly channel: ManagedChannel;
  readonly controller: AssignmentController;
  /** For a queue that passes from one instance to another. */
  readonly fence: OwnershipFence | undefined;
  /** It outlives the claim. */
  readonly attempts: AttemptCounts;
}

/** One channel's reading of one queue. */
export abstract class ChannelClaim implements Claim {
  readonly exclusive: boolean;
  readonly partition: number | undefined;
  readonly draining: AbortSignal;
  readonly lost: AbortSignal;
  readonly acks: Acks;
  readonly store: RabbitRouteStore | undefined;
  protected readonly setup: ChannelClaimSetup;
  protected readonly rescue: Rescue | undefined;
  /** Deliveries that the engine has not read yet. */
  protected readonly unread: DiskBuffer;
  protected readonly arrived: Condition = new Condition();
  readonly #mark: CrashMark;
  /** The deliveries in hand that have an entry in `attempts`, with its key. */
  readonly #failed = new Map<Delivery, string>();
  readonly #startedAt = performance.now();
  #redeliveredInHand = 0;
  #entered = false;
  #loading: Promise<unknown> | undefined;

  constructor(setup: ChannelClaimSetup) {
    const { services, spec, source, channel, controller } = setup;
    this.setup = setup;
    this.exclusive = source.prefetch !== undefined;
    this.partition = source.partition;
    this.draining = controller.draining;
    this.lost = controller.lost;
    this.acks = new Acks(channel, (source.prefetch ?? 0) / 8);
    this.unread = this.newBuffer();
    this.rescue = source.external ? new Rescue(services, spec, this.acks, controller, this.newBuffer()) : undefined;
    this.store = setup.fence && this.#newStore();
    this.#mark = new CrashMark(services.counters, source.queue);
    if (source.external) keepIntegersExact(channel.amqp);
    const upkeep = setInterval(() => this.upkeep(), Math.min(UPKEEP_INTERVAL, services.options.holdTime / 4)).unref();
    onAbort(channel.ended, () => clearInterval(upkeep));
    onAbort(controller.draining, this.arrived.notify);
    channel.onDelivery = (message): void => {
      this.acks.received(message);
      this.receive(message);
    };
  }

  get age(): number {
    return performance.now() - this.#startedAt;
  }

  /** Only a delivery shows that the queue has made this its active consumer. */
  get isServed(): boolean {
    return this.acks.lastTag > 0;
  }

  /** Rejects if the queue is not there. */
  abstract start(): Promise<void>;
  protected abstract receive(message: Message): void;

  held(): boolean {
    return this.setup.controller.held();
  }

  async read(limit: FetchLimit): Promise<readonly Delivery[]> {
    while (!this.draining.aborted) {
      this.request(limit);
      if (this.unread.length > 0) break;
      await this.arrived.wait();
    }
    if (!this.#entered && !this.draining.aborted) await this.#enter(this.unread.first?.fields.redelivered);
    if (this.draining.aborted) return [];
    const { source, attempts } = this.setup;
    const messages: Message[] = [];
    const mostBytes = Math.min(limit.bytes, READ_BYTES);
    let bytes = 0;
    while (this.unread.length > 0 && messages.length < limit.events && bytes < mostBytes) bytes += this.#take(messages);
    if (messages.some(({ fields }) => fields.redelivered)) {
      const isFirst = !this.#loading;
      this.#loading ??= endsWithin(LOADING_TIME, attempts.load());
      await Promise.all([this.#mark.place(), this.#loading]);
      if (isFirst && this.exclusive && attempts.any)
        await this.#takeReturned(messages, { events: limit.events + (limit.spare ?? 0), bytes: limit.bytes - bytes });
    }
    return messages.map((message) =>
      source.external || message instanceof RescuedMessage
        ? new ExternalDelivery(message, this.#mark.found && message.fields.redelivered)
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
    const { attempts } = this.setup;
    const digest = attempts.any ? identityOf(delivery) : "";
    const count = attempts.get(digest);
    if (count !== undefined) this.#failed.set(delivery, digest);
    // The broker counts a handover as a return too, and the first crash leaves no mark to tell it by.
    return { attempts: count ?? 0, crashes: this.#mark.found ? returns : 1 };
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
    const { channel, source, attempts } = this.setup;
    if (!this.lost.aborted) await this.store?.close();
    if (this.rescue && !this.lost.aborted) {
      // Once the queue has answered, what it sent before is here. So even the shortest of readings rescues.
      await channel.race(channel.amqp.checkQueue(source.queue));
      await channel.race(this.rescue.end());
    }
    this.acks.flush();
    if (this.lost.aborted) return;
    const recorded = endsWithin(RECORDING_TIME, Promise.all([this.#mark.remove(), attempts.save()]));
    await Promise.all([this.acks.made > 0 && channel.race(this.awaitAcks()), recorded]);
  }

  /** For a claim with no fixed prefetch: sees to it that the broker sends enough. */
  protected request(_limit: FetchLimit): void {}

  protected awaitAcks(): Promise<void> {
    return this.setup.channel.awaitAcks(this.setup.source.queue);
  }

  /** As `awaitAcks`, while the reading goes on. */
  protected awaitAcksInPassing(): Promise<unknown> {
    return this.awaitAcks();
  }

  protected newBuffer(): DiskBuffer {
    const { services, channel, source } = this.setup;
    return new DiskBuffer(channel, source.prefetch ?? MAX_WINDOW, services.report);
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
    if (!this.setup.source.external && typeof incarnation === "string" && this.setup.wasDeleted(incarnation)) {
      this.acks.ack(message);
      return 0;
    }
    messages.push(message);
    if (message.fields.redelivered) this.#redeliveredInHand++;
    return message.content.length;
  }

  /** Takes all that the last reader returned, if they fit, so that no early version overtakes a retry that is unread. */
  async #takeReturned(messages: Message[], limit: FetchLimit): Promise<void> {
    for (let bytes = 0; messages.length < limit.events && bytes < limit.bytes; bytes += this.#take(messages)) {
      if (this.unread.length === 0) await this.arrived.waitAtMost(LAST_RETURN_TIME);
      if (this.draining.aborted || !this.unread.first?.fields.redelivered) return;
    }
  }

  #newStore(): RabbitRouteStore {
    const { spec, source, channel, wakeUps } = this.setup;
    const firstDelivery = async (): Promise<void> => {
      while (this.unread.length === 0 && !this.draining.aborted) await this.arrived.wait();
    };
    let storedAcks = 0;
    return new RabbitRouteStore({
      ...this.setup,
      draining: this.draining,
      group: spec.name,
      route: String(source.partition ?? "source"),
      awaitTurn: async () => {
        // An external queue is read under a lock.
        if (source.partition !== undefined) await wakeUps.during(source.partition, firstDelivery());
        return !this.draining.aborted;
      },
      awaitLastOwner: () => this.#enter(true),
      storeAcks: async () => {
        const { made } = this.acks;
        if (made === storedAcks) return;
        this.acks.flush();
        await channel.race(this.awaitAcksInPassing());
        storedAcks = made;
      },
    });
  }

  /** Returned messages come first, so the first one tells whether an earlier reader may be at work. */
  async #enter(inherited = false): Promise<void> {
    const { fence, channel } = this.setup;
    if (this.#entered) return;
    this.#entered = true;
    if (!fence) return;
    const entering = channel.race(fence.enter(channel, inherited, this.draining));
    await entering.catch((error: unknown) => channel.close(translate(error)));
  }

  protected upkeep(): void {
    const { services, controller, attempts } = this.setup;
    // The broker ends a channel that holds a delivery for too long. Giving all back first restarts that clock.
    if (this.acks.age > services.options.holdTime) controller.drain();
    if (this.#redeliveredInHand === 0) void this.#mark.remove();
    attempts.saveInPassing();
  }
}

/** The reading of a queue with a single active consumer. It never nacks or cancels, since either would break order. */
export class SingleActiveClaim extends ChannelClaim {
  async start(): Promise<void> {
    const { channel, source } = this.setup;
    await channel.subscribe(source.queue, source.prefetch as number);
  }

  protected receive(message: Message): void {
    this.offer(message);
  }
}
