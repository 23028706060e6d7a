import { LanebusError } from "../../../errors.ts";
import { matcherOf } from "../../../event/patterns.ts";
import { AssignmentController } from "../../../kit/assignment.ts";
import { FaultSet } from "../../../kit/faults.ts";
import type { Joinable } from "../../../kit/memberships.ts";
import { groupDeleted } from "../../../port/errors.ts";
import { type Claim, type GroupSpec, MAX_WINDOW, partitionWindow } from "../../../port/transport.ts";
import { ignore, singleFlight } from "../../../support/async.ts";
import { newToken } from "../../../support/token.ts";
import { resourceLost } from "../client/errors.ts";
import type { ChannelClaim, QueueSpec } from "../consume/claim.ts";
import { QueueConsumer, type QueueConsumerSetup } from "../consume/consumer.ts";
import { GroupJournal } from "../route-store/journal.ts";
import { WakeUps } from "../route-store/wake-up.ts";
import type { Services } from "../services.ts";
import { findGroup, type GroupRecord, isEarlier, type Layout } from "../state/layout.ts";
import { ownsPartitions, quorum } from "../storage/topology.ts";
import { PartitionAssignor } from "./assignor.ts";
import { InstanceCounter } from "./instance-counter.ts";
import { watchForStrayConsumers } from "./stray-consumers.ts";

/** How long a broadcast instance's queue waits for it to reconnect. */
const COPY_LIFETIME = 5 * 60_000;
/** The source, what was rescued from it, and replays. */
const EXTERNAL_QUEUES = 3;

interface MemberSetup {
  readonly services: Services;
  readonly spec: GroupSpec;
  readonly group: GroupRecord;
  consume(claim: Claim): Promise<void>;
  /** Gives the engine's report. */
  compose(): string;
}

/** This instance in one group: it reads the queues that its rank gives it. */
export class RabbitMembership implements Joinable {
  readonly #reset = new AbortController();
  readonly reset: AbortSignal = this.#reset.signal;
  readonly name: string;
  readonly assignor: PartitionAssignor;
  readonly #setup: MemberSetup;
  readonly #consumerSetup: QueueConsumerSetup;
  readonly #faults: FaultSet;
  readonly #claims = new Set<ChannelClaim>();
  readonly #assignments = new Map<string, AssignmentController>();
  /** The latest reading of each queue, draining or not. */
  readonly #readings = new Map<string, Promise<void>>();
  readonly #leaving = new AbortController();
  /** A broadcast instance's own queue. */
  readonly #copy: string | undefined;
  /** The most queues that it reads at once. */
  readonly #queues: number;
  #freeUnacked: () => void = ignore;
  #group: GroupRecord;
  #layoutId: string;
  #assigning: Promise<void> | undefined;
  #left: Promise<void> | undefined;
  #deleted = false;
  #outdated = false;

  constructor(setup: MemberSetup) {
    const { services, spec, consume } = setup;
    const { registry } = services;
    const handles = matcherOf(spec.handles);
    const faults = new FaultSet((error) => this.#leaving.signal.aborted || services.report(error));
    this.#faults = faults;
    this.name = spec.name;
    this.#setup = setup;
    this.#group = setup.group;
    this.#layoutId = registry.latest.id;
    this.#copy = spec.mode === "broadcast" ? services.names.ofGroup(spec.name, `copy/${newToken()}`) : undefined;
    this.#queues = spec.external !== undefined ? EXTERNAL_QUEUES : ownsPartitions(spec) ? registry.partitions + 1 : 1;
    const repair = (queue: string): Promise<void> => this.#repair(queue);
    const wasDeleted = (incarnation: string): boolean => isEarlier(incarnation, this.#group.incarnation);
    const journal = new GroupJournal(services, () => this.#group);
    const stores = { journal, wakeUps: new WakeUps(services, spec.name, journal) };
    this.#consumerSetup = { services, spec, faults, claims: this.#claims, wasDeleted, consume, repair, ...stores };
    this.assignor = new PartitionAssignor({
      session: services,
      group: spec.name,
      partitions: ownsPartitions(spec) ? registry.partitions : spec.mode === "ordered" ? 1 : 0,
      faults,
      tier: () => (this.#copy || (!this.#outdated && this.#group.bindings.every(handles)) ? "current" : "outdated"),
      assign: (partitions) =>
        this.#read(partitions && !this.#leaving.signal.aborted ? this.#sourcesOf(partitions) : []),
    });
  }

  /** Deliveries that the broker counts as neither ready nor settled. */
  get held(): number {
    return [...this.#claims].reduce((sum, claim) => sum + claim.acks.held, 0);
  }

  /** The partitions whose queues deliver to this instance. */
  get served(): number[] {
    return [...this.#claims].flatMap(({ partition, isServed }) => (isServed ? (partition ?? []) : []));
  }

  /** None from an instance that is leaving, which `stats` does not count. */
  get report(): string | null {
    return this.#leaving.signal.aborted ? null : this.#setup.compose();
  }

  async start(): Promise<void> {
    const { services, spec } = this.#setup;
    const { connection, registry, unacked } = services;
    this.#freeUnacked = unacked.reserveGroup(this.name, this.#queues);
    await this.#declareCopy();
    registry.watchers.add(this.#follow);
    this.#follow(registry.latest);
    const fault = await new Promise<LanebusError | undefined>((onFirst) => {
      this.#assigning = this.assignor.run(this.#leaving.signal, onFirst).then(() => onFirst(undefined), onFirst);
    });
    if (fault) throw fault;
    await connection.checkRoom();
    const watch = { services, group: this.name, claims: this.#claims, faults: this.#faults };
    if (ownsPartitions(spec)) void watchForStrayConsumers(watch, this.#leaving.signal);
  }

  problem(): string | undefined {
    return this.#deleted ? groupDeleted(this.name).message : this.#faults.problem;
  }

  setOutdated(isOutdated: boolean): void {
    this.#outdated = isOutdated;
    this.assignor.rebalanceNow();
  }

  leave(handlersEnded?: Promise<void>): Promise<void> {
    if (handlersEnded)
      new InstanceCounter(this.#setup.services, this.name).countAsFinishing(handlersEnded).catch(ignore);
    this.#left ??= this.#leave();
    return this.#left;
  }

  abandon(): void {
    void this.leave();
  }

  async #leave(): Promise<void> {
    const { connection, registry } = this.#setup.services;
    const copy = this.#copy;
    registry.watchers.delete(this.#follow);
    this.#leaving.abort();
    this.#read([]);
    await Promise.all([this.#assigning, ...this.#readings.values()]);
    this.#freeUnacked();
    const { spec } = this.#setup;
    if (copy)
      await connection.use(({ amqp }) => registry.topologyOf(spec).deleteCopy(amqp, copy, spec.bindings)).catch(ignore);
  }

  #sourcesOf(partitions: readonly number[]): QueueSpec[] {
    const { services, spec } = this.#setup;
    const maxCredit = services.unacked.prefetchFor(this.#queues);
    const whole = Math.min(MAX_WINDOW, maxCredit);
    const plain = { partition: undefined, external: false, prefetch: undefined, maxCredit };
    const shared = { ...plain, queue: services.names.ofGroup(spec.name, undefined) };
    if (this.#copy) return [{ ...plain, queue: this.#copy, prefetch: whole }];
    if (spec.external === undefined) {
      const prefetch = Math.min(partitionWindow(services.registry.partitions), maxCredit);
      const queueOf = (partition: number): string => services.names.ofGroup(spec.name, partition);
      return [shared, ...partitions.map((partition) => ({ ...plain, queue: queueOf(partition), partition, prefetch }))];
    }
    const source = { ...plain, queue: spec.external, external: true };
    if (spec.mode === "unordered") return [shared, source];
    // The source's one reader also takes the replays, so that they share its lanes.
    return partitions.length === 0 ? [] : [{ ...source, prefetch: whole, beside: shared }];
  }

  /** Reads these queues, and drains the others. */
  #read(sources: readonly QueueSpec[]): void {
    if (this.reset.aborted && this.#assignments.size === 0) return;
    const wanted = new Set(sources.map(({ queue }) => queue));
    for (const [queue, controller] of this.#assignments) {
      if (wanted.has(queue)) continue;
      this.#assignments.delete(queue);
      controller.drain();
    }
    for (const source of sources) {
      if (this.#assignments.has(source.queue)) continue;
      const controller = new AssignmentController(this.#setup.services.lease.check);
      const before = this.#readings.get(source.queue) ?? Promise.resolve();
      const consumer = new QueueConsumer(this.#consumerSetup, source);
      this.#assignments.set(source.queue, controller);
      const reading = before.then(() => consumer.run(controller));
      this.#readings.set(source.queue, reading);
    }
  }

  readonly #follow = (layout: Layout): void => {
    const group = findGroup(layout, this.name);
    if (layout.id !== this.#layoutId) this.#redeclare().catch(ignore);
    else if (group?.incarnation === this.#group.incarnation) {
      if (group.resetting || group.reset !== this.#group.reset) this.#reset.abort();
      this.#group = group;
      this.assignor.rebalanceNow();
      if (this.#assigning) this.#bindCopy().catch(ignore);
    } else {
      this.#deleted = true;
      this.#setup.services.report(groupDeleted(this.name));
      void this.leave();
    }
  };

  /** The broker has lost the layout, which is no wish to delete the group. */
  readonly #redeclare = singleFlight(async (): Promise<void> => {
    const { services, spec } = this.#setup;
    this.#group = await services.registry.declare(spec);
    this.#layoutId = services.registry.latest.id;
    const message = `The broker has lost its record of group "${this.name}". It is declared again. Find out what deleted it.`;
    services.report(new LanebusError("RESOURCE_LOST", message));
  });

  async #repair(queue: string): Promise<void> {
    await this.#restore();
    if (!this.#leaving.signal.aborted) this.#setup.services.report(resourceLost(`The queue "${queue}" was gone`));
  }

  readonly #restore = singleFlight(async (): Promise<void> => {
    const { registry } = this.#setup.services;
    await registry.repair(this.name);
    if (registry.latest.id !== this.#layoutId) await this.#redeclare();
    if (!this.#leaving.signal.aborted) await this.#declareCopy();
  });

  async #declareCopy(): Promise<void> {
    const copy = this.#copy;
    if (!copy) return;
    const options = quorum({ "x-single-active-consumer": true, "x-expires": COPY_LIFETIME });
    await this.#setup.services.connection.use(({ amqp }) => amqp.assertQueue(copy, options));
    await this.#bindCopy();
  }

  async #bindCopy(): Promise<void> {
    const { services, spec } = this.#setup;
    const copy = this.#copy;
    if (!copy) return;
    await services.connection.use(({ amqp }) => services.registry.topologyOf(spec).bind(amqp, copy, spec.bindings));
  }
}
