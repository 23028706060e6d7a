import type { Reporter } from "../consume/observe/reporter.ts";
import type { PublishFn } from "../consume/settings.ts";
import type { LanebusError } from "../errors.ts";
import type { BusEvent } from "../event/envelope.ts";
import { Inbox } from "../inbox/inbox.ts";
import { DEFAULT_DEDUPE_WINDOW, Dedupe } from "../outbox/dedupe.ts";
import { HeldRows } from "../outbox/held-rows.ts";
import { Relay } from "../outbox/relay.ts";
import { publishIn } from "../outbox/write.ts";
import { asBrokerError } from "../port/errors.ts";
import type { OutboxStats, StoreSession, Transaction } from "../port/store.ts";
import type { Batcher } from "../publish/batcher.ts";
import type { Published, Publisher, Write } from "../publish/publisher.ts";
import type { Request } from "../publish/request.ts";
import { removeTimer } from "../saga/remove-timer.ts";
import { systemClock } from "../support/clock.ts";
import { invalidOption } from "../support/options.ts";
import type { Upkeep } from "../support/upkeep.ts";
import type { BrokerClient } from "./broker-client.ts";
import type { GroupOptions } from "./group-options.ts";
import { type BusOptions, DEFAULT_PUBLISH_TIMEOUT } from "./options.ts";
import { type RefusedEvents, refusedEventsOf } from "./refused.ts";
import { keepSwept, type Sweepable } from "./sweep.ts";

/**
 * The target of rows for the bus's own transport. Any other transport goes by the names of the groups on it. A broker
 * that is also a database brings a store unasked, perhaps one that buses on another broker use, so it has its own.
 */
export function homeTarget({ transport }: Pick<BrokerClient, "transport">): string {
  return transport.store ? "(database)" : "";
}

interface RelayTarget {
  readonly broker: BrokerClient;
  readonly names: [string, ...string[]];
  relay?: Relay;
}

export function needsStore(what: string): LanebusError {
  return invalidOption(`${what} needs a store. Pass one to createBus(), such as store: postgresStore(pool).`);
}

/** A bus's use of its store: a relay for each transport, and an inbox for each group that wants one. */
export class Storage {
  readonly #session: StoreSession;
  readonly #reporter: Reporter;
  readonly #dedupe: Dedupe;
  readonly #home: RelayTarget;
  readonly #targets = new Map<Batcher, RelayTarget>();
  readonly #stopping = new AbortController();
  readonly #unwatch: (() => void) | undefined;
  readonly #upkeeps = new Set<Upkeep>();
  readonly #swept = new Set<Sweepable>();
  #hasStarted = false;
  #awaitsSetup = false;

  constructor(session: StoreSession, home: BrokerClient, reporter: Reporter, options: BusOptions) {
    const { dedupeWindow = DEFAULT_DEDUPE_WINDOW, publishTimeout = DEFAULT_PUBLISH_TIMEOUT } = options;
    this.#dedupe = new Dedupe(session.outbox, options.clock ?? systemClock, dedupeWindow, publishTimeout);
    this.#session = session;
    this.#reporter = reporter;
    this.#home = { broker: home, names: [homeTarget(home)] };
    this.#targets.set(home.batcher, this.#home);
    this.#unwatch = session.outbox.watch?.(() => {
      for (const { relay } of this.#targets.values()) relay?.wake();
    });
  }

  addGroup(name: string, broker: BrokerClient): void {
    const target = this.#targets.get(broker.batcher);
    if (!target) this.#targets.set(broker.batcher, { broker, names: [name] });
    else if (target !== this.#home) target.names.push(name);
  }

  /** For a bus that publishes, and may never be set up. */
  relayHome(): void {
    if (!this.#awaitsSetup) this.#relay(this.#home);
  }

  /** Lets publishes be written, but relays none until `setup`: a new group would miss those that went before it. */
  async prepare(): Promise<void> {
    await this.#session.ready();
    this.#awaitsSetup = true;
  }

  /** Call once the groups exist: until then, a second transport such as `memory()` may have nobody to hear. */
  async setup(): Promise<void> {
    await this.#session.ready();
    for (const target of this.#targets.values()) this.#relay(target);
  }

  async publish(
    tx: Transaction,
    batchers: readonly Batcher[],
    publish: (write: Write) => Promise<Published>,
  ): Promise<Published> {
    const targets = batchers.map((batcher) => this.#targets.get(batcher) as RelayTarget);
    const names = targets.map((target) => target.names[0]);
    const published = await publishIn(HeldRows.of(tx) ?? this.#session.outbox, tx, names, publish);
    for (const { relay } of targets) relay?.nudge();
    return published;
  }

  async publishOnce(
    value: string | number,
    tx: Transaction | undefined,
    publisher: Publisher,
    request: Request,
    data: unknown,
  ): Promise<Published> {
    const names = request.destination.batchers.map((batcher) => (this.#targets.get(batcher) as RelayTarget).names[0]);
    this.#sweep(this.#session.outbox);
    if (!tx) return this.#dedupe.publish(value, names, (admit) => publisher.publish({ ...request, admit }, data));
    const published = await this.#dedupe.publishIn(tx, value, names, (write) =>
      publisher.publish(request, data, write),
    );
    this.nudge();
    return published;
  }

  async inbox(group: string, options: GroupOptions, publish: PublishFn): Promise<Inbox> {
    const orm = typeof options.inbox === "object" ? options.inbox : undefined;
    const inbox = await Inbox.open(this.#session.inbox, group, orm, publish);
    this.sweepInbox();
    return inbox;
  }

  sweepInbox(): void {
    this.#sweep(this.#session.inbox);
  }

  get session(): StoreSession {
    return this.#session;
  }

  /** The outbox's target for the bus's own transport. */
  get homeTarget(): string {
    return this.#home.names[0];
  }

  /** Tells the relays that this bus has committed rows. */
  readonly nudge = (): void => {
    for (const { relay } of this.#targets.values()) relay?.nudge();
  };

  /** Runs it from `start` until `stop`, and counts its fault as a problem. */
  keep(upkeep: Upkeep): void {
    this.#upkeeps.add(upkeep);
    if (this.#hasStarted) upkeep.start();
  }

  drop(upkeep: Upkeep): void {
    this.#upkeeps.delete(upkeep);
  }

  start(): void {
    this.#hasStarted = true;
    for (const upkeep of this.#upkeeps) upkeep.start();
  }

  async forgetGroup(group: string): Promise<void> {
    await this.#session.sagas.forget(group);
    await this.#session.inbox.forget(group);
  }

  /** A timer was kept only for its letter's replay. A store that is away must not keep the key parked. */
  async letterDropped(group: string, event: BusEvent): Promise<void> {
    await removeTimer(this.#session.sagas, group, event).catch((error) =>
      this.#reporter.report("warn", asBrokerError(error), event),
    );
  }

  refused(): RefusedEvents {
    return refusedEventsOf(this.#session.outbox);
  }

  stats(): Promise<OutboxStats> {
    return this.#session.outbox.stats();
  }

  problems(): string[] {
    const relays = [...this.#targets.values()].map(({ relay }) => relay);
    return [...relays, ...this.#upkeeps].flatMap((each) => each?.fault?.message ?? []);
  }

  /** The groups on other transports are stopping, and what went to `memory()` now would end with the process. */
  leaveOtherTransports(): void {
    for (const target of this.#targets.values()) if (target !== this.#home) void target.relay?.stop({ flush: false });
  }

  /** Once the bus is stopping, due timers and ticks are left to other instances. */
  endUpkeep(): void {
    for (const upkeep of this.#upkeeps) upkeep.end();
  }

  async stop(): Promise<void> {
    this.#stopping.abort();
    await Promise.all([...this.#targets.values()].map(({ relay }) => relay?.stop({ flush: true })));
    await this.#dedupe.settled();
  }

  close(): Promise<void> {
    this.#unwatch?.();
    return this.#session.close();
  }

  #sweep(table: Sweepable): void {
    if (!this.#swept.has(table)) void keepSwept(table, this.#reporter, this.#stopping.signal);
    this.#swept.add(table);
  }

  #relay(target: RelayTarget): void {
    if (target.relay || this.#stopping.signal.aborted) return;
    target.relay = new Relay(this.#session.outbox, target.broker, target.names, this.#reporter);
  }
}
