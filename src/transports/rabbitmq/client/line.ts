import type { EventEmitter } from "node:events";
import type { Channel, ConfirmChannel } from "amqplib";
import { busStopped, hasCode, LanebusError } from "../../../errors.ts";
import { asOutage, unavailable } from "../../../port/errors.ts";
import { Condition, ignore, Mutex, onAbort } from "../../../support/async.ts";
import { Backoff } from "../../../support/backoff.ts";
import { messageOf } from "../../../support/describe.ts";
import { endsWithin, sleep } from "../../../support/time.ts";
import type { AmqpConnection, ResolvedOptions } from "../options.ts";
import { type Dialled, dial } from "./dial.ts";
import { translate } from "./errors.ts";
import { Wire } from "./wire.ts";

const CLOSE_TIME = 500;
/** A node takes clients before its queues have elected leaders, and can lose a request that comes in between. */
const ELECTION_TIME = 2000;
/** For the lease, control messages and passing requests. */
const SPARE_CHANNELS = 8;
/** Shorter than the time after which a queue is taken to be out of reach. */
const CHANNEL_WAIT = 3000;
/** Nothing tells when other users of the caller's connection close a channel. */
const CHANNEL_POLL_INTERVAL = 50;
const MORE_CHANNELS =
  "Spread the groups over several connections, or raise the broker's channel_max and any channelMax in the URL.";

type Create<Kind> = (model: AmqpConnection) => Promise<Kind>;

/** One AMQP connection: the caller's, or our own, which is dialled again whenever it drops. */
export class Line {
  /** Told when the broker stops reading from the connection. */
  onBlocked: () => void = ignore;
  /** The seconds that the two ends agreed on. Known once a channel has opened: a recovering connection does not show it. */
  heartbeat: number | undefined;
  readonly #options: ResolvedOptions;
  readonly #name: string;
  readonly #report: (error: LanebusError) => void;
  readonly #wires = new Set<Wire>();
  readonly #closed = new AbortController();
  readonly #channelFreed = new Condition();
  readonly #channelTurns = new Mutex();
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
    const { connection, nodes } = this.#options;
    if (connection) this.#adopt(connection);
    else this.#adoptOwn(await dial(nodes, this.#name, this.#closed.signal));
  }

  open(): Promise<Wire> {
    return this.#openWire((model) => model.createChannel());
  }

  openConfirming(): Promise<Wire<ConfirmChannel>> {
    return this.#openWire((model) => model.createConfirmChannel());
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

  /** Runs `work` on a channel of its own, since any refusal closes the channel. */
  async use<T>(work: (wire: Wire) => Promise<T>): Promise<T> {
    const wire = await this.open();
    try {
      return await wire.race(work(wire));
    } finally {
      await wire.close();
    }
  }

  /** Ends every channel now, and with them our own connection. */
  drop(reason: LanebusError): void {
    if (this.#dialled) this.#lost(reason);
    else this.#endWires(asOutage(reason));
  }

  async close(): Promise<void> {
    const dialled = this.#dialled;
    this.#closed.abort();
    this.#stopListening();
    this.#outage = busStopped();
    const closings = [...this.#wires].map((wire) => wire.close(this.#outage));
    await endsWithin(CLOSE_TIME, dialled ? dialled.model.close() : Promise.all(closings));
    dialled?.destroy();
  }

  async #openWire<Kind extends Channel>(create: Create<Kind>): Promise<Wire<Kind>> {
    const channel = (await this.#tryChannel(create)) ?? (await this.#awaitChannel(create));
    const agreed = channel.connection as { heartbeat?: number; channelMax?: number };
    this.heartbeat = agreed.heartbeat;
    this.#channelMax = agreed.channelMax ?? Infinity;
    const wire = new Wire(channel);
    this.#wires.add(wire);
    void wire.gone.then(this.#channelFreed.notify);
    onAbort(wire.ended, () => this.#wires.delete(wire));
    if (!this.#outage) return wire;
    void wire.close();
    throw this.#outage;
  }

  /** Undefined if every channel is in use. */
  async #tryChannel<Kind>(create: Create<Kind>): Promise<Kind | undefined> {
    if (this.problem) throw this.problem;
    try {
      return await create(this.#model as AmqpConnection);
    } catch (cause) {
      if (/No channels left/.test(messageOf(cause))) return undefined;
      throw this.problem ?? translate(cause);
    }
  }

  /** Passing requests can want far more than the spare channels at once, so they take turns. */
  #awaitChannel<Kind>(create: Create<Kind>): Promise<Kind> {
    const deadline = performance.now() + CHANNEL_WAIT;
    return this.#channelTurns.run(async () => {
      for (; ; await this.#channelFreed.waitAtMost(CHANNEL_POLL_INTERVAL)) {
        const channel = await this.#tryChannel(create);
        if (channel) return channel;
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
    const lost = (cause?: Error): void => this.#lost(this.#outageOf(cause));
    this.#model = model;
    this.#outage = undefined;
    this.#stopListening = listen(model, {
      close: lost,
      // These two come from a caller's connection that has amqplib's `recovery`.
      disconnect: lost,
      connect: () => {
        this.#outage = undefined;
      },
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
    this.#endWires(this.#outage);
    if (!dialled) return;
    this.#stopListening();
    dialled.destroy();
    void this.#redial(dialled);
  }

  #endWires(reason: LanebusError): void {
    for (const wire of [...this.#wires]) void wire.close(reason);
  }

  async #redial({ node }: Dialled): Promise<void> {
    const { signal } = this.#closed;
    const nodes = [...this.#options.nodes.filter((other) => other !== node), node];
    let refused = false;
    let wasDown = false;
    const backoff = new Backoff(50, 500);
    while (!signal.aborted) {
      await sleep(backoff.nextWithJitter(), signal);
      try {
        const dialled = await dial(nodes, this.#name, signal);
        if (!wasDown) return this.#adoptOwn(dialled);
        wasDown = false;
        await endsWithin(CLOSE_TIME, dialled.model.close());
        dialled.destroy();
        await sleep(ELECTION_TIME, signal);
      } catch (error) {
        wasDown = hasCode(error, "UNAVAILABLE");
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
