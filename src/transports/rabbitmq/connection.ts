import type { LanebusError } from "../../errors.ts";
import { exceptOutage } from "../../kit/faults.ts";
import { existing } from "../../kit/group-rules.ts";
import { Memberships } from "../../kit/memberships.ts";
import { unsupported } from "../../port/errors.ts";
import type {
  Batching,
  Body,
  Claim,
  Connection,
  DeadLetterStore,
  GroupSpec,
  GroupStats,
  Membership,
  OpenSettings,
  Outgoing,
  Prepare,
  ResetPlan,
  ResetPoint,
  StartCounter,
  Tap,
} from "../../port/transport.ts";
import { RabbitClock } from "./client/clock.ts";
import { ConfirmPublisher } from "./client/confirm-publisher.ts";
import { ManagedConnection } from "./client/managed-connection.ts";
import { openTap } from "./consume/tap.ts";
import { UnackedBudget } from "./consume/unacked.ts";
import { RabbitDeadLetters } from "./dead-letters/dead-letters.ts";
import { Probes } from "./delays/probes.ts";
import { reviveMessage } from "./external/message.ts";
import { checkSource } from "./external/source.ts";
import { HeartbeatLease } from "./membership/lease.ts";
import { watchMajority } from "./membership/majority.ts";
import { RabbitMembership } from "./membership/membership.ts";
import type { ResolvedOptions } from "./options.ts";
import { RabbitAppender } from "./publish/appender.ts";
import { GroupJournal } from "./route-store/journal.ts";
import type { Services } from "./services.ts";
import { listenToControl } from "./state/control-listener.ts";
import { CounterStore } from "./state/counters.ts";
import { findGroup } from "./state/layout.ts";
import { RabbitRegistry } from "./state/registry.ts";
import { awaitReset, planReset } from "./state/reset.ts";
import { type InstanceStats, readStats } from "./state/stats.ts";
import { deleteNamespace } from "./storage/deletion.ts";
import { Names } from "./storage/names.ts";
import { keepRenewing } from "./storage/renewal.ts";

const KEEPS_NO_HISTORY = "The broker keeps only what groups have not settled. Leave the option out.";

/** The transport port on RabbitMQ. An alarm blocks any connection that publishes, so consuming has another. */
export class RabbitConnection implements Connection {
  /** Small batches, since one is answered only when all of it is confirmed, and until then its callers send no more. */
  readonly batching: Batching = { size: 32, parallel: 256, atomic: false, dropsDuplicates: false };
  readonly maxHandlerTime: number;
  readonly #connections: readonly ManagedConnection[];
  readonly #services: Services;
  readonly #appender: RabbitAppender;
  readonly #probes: Probes;
  readonly #members = new Memberships<RabbitMembership>();
  #listening: Promise<void> | undefined;
  #watchingDelays: Promise<unknown> | undefined;

  private constructor(options: ResolvedOptions, settings: OpenSettings) {
    const { closed } = this.#members;
    const report = exceptOutage(settings.report, () => this.problem(), closed);
    const connectionFor = (purpose: string): ManagedConnection =>
      new ManagedConnection(options, `${settings.service} (${purpose})`, report);
    const connection = connectionFor("consuming");
    const publishing = options.connection ? connection : connectionFor("publishing");
    const names = new Names(settings.namespace);
    const session = { names, options, connection, publisher: new ConfirmPublisher(publishing, names), closed, report };
    const registry = new RabbitRegistry(session, settings);
    const clock = new RabbitClock(session);
    const counters = new CounterStore(session, registry, clock);
    this.maxHandlerTime = options.holdTime;
    this.#connections = [...new Set([connection, publishing])];
    const unacked = new UnackedBudget(() => registry.latest.maxUnacked);
    this.#services = { ...session, registry, clock, counters, unacked, lease: new HeartbeatLease(connection, names) };
    this.#appender = new RabbitAppender(this.#services);
    this.#probes = new Probes(this.#services);
  }

  static async open(options: ResolvedOptions, settings: OpenSettings): Promise<Connection> {
    if (settings.retention !== undefined && !settings.secondary)
      throw unsupported("RabbitMQ", "retention", KEEPS_NO_HISTORY);
    const opening = new RabbitConnection(options, settings);
    try {
      await opening.#open().catch(opening.#blameLimit);
      // A bus that only inspects declares nothing.
      if (!settings.mustExist) void opening.#services.registry.keep();
      if (options.queueExpiry !== undefined) void keepRenewing(opening.#services, options.queueExpiry);
      return opening;
    } catch (error) {
      await opening.close();
      throw error;
    }
  }

  get partitions(): number {
    return this.#services.registry.partitions;
  }

  get maxEventSize(): number {
    return this.#services.publisher.maxSize;
  }

  now(): number {
    return this.#services.clock.now();
  }

  ageOf(time: number): number {
    return this.#services.clock.ageOf(time);
  }

  problem(): string | undefined {
    return this.#connections.find((connection) => connection.problem)?.problem?.message;
  }

  stall(): string | undefined {
    return this.#probes.problem;
  }

  append(batch: readonly Outgoing[]): Promise<readonly (LanebusError | undefined)[]> {
    return this.#appender.append(batch);
  }

  revoke(terms: readonly string[]): Promise<void> {
    return this.#appender.fencing.revoke(terms);
  }

  async declare(spec: GroupSpec): Promise<void> {
    if (spec.from === "beginning") throw unsupported("RabbitMQ", `from: "beginning"`, KEEPS_NO_HISTORY);
    if (spec.external !== undefined) await checkSource(this.#services.connection, spec.external);
    await this.#services.registry.declare(spec).catch(this.#blameLimit);
  }

  async join(
    spec: GroupSpec,
    consume: (claim: Claim) => Promise<void>,
    report: () => string,
    prepare?: Prepare,
  ): Promise<Membership> {
    const services = this.#services;
    this.#listening ??= listenToControl(services, this.#rebalance, this.#instanceStats).catch((error: unknown) => {
      this.#listening = undefined;
      throw error;
    });
    await this.#listening.catch(this.#blameLimit);
    while (findGroup(services.registry.latest, spec.name)?.resetting) await awaitReset(services, spec.name);
    const group = existing(spec.name, findGroup(services.registry.latest, spec.name));
    this.#watchingDelays ??= Promise.all([this.#appender.delays.keep(), this.#probes.keep()]);
    const setup = { services, spec, group, consume, compose: report };
    return this.#members.join(group, prepare, () => new RabbitMembership(setup)).catch(this.#blameLimit);
  }

  tap(pattern: string, onGap?: () => void): Promise<Tap> {
    return openTap(this.#services, pattern, onGap);
  }

  unbind(group: string, pattern: string): Promise<void> {
    return this.#services.registry.unbind(group, pattern);
  }

  deleteGroup(group: string): Promise<void> {
    return this.#services.registry.delete(group);
  }

  planReset(group: string, from: ResetPoint): Promise<ResetPlan> {
    return planReset(this.#services, group, from);
  }

  deleteNamespace(): Promise<void> {
    return deleteNamespace(this.#services);
  }

  stats(): Promise<GroupStats[]> {
    return readStats(this.#services);
  }

  deadLetters(group: string): DeadLetterStore {
    return new RabbitDeadLetters(this.#services, group);
  }

  async journals(name: string, partition?: number): Promise<string[]> {
    const group = await this.#services.registry.get(name);
    const journals = await new GroupJournal(this.#services, () => group).peek();
    if (partition !== undefined)
      return [String(partition), "source"].flatMap((route) => journals.get(route)?.text ?? []);
    return [...journals.values()].filter(({ counts }) => counts.parkedEvents > 0).map(({ text }) => text);
  }

  starts(group: string): StartCounter {
    return this.#services.counters.of(group);
  }

  revive(origin: string, body: Body): unknown {
    return reviveMessage(origin, body);
  }

  async close(): Promise<void> {
    this.#members.close();
    await Promise.all(this.#connections.map((connection) => connection.close()));
  }

  async #open(): Promise<void> {
    const { lease, registry, clock, closed } = this.#services;
    for (const connection of this.#connections) await connection.connect();
    void lease.keep(closed);
    void watchMajority(this.#services, () => lease.isInUse);
    await registry.ensure();
    await registry.read();
    await clock.read();
    void clock.follow();
  }

  /** A call that is cut short hears only that its channel has closed. */
  readonly #blameLimit = (error: unknown): never => {
    throw this.#connections.find(({ limit }) => limit)?.limit ?? error;
  };

  readonly #rebalance = (group: string): void => {
    for (const member of this.#members.all) if (member.name === group) member.assignor.rebalanceNow();
  };

  readonly #instanceStats = (): InstanceStats =>
    this.#members.all.map(({ name, held, report, served }) => {
      const retrying = this.#appender.retrying.get(name) ?? 0;
      return [name, held + retrying, report, served];
    });
}
