import type { StandardSchemaV1 } from "@standard-schema/spec";
import type { GroupRef, InTransaction, Publishing } from "../consume/handler.ts";
import { consoleLogger, Reporter } from "../consume/observe/reporter.ts";
import { ReadBudget } from "../consume/schedule/read-budget.ts";
import type { PublishFn } from "../consume/settings.ts";
import { busStopped, hasCode, LanebusError } from "../errors.ts";
import { anEvent, type EventDefinition } from "../event/define.ts";
import type { BusEvent } from "../event/envelope.ts";
import type { Jsonified } from "../event/json.ts";
import { checkName, checkPattern, toKey } from "../event/names.ts";
import { unsupported } from "../port/errors.ts";
import type { HandlerTransaction, OrmAdapter } from "../port/store.ts";
import type { Retention, Transport } from "../port/transport.ts";
import { type Published, Publisher } from "../publish/publisher.ts";
import { type Destination, type PublishOptions, requestOf } from "../publish/request.ts";
import { inspectKey, type SagaKey } from "../saga/inspect.ts";
import type { Awaitable } from "../support/async.ts";
import { type Clock, systemClock } from "../support/clock.ts";
import { checkOptions, checkValue, durationFrom } from "../support/options.ts";
import { newToken } from "../support/token.ts";
import { BackgroundStart } from "./background-start.ts";
import { BrokerClient } from "./broker-client.ts";
import { type DeadLetters, deadLettersOf } from "./dead-letters.ts";
import {
  checkDeleteOptions,
  type DeleteNamespaceOptions,
  deleteNamespace,
  type NamespaceParts,
} from "./delete-namespace.ts";
import type { BusDescription } from "./description.ts";
import { DEFAULT_DRAIN_TIME, type Group, LocalGroup } from "./group.ts";
import { checkGroupOptions, type GroupOptions } from "./group-options.ts";
import { findKey, type KeyInGroup } from "./key-search.ts";
import { placed } from "./middleware.ts";
import {
  aRetention,
  type BusOptions,
  checkBusOptions,
  DEFAULT_MAX_EVENT_SIZE,
  DEFAULT_PUBLISH_TIMEOUT,
  type Middleware,
} from "./options.ts";
import type { RefusedEvents } from "./refused.ts";
import { type ResetOptions, type ResetSummary, resetGroup } from "./reset.ts";
import { LocalSaga, type Saga, type SagaParts } from "./saga.ts";
import type { SagaOptions } from "./saga-options.ts";
import { type ScheduleOptions, type ScheduleSummary, Schedules } from "./schedules.ts";
import { shutDown } from "./shutdown.ts";
import { type Health, judgeHealth, type Parts, readStats, type Stats, type StatsOptions } from "./status.ts";
import { needsStore, Storage } from "./storage.ts";
import { openTail, type TailOptions } from "./tail.ts";

export interface Bus extends Publishing, AsyncDisposable {
  /** Defines a durable consumer group whose handlers get a transaction, as `ctx.tx`. */
  group(name: string, options: GroupOptions & { inbox: true }): Group<InTransaction>;
  /** The same with an adapter from `lanebus/orm`, so that `ctx.tx` is that ORM's own transaction. */
  group<Tx>(name: string, options: GroupOptions<NoInfer<Tx>> & { inbox: OrmAdapter<Tx> }): Group<InTransaction<Tx>, Tx>;
  /** Defines a durable consumer group. Add its handlers with `on`, before `start`. */
  group(name: string, options?: GroupOptions): Group;
  /** Defines a group that keeps a state and timers for each key, checked by `schema`. Needs a store. */
  saga<Schema extends StandardSchemaV1, Tx = HandlerTransaction>(
    name: string,
    options: SagaOptions<StandardSchemaV1.InferOutput<Schema>, Tx> & { schema: Schema },
  ): Saga<StandardSchemaV1.InferOutput<Schema>, Tx>;
  /** The same with a type in place of a schema. The state must be JSON. */
  saga<State = unknown, Tx = HandlerTransaction>(
    name: string,
    options?: SagaOptions<Jsonified<NoInfer<State>>, Tx>,
  ): Saga<Jsonified<State>, Tx>;
  /** A key's state, as it is stored, and its timers, of any saga in the namespace. Undefined if it has neither. */
  inspect(saga: GroupRef, key: string | number): Promise<SagaKey | undefined>;
  /** Publishes one event for each tick from `start` on, however many instances define it. Needs a store. */
  schedule<Input>(
    name: string,
    options: ScheduleOptions,
    event: EventDefinition<Input>,
    data: (due: Date) => Awaitable<NoInfer<Input>>,
  ): void;
  /** Ends a schedule for every instance, until one that defines it starts. False if the store had none of that name. */
  unschedule(name: string): Promise<boolean>;
  /** Every schedule in the namespace, read from the store. */
  schedules(): Promise<ScheduleSummary[]>;
  /** Creates the groups on the broker, so that events collect, without consuming. */
  setup(): Promise<void>;
  /** `setup`, then consumes. Once it resolves, no later event is missed. After a failure it may be called again. */
  start(): Promise<void>;
  /** Lets running handlers finish for `timeout` ms (20,000), then flushes and closes within 5 s more. */
  stop(options?: { timeout?: number }): Promise<void>;
  deadLetters(group: GroupRef): DeadLetters;
  /** Events in the outbox that the broker would not take. */
  refused(): RefusedEvents;
  /** Every group in the namespace, read from the broker. */
  stats(options?: StatsOptions): Promise<Stats>;
  /** Where a key stands in every group of the namespace, with its dead letters and its saga states. */
  findKey(key: string | number): Promise<KeyInGroup[]>;
  /** The events that are published once it has resolved, each key's in order. It takes nothing from any group. */
  tail(pattern?: string, options?: TailOptions): Promise<AsyncIterableIterator<BusEvent>>;
  /** Stops a group collecting a type or pattern. What it has collected stays. */
  unbind(group: GroupRef, type: EventDefinition | string): Promise<void>;
  /** Moves a group back to read history again, or past its backlog. Its instances may be running. Its inbox starts afresh. */
  resetGroup(group: GroupRef, options: ResetOptions): Promise<ResetSummary>;
  /** Removes a group, with its backlog and its dead letters. */
  deleteGroup(group: GroupRef): Promise<void>;
  /** Stops this bus, and removes all that its brokers and its store keep for the namespace. Refused while others run. */
  deleteNamespace(options?: DeleteNamespaceOptions): Promise<void>;
  /** The age in milliseconds at which the namespace's settled events are deleted, or `Infinity`. */
  retention(): Promise<number>;
  /** Sets that for every service in the namespace. Unlike the option it can shorten it, which deletes history. */
  setRetention(ms: number): Promise<void>;
  health(): Health;
  /** The bus and its groups as this code defines them. It asks nothing of the broker. */
  describe(): BusDescription;
}

export function createBus(options: BusOptions): Bus {
  checkBusOptions(options);
  return new LaneBus({ ...options });
}

function nameOf(group: GroupRef): string {
  const name = typeof group === "string" ? group : group?.name;
  checkName("group name", name);
  return name;
}

class LaneBus implements Bus {
  readonly #id = newToken();
  readonly #options: BusOptions;
  readonly #clock: Clock;
  readonly #middleware: readonly Middleware[];
  readonly #reporter: Reporter;
  readonly #publisher: Publisher;
  readonly #brokers = new Map<Transport, BrokerClient>();
  readonly #home: BrokerClient;
  readonly #storage: Storage | undefined;
  readonly #backgroundStart: BackgroundStart | undefined;
  readonly #readBudget = new ReadBudget();
  readonly #groups = new Map<string, LocalGroup>();
  #schedules: Schedules | undefined;
  #everywhere: Destination;
  #starting: Promise<void> | undefined;
  #stopping: Promise<void> | undefined;
  #acceptsPublishes = true;

  constructor(options: BusOptions) {
    this.#options = options;
    this.#clock = options.clock ?? systemClock;
    this.#middleware = [options.middleware ?? []].flat();
    this.#reporter = new Reporter(options.logger ?? consoleLogger, [options.hooks]);
    this.#home = this.#brokerFor(options.transport);
    // A transport's own store is in a database that has been found to hold the namespace.
    const mustExist = options.store !== undefined && options.createNamespace === false;
    const session = (options.store ?? options.transport.store)?.session(this.#namespace, mustExist);
    this.#storage = session && new Storage(session, this.#home, this.#reporter, options);
    if (options.tolerateOutage && !session) throw needsStore("tolerateOutage");
    this.#backgroundStart = options.tolerateOutage ? new BackgroundStart(this.#reporter) : undefined;
    this.#everywhere = { batchers: [this.#home.batcher], group: undefined };
    this.#publisher = new Publisher({
      source: this.#service,
      clock: this.#clock,
      maxEventSize: options.maxEventSize ?? DEFAULT_MAX_EVENT_SIZE,
      timeout: options.publishTimeout ?? DEFAULT_PUBLISH_TIMEOUT,
      escapeAttributes: options.escapeAttributes ?? false,
      middleware: placed(this.#middleware, options.transport).flatMap((each) => each.publish ?? []),
    });
  }

  group<Tx>(name: string, options?: GroupOptions<Tx>): Group<InTransaction<Tx>, Tx>;
  group(name: string, options: GroupOptions = {}): Group<InTransaction> {
    checkName("group name", name);
    checkGroupOptions(name, options);
    return this.#addGroup(name, options);
  }

  saga<State, Tx>(name: string, options?: SagaOptions<State, Tx>): Saga<State, Tx>;
  saga(name: string, options: SagaOptions = {}): Saga {
    return new LocalSaga(name, options, {
      storage: this.#storageFor("saga()"),
      publish: this.#dispatch,
      clock: this.#clock,
      reporter: this.#reporter,
      source: this.#service,
      escapeAttributes: this.#options.escapeAttributes ?? false,
      addGroup: (...group) => this.#addGroup(name, ...group),
    });
  }

  async inspect(saga: GroupRef, key: string | number): Promise<SagaKey | undefined> {
    return inspectKey(this.#storageFor("inspect()").session.sagas, nameOf(saga), key);
  }

  schedule(name: string, options: ScheduleOptions, event: EventDefinition, data: (due: Date) => unknown): void {
    if (this.#stopping) throw busStopped();
    this.#schedulesFor("schedule()").define(name, options, event, data);
  }

  async unschedule(name: string): Promise<boolean> {
    return this.#schedulesFor("unschedule()").remove(name);
  }

  async schedules(): Promise<ScheduleSummary[]> {
    return this.#schedulesFor("schedules()").list();
  }

  #addGroup(name: string, options: GroupOptions, saga?: SagaParts): LocalGroup {
    if (this.#stopping) throw busStopped();
    if (this.#starting)
      throw new LanebusError("INVALID_STATE", "The bus has started. Define every group before start().");
    if (this.#groups.has(name)) {
      throw new LanebusError("INVALID_STATE", `This bus has a group "${name}" already. Add handlers to that one.`);
    }
    const storage = options.inbox ? this.#storageFor("inbox: true") : undefined;
    const broker = this.#brokerFor(options.transport ?? this.#home.transport);
    this.#storage?.addGroup(name, broker);
    const { batchers } = this.#everywhere;
    if (options.external === undefined && !batchers.includes(broker.batcher)) {
      this.#everywhere = { batchers: [...batchers, broker.batcher], group: undefined };
    }
    const middleware = placed(this.#middleware, broker.transport, () => group.describe());
    const group: LocalGroup = new LocalGroup(name, options, broker, {
      reporter: this.#reporter.forGroup(name, [
        saga?.hooks,
        options.hooks,
        ...middleware.map((each) => each.watch?.(name)),
      ]),
      clock: this.#clock,
      identity: { id: this.#id, service: this.#service },
      readAllowance: this.#readBudget.addGroup(),
      publish: this.#dispatch,
      openInbox: saga?.open ?? (storage && (() => storage.inbox(name, group.options, this.#dispatch))),
      middleware,
    });
    this.#groups.set(name, group);
    return group;
  }

  setup(): Promise<void> {
    return this.#throughOutage(() => this.#setup());
  }

  start(): Promise<void> {
    if (this.#stopping) return Promise.reject(busStopped());
    this.#starting ??= this.#start();
    return this.#starting;
  }

  async stop(options: { timeout?: number } = {}): Promise<void> {
    checkOptions("stop()", options, { timeout: durationFrom(0) });
    this.#backgroundStart?.stop();
    this.#stopping ??= shutDown({
      ...this.#parts,
      publisher: this.#publisher,
      timeout: options.timeout ?? DEFAULT_DRAIN_TIME,
      refusePublishes: () => {
        this.#acceptsPublishes = false;
      },
    });
    await this.#stopping;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.stop();
  }

  publish(event: EventDefinition, data: unknown, options?: PublishOptions): Promise<Published> {
    return this.#dispatch(undefined, event, data, options, undefined);
  }

  send(group: GroupRef, event: EventDefinition, data: unknown, options?: PublishOptions): Promise<Published> {
    return this.#dispatch(group ?? "", event, data, options, undefined);
  }

  deadLetters(group: GroupRef): DeadLetters {
    const name = nameOf(group);
    return deadLettersOf(this.#brokerOf(name), name, (event) => this.#storage?.letterDropped(name, event));
  }

  refused(): RefusedEvents {
    return this.#storageFor("refused()").refused();
  }

  stats(options: StatsOptions = {}): Promise<Stats> {
    return readStats(this.#parts, this.#home, options);
  }

  async findKey(key: string | number): Promise<KeyInGroup[]> {
    return findKey(this.#parts, this.#home, toKey(key, "findKey()"));
  }

  tail(pattern = "*", options: TailOptions = {}): Promise<AsyncIterableIterator<BusEvent>> {
    return openTail(this.#home, pattern, options);
  }

  async unbind(group: GroupRef, type: EventDefinition | string): Promise<void> {
    const name = nameOf(group);
    if (typeof type !== "string") checkValue("The type to unbind", type, anEvent);
    const pattern = typeof type === "string" ? type : type.type;
    checkPattern(pattern);
    await this.#brokerOf(name).use((connection) => connection.unbind(name, pattern));
  }

  async resetGroup(group: GroupRef, options: ResetOptions): Promise<ResetSummary> {
    const name = nameOf(group);
    return resetGroup(this.#brokerOf(name), name, options);
  }

  async deleteGroup(group: GroupRef): Promise<void> {
    const name = nameOf(group);
    const remove = (): Promise<void> => this.#brokerOf(name).use((connection) => connection.deleteGroup(name));
    // Before `start` this only clears the broker, and `start` creates the group afresh.
    const running = this.#starting && this.#groups.get(name);
    await (running ? running.delete(remove) : remove());
    await this.#storage?.forgetGroup(name);
  }

  async deleteNamespace(options: DeleteNamespaceOptions = {}): Promise<void> {
    checkDeleteOptions(options);
    const { transport: home, store, createNamespace } = this.#options;
    const parts = {
      settings: this.#commonSettings,
      home,
      others: [...this.#brokers.keys()].filter((transport) => transport !== home),
      store: store ?? home.store,
      storeMustExist: store !== undefined && createNamespace === false,
    };
    await this.stop();
    await deleteNamespace(parts, options);
  }

  retention(): Promise<number> {
    return this.#useRetention((retention) => retention.get());
  }

  async setRetention(ms: number): Promise<void> {
    checkValue("The retention", ms, aRetention);
    await this.#useRetention((retention) => retention.set(ms));
  }

  health(): Health {
    return judgeHealth(this.#parts, this.#stopping !== undefined, this.#backgroundStart);
  }

  describe(): BusDescription {
    const groups = [...this.#groups.values()].map((group) => group.describe());
    return { service: this.#service, namespace: this.#namespace, hasStore: this.#storage !== undefined, groups };
  }

  get #service(): string {
    return this.#options.service ?? "lanebus";
  }

  get #namespace(): string {
    return this.#options.namespace ?? "default";
  }

  /** What every connection of this bus is opened with. */
  get #commonSettings(): NamespaceParts["settings"] {
    const report = (error: LanebusError): void => this.#reporter.report("error", error);
    return { namespace: this.#namespace, service: this.#service, report };
  }

  get #parts(): Parts {
    return { groups: [...this.#groups.values()], brokers: [...this.#brokers.values()], storage: this.#storage };
  }

  async #setup(): Promise<void> {
    if (this.#stopping) throw busStopped();
    await Promise.all([...this.#brokers.values()].map((broker) => broker.use(async () => {})));
    await Promise.all([...this.#groups.values()].map((group) => group.declare()));
    await this.#storage?.setup();
  }

  async #start(): Promise<void> {
    const groups = [...this.#groups.values()];
    for (const group of groups) group.seal();
    try {
      await this.#throughOutage(() => this.#join(groups));
      // Even if the broker is still away, since the outbox keeps ticks and timers.
      this.#storage?.start();
    } catch (error) {
      // A stop during the start is the caller's wish, not a failure.
      if (this.#stopping && hasCode(error, "BUS_STOPPED")) return;
      for (const group of groups) group.unseal();
      this.#starting = undefined;
      throw error;
    }
  }

  async #join(groups: readonly LocalGroup[]): Promise<void> {
    try {
      await this.#setup();
      await Promise.all(groups.map((group) => group.start()));
      await this.#schedules?.register();
    } catch (error) {
      if (!this.#stopping) await Promise.allSettled(groups.map((group) => group.retreat()));
      throw error;
    }
  }

  /** What needs no broker is done first, so that a fault in it fails the call even in an outage. */
  async #throughOutage(attempt: () => Promise<void>): Promise<void> {
    if (!this.#backgroundStart || this.#stopping) return attempt();
    await this.#storage?.prepare();
    await Promise.all([...this.#groups.values()].map((group) => group.prepare()));
    await this.#backgroundStart.run(attempt);
  }

  readonly #dispatch: PublishFn = (to, event, data, options, cause) => {
    try {
      if (!this.#acceptsPublishes) throw busStopped();
      const group = to === undefined ? undefined : nameOf(to);
      const destination: Destination = group ? { batchers: [this.#brokerOf(group).batcher], group } : this.#everywhere;
      // A relay would create the store's tables, for a namespace that may turn out not to exist.
      if (this.#options.createNamespace !== false || this.#home.connection || options?.tx) this.#storage?.relayHome();
      const request = requestOf(destination, event, options, cause, this.#clock);
      if (options?.dedupe !== undefined)
        return this.#storageFor("dedupe").publishOnce(options.dedupe, options.tx, this.#publisher, request, data);
      if (options?.tx === undefined) return this.#publisher.publish(request, data);
      return this.#storageFor("tx").publish(options.tx, destination.batchers, (write) =>
        this.#publisher.publish(request, data, write),
      );
    } catch (error) {
      return Promise.reject(error);
    }
  };

  #storageFor(what: string): Storage {
    if (this.#storage) return this.#storage;
    throw needsStore(what);
  }

  #schedulesFor(what: string): Schedules {
    this.#schedules ??= new Schedules(this.#storageFor(what), {
      clock: this.#clock,
      publish: this.#dispatch,
      report: (fault) => this.#reporter.report("warn", fault),
    });
    return this.#schedules;
  }

  #useRetention<T>(action: (retention: Retention) => Promise<T>): Promise<T> {
    return this.#home.use(({ retention }) => {
      if (retention) return action(retention);
      throw unsupported(this.#home.transport.name, "retention", "lanebus keeps no settled events there.");
    });
  }

  #brokerOf(group: string): BrokerClient {
    return this.#groups.get(group)?.broker ?? this.#home;
  }

  #brokerFor(transport: Transport): BrokerClient {
    const { partitions, retention, publishTimeout, maxEventSize } = this.#options;
    const secondary = transport !== this.#options.transport;
    const mustExist = !secondary && this.#options.createNamespace === false;
    const settings = { ...this.#commonSettings, mustExist, partitions, retention, secondary };
    const broker =
      this.#brokers.get(transport) ??
      new BrokerClient(transport, settings, publishTimeout ?? DEFAULT_PUBLISH_TIMEOUT, maxEventSize);
    this.#brokers.set(transport, broker);
    return broker;
  }
}
