import { busStopped, type LanebusError } from "../../errors.ts";
import type { Log } from "../../port/driver.ts";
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
  Retention,
  StartCounter,
  Tap,
} from "../../port/transport.ts";
import { ignore } from "../../support/async.ts";
import { endsWithin } from "../../support/time.ts";
import { letterStore } from "../dead-letters.ts";
import { exceptOutage } from "../faults.ts";
import type { GroupMember } from "../membership/group-member.ts";
import { Memberships } from "../memberships.ts";
import { startCounter } from "../state/starts.ts";
import { Addressees } from "./addressees.ts";
import type { Checkpoint } from "./consume/checkpoint.ts";
import { LogMembership } from "./groups/membership.ts";
import { Namespace, retentionOf } from "./groups/namespace.ts";
import { Registry } from "./groups/registry.ts";
import { leaderElection } from "./leader.ts";
import { StatsReader } from "./stats.ts";
import { LogTap } from "./tap.ts";

const LEADER_HANDOVER_TIME = 500;

/** Builds the transport port on a log. It takes charge of the log, and closes it on failure too. */
export async function connectLog(log: Log, settings: OpenSettings): Promise<Connection> {
  try {
    const namespace = new Namespace(log.stateStore, settings);
    await namespace.open();
    return new LogConnection(log, namespace, settings);
  } catch (error) {
    await log.close();
    throw error;
  }
}

class LogConnection implements Connection {
  readonly partitions: number;
  readonly maxEventSize: number;
  readonly batching: Batching;
  readonly retention: Retention;
  readonly #log: Log;
  readonly #report: OpenSettings["report"];
  readonly #registry: Registry;
  readonly #statsReader: StatsReader;
  readonly #leader: GroupMember;
  readonly #members = new Memberships<LogMembership>();
  readonly #taps = new Set<Tap>();
  readonly #checkpoints = new Set<Checkpoint>();
  readonly #addressees: Addressees;
  #standsByAsLeader = false;

  constructor(log: Log, namespace: Namespace, settings: OpenSettings) {
    this.partitions = namespace.partitions;
    this.maxEventSize = log.maxEventSize;
    this.batching = log.batching;
    this.retention = { get: () => namespace.read().then(retentionOf), set: (ms) => namespace.setRetention(ms) };
    this.#log = log;
    this.#report = exceptOutage(settings.report, () => log.problem(), this.#members.closed);
    this.#registry = new Registry(log, namespace);
    this.#addressees = new Addressees(log, this.#registry);
    this.#statsReader = new StatsReader(log, this.#registry);
    this.#leader = leaderElection({ log, namespace, statsReader: this.#statsReader, report: this.#report });
    // A tool that only looks at a namespace does none of its chores.
    if (!settings.mustExist) this.#standByAsLeader();
  }

  now(): number {
    return this.#log.stateStore.now();
  }

  ageOf(time: number): number {
    return this.#log.stateStore.clock?.ageOf(time) ?? this.now() - time;
  }

  problem(): string | undefined {
    return this.#log.problem();
  }

  append(batch: readonly Outgoing[]): Promise<readonly (LanebusError | undefined)[]> {
    this.#standByAsLeader();
    return batch.some(({ to }) => to !== undefined) ? this.#addressees.append(batch) : this.#log.append(batch);
  }

  declare(spec: GroupSpec): Promise<void> {
    return this.#registry.declare(spec);
  }

  async join(
    spec: GroupSpec,
    consume: (claim: Claim) => Promise<void>,
    report: () => string,
    prepare?: Prepare,
  ): Promise<Membership> {
    this.#standByAsLeader();
    const log = this.#log;
    const registry = this.#registry;
    const [definition, source] = await Promise.all([registry.get(spec.name), registry.sourceOf(spec)]);
    const heads = spec.mode === "broadcast" ? await log.heads(this.partitions + 1) : [];
    const broadcastFrom = heads.map((head) => (spec.from === "now" ? head : 0));
    const shared = { log, registry, checkpoints: this.#checkpoints, report: this.#report };
    const setup = { ...shared, spec, definition, source, broadcastFrom, consume, composeReport: report };
    return this.#members.join(definition.record, prepare, () => new LogMembership(setup));
  }

  async tap(pattern: string): Promise<Tap> {
    const heads = await this.#log.heads(this.partitions + 1);
    if (this.#members.closed.aborted) throw busStopped();
    const tap = new LogTap(this.#log, heads, pattern, this.#report);
    this.#taps.add(tap);
    return { read: () => tap.read(), close: () => tap.close().finally(() => this.#taps.delete(tap)) };
  }

  unbind(group: string, pattern: string): Promise<void> {
    return this.#registry.unbind(group, pattern);
  }

  async deleteGroup(group: string): Promise<void> {
    await this.#registry.delete(group);
    this.#addressees.forget(group);
  }

  async stats(): Promise<GroupStats[]> {
    await Promise.all([...this.#checkpoints].map((checkpoint) => checkpoint.flush()));
    return this.#statsReader.stats();
  }

  deadLetters(group: string): DeadLetterStore {
    const table = this.#log.deadLetters(group);
    const store = letterStore(this.#log.stateStore, group, () => this.#registry.get(group).then(() => table));
    return { ...store, add: (body, note) => table.add(body, note) };
  }

  starts(group: string): StartCounter {
    return startCounter(this.#log.stateStore, group);
  }

  revive(origin: string, body: Body): unknown {
    return this.#log.revive?.(origin, body);
  }

  async close(): Promise<void> {
    this.#members.close();
    const taps = [...this.#taps].map((tap) => tap.close());
    await endsWithin(LEADER_HANDOVER_TIME, Promise.all([this.#leader.leave(), ...taps]));
    this.#leader.abandon(busStopped());
    await this.#log.close().catch(ignore);
  }

  #standByAsLeader(): void {
    if (this.#standsByAsLeader || this.#members.closed.aborted) return;
    this.#standsByAsLeader = true;
    void this.#leader.take();
  }
}
