import { busStopped, type LanebusError } from "../../errors.ts";
import type { LogDriver } from "../../port/driver.ts";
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

/** Builds the transport port on a driver. It takes charge of the driver, and closes it on failure too. */
export async function connectLog(driver: LogDriver, settings: OpenSettings): Promise<Connection> {
  try {
    const namespace = new Namespace(driver.stateStore, settings);
    await namespace.open();
    return new LogConnection(driver, namespace, settings);
  } catch (error) {
    await driver.close();
    throw error;
  }
}

class LogConnection implements Connection {
  readonly partitions: number;
  readonly maxEventSize: number;
  readonly batching: Batching;
  readonly retention: Retention;
  readonly #driver: LogDriver;
  readonly #report: OpenSettings["report"];
  readonly #registry: Registry;
  readonly #statsReader: StatsReader;
  readonly #leader: GroupMember;
  readonly #members = new Memberships<LogMembership>();
  readonly #taps = new Set<Tap>();
  readonly #checkpoints = new Set<Checkpoint>();
  readonly #addressees: Addressees;
  #standsByAsLeader = false;

  constructor(driver: LogDriver, namespace: Namespace, settings: OpenSettings) {
    this.partitions = namespace.partitions;
    this.maxEventSize = driver.maxEventSize;
    this.batching = driver.batching;
    this.retention = { get: () => namespace.read().then(retentionOf), set: (ms) => namespace.setRetention(ms) };
    this.#driver = driver;
    this.#report = exceptOutage(settings.report, () => driver.problem(), this.#members.closed);
    this.#registry = new Registry(driver, namespace);
    this.#addressees = new Addressees(driver, this.#registry);
    this.#statsReader = new StatsReader(driver, this.#registry);
    this.#leader = leaderElection({ driver, namespace, statsReader: this.#statsReader, report: this.#report });
    // A tool that only looks at a namespace does none of its chores.
    if (!settings.mustExist) this.#standByAsLeader();
  }

  now(): number {
    return this.#driver.stateStore.now();
  }

  ageOf(time: number): number {
    return this.#driver.stateStore.clock?.ageOf(time) ?? this.now() - time;
  }

  problem(): string | undefined {
    return this.#driver.problem();
  }

  append(batch: readonly Outgoing[]): Promise<readonly (LanebusError | undefined)[]> {
    this.#standByAsLeader();
    return batch.some(({ to }) => to !== undefined) ? this.#addressees.append(batch) : this.#driver.append(batch);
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
    const driver = this.#driver;
    const registry = this.#registry;
    const [definition, source] = await Promise.all([registry.get(spec.name), registry.sourceOf(spec)]);
    const heads = spec.mode === "broadcast" ? await driver.heads(this.partitions + 1) : [];
    const broadcastFrom = heads.map((head) => (spec.from === "now" ? head : 0));
    const shared = { driver, registry, checkpoints: this.#checkpoints, report: this.#report };
    const setup = { ...shared, spec, definition, source, broadcastFrom, consume, composeReport: report };
    return this.#members.join(definition.record, prepare, () => new LogMembership(setup));
  }

  async tap(pattern: string): Promise<Tap> {
    const heads = await this.#driver.heads(this.partitions + 1);
    if (this.#members.closed.aborted) throw busStopped();
    const tap = new LogTap(this.#driver, heads, pattern, this.#report);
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
    const table = this.#driver.deadLetters(group);
    const store = letterStore(this.#driver.stateStore, group, () => this.#registry.get(group).then(() => table));
    return { ...store, add: (body, note) => table.add(body, note) };
  }

  starts(group: string): StartCounter {
    return startCounter(this.#driver.stateStore, group);
  }

  revive(origin: string, body: Body): unknown {
    return this.#driver.revive?.(origin, body);
  }

  async close(): Promise<void> {
    this.#members.close();
    const taps = [...this.#taps].map((tap) => tap.close());
    await endsWithin(LEADER_HANDOVER_TIME, Promise.all([this.#leader.leave(), ...taps]));
    this.#leader.abandon(busStopped());
    await this.#driver.close().catch(ignore);
  }

  #standByAsLeader(): void {
    if (this.#standsByAsLeader || this.#members.closed.aborted) return;
    this.#standsByAsLeader = true;
    void this.#leader.join();
  }
}
