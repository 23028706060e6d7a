import type { EventEmitter } from "node:events";
import type { Channel, ConfirmChannel, Replies } from "amqplib";
import { busStopped, hasCode, LanebusError } from "../../../errors.ts";
import { asOutage, unavailable } from "../../../port/errors.ts";
import { Condition, ignore, Lines, Mutex, onAbort } from "../../../support/async.ts";
import { Backoff } from "../../../support/backoff.ts";
import { messageOf } from "../../../support/describe.ts";
import { endsWithin, sleep } from "../../../support/time.ts";
import type { AmqpConnection, ResolvedOptions } from "../options.ts";
import { checkAccepting, type Dialled, dial, hangUp, isSilence } from "./dial.ts";
import { hasReply, limitOf, Reply, translate } from "./errors.ts";
import { ExclusiveQueues } from "./exclusive-queues.ts";
import { NO_CHANNEL_LEFT, tuningOf } from "./internals.ts";
import { ManagedChannel } from "./managed-channel.ts";

const CLOSE_TIME = 500;
/** A node takes clients before its queues have elected leaders, and can lose a request that comes in between. */
const ELECTION_TIME = 2000;
/** For the lease, control messages and passing requests. */
const SPARE_CHANNELS = 8;
/** As many of the spare channels as are asked of the broker at a start, or used at once by `useInTurn`. */
const PASSING_CHANNELS = 4;
/** Coming back at once would only run into the limit again, and repeat the events in hand. */
const LIMIT_PAUSE = 3000;
/** Shorter than the time after which a queue is taken to be out of reach. */
const CHANNEL_WAIT = 3000;
/** Nothing tells when other users of the caller's connection close a channel. */
const CHANNEL_POLL_INTERVAL = 50;
const MORE_CHANNELS =
  "Spread the groups over several connections, or raise the broker's channel_max and any channelMax in the URL.";

type Create<Kind> = (model: AmqpConnection) => Promise<Kind>;

/** One AMQP connection: the caller's, or our own, which is dialled again whenever it drops. */
export class ManagedConnection {
  /** Told when the broker stops reading from the connection. */
  onBlocked: () => void = ignore;
  /** The seconds that the two ends agreed on. Known once a channel has opened. */
  heartbeat: number | undefined;
  /** The limit for which the broker has closed the connection, until it is open again. */
  limit: LanebusError | undefined;
  readonly exclusiveQueues: ExclusiveQueues = new ExclusiveQueues(this);
  readonly #options: ResolvedOptions;
  readonly #name: string;
  readonly #report: (error: LanebusError) => void;
  readonly #channels = new Set<ManagedChannel>();
  readonly #closed = new AbortController();
  readonly #channelFreed = new Condition();
  readonly #channelTurns = new Mutex();
  readonly #turns = new Lines(PASSING_CHANNELS);
  readonly #roomChecks = new Mutex();
  #roomCheckedAt = -Infinity;
  #channelMax = Infinity;
  #reserved = 0;
  #model: AmqpConnection | undefined;
  #dialled: Dialled | undefined;
  #outage: LanebusError | undefined;
  #alarm: LanebusError | undefined;
  #stopListening: () => void = ignore;

  constructor(options: ResolvedOptions, name: string, report: (error: LanebusError) => void) {
    this.#options = options;
    this.#name = name;
    this.#report = report;
  }

  /** Why it cannot be used just now. */
  get problem(): LanebusError | undefined {
    return this.#outage ?? this.#alarm;
  }

  async connect(): Promise<void> {
    const { connection: given, nodes } = this.#options;
    if (given) this.#adopt(given);
    else this.#adoptOwn(await dial(nodes, this.#name, this.#closed.signal));
  }

  open(): Promise<ManagedChannel> {
    return this.#openChannel((model) => model.createChannel());
  }

  openConfirming(): Promise<ManagedChannel<ConfirmChannel>> {
    return this.#openChannel((model) => model.createConfirmChannel());
  }

  /** Sets channels aside for a group, and gives the way to free them. With too few, some of its queues would go unread. */
  reserve(group: string, channels: number): () => void {
    if (this.#reserved + channels + SPARE_CHANNELS > this.#channelMax) {
      const message = `Group "${group}" needs ${channels} channels, but the connection to RabbitMQ allows ${this.#channelMax}, and this bus has set ${this.#reserved + SPARE_CHANNELS} aside already. ${MORE_CHANNELS}`;
      throw new LanebusError("BROKER_REFUSED", message);
    }
    this.#reserved += channels;
    return () => {
      this.#reserved -= channels;
    };
  }

  /**
   * A broker's limits on the channels of a node or a user are not negotiated: it closes the connection that passes one.
   * So this opens a few more than are in use, to meet such a limit now rather than at the first handover.
   */
  async checkRoom(): Promise<void> {
    const calledAt = performance.now();
    // One by one, since the broker counts a channel a moment after it has opened it.
    const open = (count: number): Promise<void> => this.use(async () => (count > 1 ? open(count - 1) : undefined));
    await this.#roomChecks.run(async () => {
      if (this.#roomCheckedAt > calledAt) return;
      this.#roomCheckedAt = performance.now();
      await open(PASSING_CHANNELS).catch(ignore);
    });
    if (this.limit) throw this.limit;
  }

  /** Rejects if our node has run out of file handles, and so answers no new connection, whoever makes it. */
  async checkAccepting(): Promise<void> {
    if (this.#dialled) await checkAccepting(this.#dialled, this.#name, this.#closed.signal);
  }

  /** Runs `work` on a channel of its own, since any refusal closes the channel. */
  async use<T>(work: (channel: ManagedChannel) => Promise<T>): Promise<T> {
    const channel = await this.open();
    try {
      return await channel.race(work(channel));
    } finally {
      await channel.close();
    }
  }

  /** As `use`, for a quick request that every partition may make at the same moment. */
  useInTurn<T>(work: (channel: ManagedChannel) => Promise<T>): Promise<T> {
    return this.#turns.run(() => this.use(work));
  }

  /** As `use`, but undefined if a queue or an exchange is not there. */
  tryUse<T>(work: (amqp: Channel, channel: ManagedChannel) => Promise<T>): Promise<T | undefined> {
    return this.use((channel) => work(channel.amqp, channel)).catch((error: unknown) => {
      if (!hasReply(error, Reply.notFound)) throw error;
      return undefined;
    });
  }

  /** Its counts, or undefined if it is not there. */
  findQueue(queue: string): Promise<Replies.AssertQueue | undefined> {
    return this.tryUse((_, channel) => channel.check(queue));
  }

  async hasQueues(queues: readonly string[]): Promise<boolean> {
    const found = await this.tryUse(async (_, channel) => {
      for (const queue of queues) await channel.check(queue);
      return true;
    });
    return found ?? false;
  }

  /** Ends every channel now, and with them our own connection. */
  drop(reason: LanebusError): void {
    if (this.#dialled) this.#lost(reason);
    else this.#endChannels(asOutage(reason));
  }

  async close(): Promise<void> {
    const dialled = this.#dialled;
    this.#closed.abort();
    this.#stopListening();
    this.#outage = busStopped();
    const closings = [...this.#channels].map((channel) => channel.close(this.#outage));
    await endsWithin(CLOSE_TIME, dialled ? dialled.model.close() : Promise.all(closings));
    dialled?.destroy();
  }

  async #openChannel<Kind extends Channel>(create: Create<Kind>): Promise<ManagedChannel<Kind>> {
    const amqp = (await this.#tryChannel(create)) ?? (await this.#awaitChannel(create));
    const agreed = tuningOf(amqp);
    this.heartbeat = agreed.heartbeat;
    this.#channelMax = agreed.channelMax ?? Infinity;
    const channel = new ManagedChannel(amqp);
    this.#channels.add(channel);
    void channel.gone.then(this.#channelFreed.notify);
    onAbort(channel.ended, () => this.#channels.delete(channel));
    if (!this.#outage) return channel;
    void channel.close();
    throw this.#outage;
  }

  /** Undefined if every channel is in use. */
  async #tryChannel<Kind>(create: Create<Kind>): Promise<Kind | undefined> {
    if (this.problem) throw this.problem;
    try {
      return await create(this.#model as AmqpConnection);
    } catch (cause) {
      if (NO_CHANNEL_LEFT.test(messageOf(cause))) return undefined;
      throw this.problem ?? translate(cause);
    }
  }

  /** Passing requests can want far more than the spare channels at once, so they take turns. */
  #awaitChannel<Kind>(create: Create<Kind>): Promise<Kind> {
    const deadline = performance.now() + CHANNEL_WAIT;
    return this.#channelTurns.run(async () => {
      for (; ; await this.#channelFreed.waitAtMost(CHANNEL_POLL_INTERVAL)) {
        const amqp = await this.#tryChannel(create);
        if (amqp) return amqp;
        if (performance.now() < deadline) continue;
        const message = `All ${this.#channelMax} channels of the connection to RabbitMQ are in use. ${MORE_CHANNELS}`;
        throw new LanebusError("UNAVAILABLE", message);
      }
    });
  }

  #adoptOwn(dialled: Dialled): void {
    if (this.#closed.signal.aborted) {
      dialled.destroy();
      return;
    }
    this.#dialled = dialled;
    this.#adopt(dialled.model);
  }

  #adopt(model: AmqpConnection): void {
    const lost = (cause?: Error): void => {
      this.limit = limitOf(cause);
      this.#lost(this.limit ?? this.#outageOf(cause));
    };
    const opened = (): void => {
      this.#outage = undefined;
      this.limit = undefined;
    };
    this.#model = model;
    opened();
    this.#stopListening = listen(model, {
      close: lost,
      // These two come from a caller's connection that has amqplib's `recovery`.
      disconnect: lost,
      connect: opened,
      blocked: (reason: string) => this.#blocked(reason),
      unblocked: () => {
        this.#alarm = undefined;
      },
    });
  }

  #outageOf(cause: Error | undefined): LanebusError {
    const why = cause ? ` (${messageOf(cause)})` : "";
    if (this.#dialled) return unavailable(`The connection to RabbitMQ was lost${why}, and is being retried`, cause);
    const message = `The connection that you gave rabbitmq() has closed${why}. Unless it recovers by itself, create a new one and a new bus.`;
    return new LanebusError("UNAVAILABLE", message, { cause });
  }

  #blocked(reason: string): void {
    const message = `RabbitMQ has raised an alarm, and takes no publishes: it is ${reason}. Free some, or let the groups catch up.`;
    const alarm = new LanebusError("UNAVAILABLE", message);
    this.#report(alarm);
    this.#alarm = alarm;
    this.onBlocked();
  }

  #lost(outage: LanebusError): void {
    const dialled = this.#dialled;
    this.#dialled = undefined;
    this.#alarm = undefined;
    this.#report(outage);
    this.#outage = asOutage(outage);
    this.#endChannels(this.#outage);
    if (!dialled) return;
    this.#stopListening();
    dialled.destroy();
    void this.#redial(dialled);
  }

  #endChannels(reason: LanebusError): void {
    for (const channel of [...this.#channels]) void channel.close(reason);
  }

  async #redial({ node }: Dialled): Promise<void> {
    const { signal } = this.#closed;
    const nodes = [...this.#options.nodes.filter((other) => other !== node), node];
    let refused = false;
    let wasDown = false;
    const backoff = new Backoff(50, 500);
    if (this.limit) await sleep(LIMIT_PAUSE, signal);
    while (!signal.aborted) {
      await sleep(backoff.nextWithJitter(), signal);
      try {
        const dialled = await dial(nodes, this.#name, signal);
        if (!wasDown) return this.#adoptOwn(dialled);
        wasDown = false;
        await hangUp(dialled);
        await sleep(ELECTION_TIME, signal);
      } catch (error) {
        wasDown = hasCode(error, "UNAVAILABLE");
        if (!signal.aborted && isSilence(error)) this.#outage = error;
        if (signal.aborted || refused || !hasCode(error, "ACCESS_DENIED")) continue;
        refused = true;
        this.#report(error);
        this.#outage = asOutage(error);
      }
    }
  }
}

function listen(emitter: EventEmitter, listeners: Record<string, (value: never) => void>): () => void {
  const entries = Object.entries(listeners) as [string, () => void][];
  // Any number of buses may share the caller's connection.
  const allow = (more: number): unknown =>
    emitter.getMaxListeners() > 0 && emitter.setMaxListeners(emitter.getMaxListeners() + more);
  allow(1);
  for (const [event, listener] of entries) emitter.on(event, listener);
  return () => {
    if (entries.length > 0) allow(-1);
    for (const [event, listener] of entries.splice(0)) emitter.off(event, listener);
  };
}
