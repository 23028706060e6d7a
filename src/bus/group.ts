import { Consumer, type ConsumerStatus } from "../consume/consumer.ts";
import { ABORT_GRACE } from "../consume/execute/attempt.ts";
import type { BatchHandler, Handler } from "../consume/handler.ts";
import type { ReadAllowance } from "../consume/schedule/read-budget.ts";
import type { ConsumerSettings, Listener } from "../consume/settings.ts";
import { noCounts } from "../consume/settle/policy.ts";
import { busStopped, hasCode, LanebusError } from "../errors.ts";
import type { EventDefinition } from "../event/define.ts";
import { PatternMap } from "../event/patterns.ts";
import { shortfallOf } from "../inbox/connection-share.ts";
import type { Inbox } from "../inbox/inbox.ts";
import { groupDeleted, groupReset } from "../port/errors.ts";
import type { HandlerTransaction } from "../port/store.ts";
import type { Connection, GroupSpec, Membership } from "../port/transport.ts";
import { ignore, Mutex, onAbort } from "../support/async.ts";
import { inEmptyContext } from "../support/async-context.ts";
import { checkOptions, durationFrom } from "../support/options.ts";
import { after, type Cancel } from "../support/time.ts";
import type { BrokerClient } from "./broker-client.ts";
import type { GroupDescription } from "./description.ts";
import type { BatchOptions, GroupOptions, HandlerOptions } from "./group-options.ts";
import { checkTimeLimits, policyOf, specOf } from "./group-settings.ts";
import { warnIfIdle } from "./idle.ts";
import { batchRegistration, type Registration, singleRegistration } from "./listeners.ts";
import type { Middleware } from "./options.ts";
import { type Identity, reportWriter } from "./report.ts";

const REJOIN_INTERVAL = 1000;
/** How long a stop, a pause or a deletion waits for running handlers. */
export const DEFAULT_DRAIN_TIME = 20_000;

/** A durable consumer group: it gets each event that it listens to, and one of its instances handles it. */
export interface Group<Extra = unknown, Tx = HandlerTransaction> {
  readonly name: string;
  /** Resolving acks the event; throwing retries it. */
  on<Data>(
    event: EventDefinition<unknown, Data>,
    handler: Handler<Data, Extra, Tx>,
    options?: HandlerOptions<Data, Extra, Tx>,
  ): this;
  /** A type, or a pattern such as "ticket.*" or "*". Only the most specific handler runs. */
  on(pattern: string, handler: Handler<unknown, Extra, Tx>, options?: HandlerOptions<unknown, Extra, Tx>): this;
  /** Takes events several at a time, each key's in order. A batch that throws is split until the bad event is alone. */
  onBatch<Data>(
    event: EventDefinition<unknown, Data>,
    handler: BatchHandler<Data, Extra, Tx>,
    options?: BatchOptions<Data, Extra, Tx>,
  ): this;
  onBatch(pattern: string, handler: BatchHandler<unknown, Extra, Tx>, options?: BatchOptions<unknown, Extra, Tx>): this;
  /** The group as this code defines it. It asks nothing of the broker. */
  describe(): GroupDescription;
  /**
   * Starts no more handlers. Events go to other instances, or wait. Resolves when the running handlers are done, or
   * after `timeout` ms (20,000), and aborts none. Inside a handler, which would wait for itself, pass 0.
   */
  pause(options?: { timeout?: number }): Promise<void>;
  /** In an outage it resolves all the same, and the group goes on once the broker is back. */
  resume(): Promise<void>;
}

export interface GroupStatus extends ConsumerStatus {
  name: string;
  state: "new" | "consuming" | "paused" | "stopped";
}

/** What commits a group's attempts: its inbox, or a saga's steps. */
export type GroupInbox = Pick<Inbox, "size" | "enter" | "withConnection">;

type Wiring = Pick<ConsumerSettings, "reporter" | "publish" | "clock"> & {
  readonly readAllowance: ReadAllowance;
  readonly middleware: readonly Middleware[];
  readonly identity: Identity;
  readonly openInbox: (() => Promise<GroupInbox>) | undefined;
};

/** A group as this bus runs it. */
export class LocalGroup implements Group {
  readonly name: string;
  readonly broker: BrokerClient;
  readonly options: GroupOptions;
  consumer: Consumer | undefined;
  readonly #wiring: Wiring;
  readonly #listeners = new PatternMap<Listener>();
  readonly #registrations: Registration[] = [];
  readonly #changes = new Mutex();
  #membership: Membership | undefined;
  #leaving: Promise<void> = Promise.resolve();
  #inbox: GroupInbox | undefined;
  /** Why a resumed group has not joined again. */
  #rejoinFault: LanebusError | undefined;
  #cancelRejoin: Cancel | undefined;
  #sealed = false;
  #started = false;
  #paused = false;
  #stopped = false;
  #deleted = false;
  #outdated = false;
  /** The memberships that it is leaving for a reset. */
  #resets = 0;
  #stopIdleWatch: Cancel | undefined;

  constructor(name: string, options: GroupOptions, broker: BrokerClient, wiring: Wiring) {
    this.name = name;
    this.options = { ...options };
    this.broker = broker;
    this.#wiring = wiring;
  }

  on(
    target: EventDefinition | string,
    handler: Handler<never, never>,
    options: HandlerOptions<never, never> = {},
  ): this {
    return this.#register(singleRegistration(target, handler as Handler, options as HandlerOptions, this.options));
  }

  onBatch(
    target: EventDefinition | string,
    handler: BatchHandler<never, never>,
    options: BatchOptions<never, never> = {},
  ): this {
    const { middleware } = this.#wiring;
    return this.#register(
      batchRegistration(target, handler as BatchHandler, options as BatchOptions, this.options, middleware),
    );
  }

  describe(): GroupDescription {
    const { name, mode, external } = this.#spec();
    const handlers = this.#registrations.map(({ pattern, event, bound }) => ({ pattern, event, bound }));
    return { name, mode, external, handlers };
  }

  async pause(options: { timeout?: number } = {}): Promise<void> {
    checkOptions("pause()", options, { timeout: durationFrom(0) });
    this.#paused = true;
    const paused = this.#settleThroughOutage().then(() => Promise.all([this.#leaving, this.consumer?.idle()]));
    await this.#within(options.timeout ?? DEFAULT_DRAIN_TIME, paused);
  }

  async resume(): Promise<void> {
    if (this.#stopped) throw busStopped();
    this.#paused = false;
    await this.#settleThroughOutage();
  }

  seal(): void {
    this.#sealed = true;
  }

  unseal(): void {
    this.#sealed = false;
  }

  /** The part of `declare` that needs no broker. */
  async prepare(): Promise<void> {
    if (this.#registrations.length === 0) throw this.#misuse("has no handler. Call on() first, or remove the group.");
    if (this.#inbox) return;
    this.#inbox = await this.#wiring.openInbox?.();
    const shortfall = this.#inbox && shortfallOf(this.name, this.#inbox.size, this.options.concurrency);
    if (shortfall) this.#wiring.reporter.report("warn", shortfall);
  }

  async declare(): Promise<void> {
    if (this.#stopped) return;
    await this.prepare();
    await this.broker.use((connection) => {
      checkTimeLimits(this.options, this.broker.transport.name, connection);
      return connection.declare(this.#spec());
    });
  }

  start(): Promise<void> {
    this.#started = true;
    return this.#settle();
  }

  /** Undoes a `start` of the bus that failed, so that its cause can be put right. */
  retreat(): Promise<void> {
    this.#started = false;
    return this.#within(DEFAULT_DRAIN_TIME, this.#leave());
  }

  /** Takes as long as the running handlers do. */
  stop(): Promise<void> {
    this.#stopped = true;
    return this.#leave().then(() => this.consumer?.close());
  }

  /** `remove` takes the group off the broker, which aborts any handler that is left. */
  async delete(remove: () => Promise<void>): Promise<void> {
    await this.#within(DEFAULT_DRAIN_TIME, this.stop());
    await remove().catch((error: unknown) => {
      // Another instance was first.
      this.#deleted = hasCode(error, "UNKNOWN_GROUP");
      throw error;
    });
    this.#deleted = true;
    this.consumer?.interrupt(groupDeleted(this.name), ABORT_GRACE);
  }

  problem(): string | undefined {
    if (this.#stopped) return this.#deleted ? undefined : "it was stopped, and its deletion has not finished";
    if (this.#paused) return "it is paused";
    if (this.#resets > 0) return groupReset(this.name).message;
    if (!this.#membership) return this.#rejoinFault?.message ?? "it has not started";
    return this.#membership.problem() ?? this.consumer?.problem();
  }

  status(): GroupStatus {
    const unused: ConsumerStatus = {
      ...noCounts(),
      partitions: [],
      idle: false,
      running: 0,
      waiting: 0,
      breaker: "closed",
    };
    const status = this.consumer?.status() ?? unused;
    const isPaused = this.#paused || this.#resets > 0;
    const state = this.#stopped ? "stopped" : isPaused ? "paused" : this.#membership ? "consuming" : "new";
    return { name: this.name, state, ...status, idle: status.idle && state === "consuming" };
  }

  #register(registration: Registration): this {
    const { pattern, listener } = registration;
    if (this.#sealed) throw this.#misuse("has started. Add every handler before start().");
    if (this.#registrations.some((other) => other.pattern === pattern))
      throw this.#misuse(`has a handler for "${pattern}" already. Use one, or two groups.`);
    this.#listeners.set(pattern, listener);
    this.#registrations.push(registration);
    return this;
  }

  #largestBatch(): number {
    return Math.max(0, ...this.#registrations.map(({ listener }) => listener.batch?.size ?? 0));
  }

  /** Brings the membership in line with what was last asked for. */
  #settle(): Promise<void> {
    // At once, so that no handler starts between the call and the leave.
    this.#holdBack();
    this.#cancelRejoin?.();
    return this.#changes.run(async () => {
      // No other instance can take a broadcast copy, so a paused one stays joined.
      const wanted = this.#started && !this.#stopped && (!this.#paused || this.options.broadcast);
      if (wanted && !this.#membership) this.#adopt(await this.broker.use((connection) => this.#join(connection)));
      if (!wanted) this.#dropMembership();
    });
  }

  #adopt(membership: Membership): void {
    const { reporter } = this.#wiring;
    this.#membership = membership;
    if (this.#outdated) membership.setOutdated?.(true);
    // A source that is read in order has one reader, so there the others are meant to stand by.
    if (this.#spec().mode === "ordered" && this.options.external === undefined) {
      const isIdle = (): boolean => this.status().idle && !this.problem() && !this.#outdated;
      this.#stopIdleWatch = warnIfIdle(this.name, (this.broker.connection as Connection).partitions, isIdle, reporter);
    }
    if (membership.reset)
      onAbort(membership.reset, () => this.#sitOutReset(membership).catch((fault) => reporter.report("error", fault)));
  }

  #dropMembership(): void {
    this.#stopIdleWatch?.();
    const left = this.#membership?.leave(this.consumer?.running ? this.consumer.idle() : undefined);
    // A handler may be what calls `resume`, so the next join does not wait for this.
    this.#leaving = Promise.allSettled([this.#leaving, left]).then(ignore);
    this.#membership = undefined;
  }

  /** The handlers end before it leaves. A handover would let one run on, beside its key's earlier events. */
  async #sitOutReset(membership: Membership): Promise<void> {
    const consumer = this.consumer as Consumer;
    const reason = groupReset(this.name);
    this.#resets++;
    this.#holdBack();
    await this.#within(DEFAULT_DRAIN_TIME, consumer.idle());
    consumer.interrupt(reason, ABORT_GRACE);
    await consumer.idle();
    if (this.#membership === membership) this.#dropMembership();
    await this.#leaving;
    this.#resets--;
    this.#rejoinFault = reason;
    await this.#settleThroughOutage();
  }

  #leave(): Promise<void> {
    return this.#settle().then(() => this.#leaving);
  }

  /** Stops waiting after `ms`, since the caller may be one of the handlers that `work` waits for. */
  #within(ms: number, work: Promise<unknown>): Promise<void> {
    return new Promise((resolve, reject) => {
      const cancel = this.#wiring.clock.after(ms, resolve);
      work.then(() => resolve(), reject).finally(cancel);
    });
  }

  async #settleThroughOutage(): Promise<void> {
    try {
      await this.#settle();
      this.#rejoinFault = undefined;
    } catch (error) {
      if (this.#stopped) return;
      this.#rejoinFault = error as LanebusError;
      if (!hasCode(error, "UNAVAILABLE")) throw error;
      this.#cancelRejoin?.();
      this.#cancelRejoin = after(REJOIN_INTERVAL, () =>
        this.#settleThroughOutage().catch((fault) => this.#wiring.reporter.report("error", fault)),
      );
    }
  }

  #holdBack(): void {
    if (this.consumer) this.consumer.paused = this.#paused || this.#stopped || !this.#started || this.#resets > 0;
  }

  #join(connection: Connection): Promise<Membership> {
    this.consumer ??= new Consumer(this.#settings(connection), connection, this.#wiring.readAllowance, this.#inbox);
    this.#holdBack();
    const report = reportWriter(this.#wiring.identity, this.consumer, () => connection.now());
    const { consume } = this.consumer;
    return inEmptyContext(() => connection.join(this.#spec(), consume, report, this.#inbox?.enter));
  }

  #spec(): GroupSpec {
    return specOf(this.name, this.options, this.#registrations);
  }

  #settings(connection: Connection): ConsumerSettings {
    const { middleware } = this.#wiring;
    const policy = policyOf(this.options, connection);
    return {
      ...this.#wiring,
      ...policy,
      concurrency: Math.min(policy.concurrency, this.#inbox?.size ?? Infinity),
      middleware: middleware.flatMap((each) => each.handle ?? []),
      batchMiddleware: middleware.flatMap((each) => each.handleBatch ?? []),
      largestBatch: this.#largestBatch(),
      group: this.name,
      listeners: this.#listeners,
      handlerCount: this.#registrations.length,
      onOutdated: (isOutdated) => {
        this.#outdated = isOutdated;
        this.#membership?.setOutdated?.(isOutdated);
      },
    };
  }

  #misuse(what: string): LanebusError {
    return new LanebusError("INVALID_STATE", `Group "${this.name}" ${what}`);
  }
}
