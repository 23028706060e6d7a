import { LanebusError } from "../../errors.ts";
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
  StartCounter,
  Tap,
} from "../../port/transport.ts";
import { describe } from "../../support/describe.ts";
import { invalidOption } from "../../support/options.ts";
import { Clock } from "./client/clock.ts";
import { Reply, tolerate } from "./client/errors.ts";
import { Line } from "./client/line.ts";
import { reviveMessage } from "./consume/message.ts";
import { openTap } from "./consume/tap.ts";
import { RabbitDeadLetters } from "./dead-letters/dead-letters.ts";
import { Probes } from "./delays/probes.ts";
import { Lease } from "./membership/lease.ts";
import { RabbitMembership } from "./membership/membership.ts";
import type { ResolvedOptions } from "./options.ts";
import { Outlet } from "./publish/outlet.ts";
import { Writer } from "./publish/writer.ts";
import { ControlListener, SEATS_KEY, tell } from "./state/control.ts";
import type { Access } from "./state/record-queue.ts";
import { findGroup, Registry } from "./state/registry.ts";
import { Starts } from "./state/starts.ts";
import { type Holdings, StatsReader } from "./state/stats.ts";
import { MAX_NAME_BYTES, Names } from "./storage/names.ts";

const KEEPS_NO_HISTORY = "The broker keeps only what groups have not settled. Leave the option out.";

/** The transport port on RabbitMQ. An alarm blocks any connection that publishes, so consuming has another. */
export class RabbitConnection implements Connection {
  /** Small batches, since one is answered only when all of it is confirmed, and until then its callers send no more. */
  readonly batching: Batching = { size: 32, parallel: 256, atomic: false };
  readonly maxHandlerTime: number;
  readonly #lines: readonly Line[];
  readonly #access: Access;
  readonly #registry: Registry;
  readonly #clock: Clock;
  readonly #lease: Lease;
  readonly #writer: Writer;
  readonly #probes: Probes;
  readonly #starts: Starts;
  readonly #control: ControlListener;
  readonly #members = new Memberships<RabbitMembership>();
  readonly #closed = this.#members.closed;

  private constructor(options: ResolvedOptions, settings: OpenSettings) {
    const report = exceptOutage(settings.report, () => this.problem(), this.#closed);
    const lineFor = (purpose: string): Line => new Line(options, `${settings.service} (${purpose})`, report);
    const line = lineFor("consuming");
    const publishing = options.connection ? line : lineFor("publishing");
    const names = new Names(settings.namespace);
    const access = { names, line, outlet: new Outlet(publishing, names), report };
    const handlers = { seatsChanged: this.#seatsChanged, census: this.#holdings };
    this.maxHandlerTime = options.holdTime;
    this.#lines = [...new Set([line, publishing])];
    this.#access = access;
    this.#registry = new Registry(access, settings);
    this.#clock = new Clock(access);
    this.#lease = new Lease(line, names);
    this.#writer = new Writer(access, this.#registry, this.#clock);
    this.#probes = new Probes(access, this.#registry, this.#writer.delays, options.checkInterval);
    this.#starts = new Starts(access, this.#registry, this.#clock);
    this.#control = new ControlListener(access, this.#registry, handlers, this.#closed);
  }

  static async open(options: ResolvedOptions, settings: OpenSettings): Promise<Connection> {
    if (settings.retention !== undefined && !settings.secondary)
      throw unsupported("RabbitMQ", "retention", KEEPS_NO_HISTORY);
    const connection = new RabbitConnection(options, settings);
    try {
      await connection.#open();
      // A bus that only inspects declares nothing.
      if (!settings.mustExist) void connection.#registry.keep(options.checkInterval, connection.#closed);
      return connection;
    } catch (error) {
      await connection.close();
      throw error;
    }
  }

  get partitions(): number {
    return this.#registry.partitions;
  }

  get maxEventSize(): number {
    return this.#access.outlet.maxSize;
  }

  now(): number {
    return this.#clock.now();
  }

  ageOf(time: number): number {
    return this.#clock.ageOf(time);
  }

  problem(): string | undefined {
    return this.#lines.find((line) => line.problem)?.problem?.message;
  }

  stall(): string | undefined {
    return this.#probes.problem;
  }

  append(batch: readonly Outgoing[]): Promise<readonly (LanebusError | undefined)[]> {
    return this.#writer.append(batch);
  }

  revoke(terms: readonly string[]): Promise<void> {
    return this.#writer.gates.revoke(terms);
  }

  async declare(spec: GroupSpec): Promise<void> {
    if (spec.from === "beginning") throw unsupported("RabbitMQ", `from: "beginning"`, KEEPS_NO_HISTORY);
    if (spec.external !== undefined) await this.#checkSource(spec.external);
    await this.#registry.declare(spec);
  }

  async join(
    spec: GroupSpec,
    consume: (claim: Claim) => Promise<void>,
    report: () => string,
    prepare?: Prepare,
  ): Promise<Membership> {
    await this.#control.open();
    const group = existing(spec.name, findGroup(this.#registry.latest, spec.name));
    const setup = {
      access: this.#access,
      registry: this.#registry,
      starts: this.#starts,
      holdTime: this.maxHandlerTime,
      spec,
      group,
      consume,
      compose: report,
      lease: this.#lease,
      announce: () => tell(this.#access, SEATS_KEY, spec.name),
    };
    return this.#members.join(group, prepare, () => {
      void this.#writer.delays.keep(this.#closed);
      void this.#probes.keep(this.#closed);
      return new RabbitMembership(setup);
    });
  }

  tap(pattern: string, onGap?: () => void): Promise<Tap> {
    return openTap(this.#access, pattern, this.#closed, onGap);
  }

  unbind(group: string, pattern: string): Promise<void> {
    return this.#registry.unbind(group, pattern);
  }

  deleteGroup(group: string): Promise<void> {
    return this.#registry.delete(group);
  }

  stats(): Promise<GroupStats[]> {
    return new StatsReader(this.#access, this.#registry).stats();
  }

  deadLetters(group: string): DeadLetterStore {
    return new RabbitDeadLetters(this.#access, this.#registry, this.#clock, group, this.maxHandlerTime);
  }

  starts(group: string): StartCounter {
    return this.#starts.of(group);
  }

  revive(origin: string, body: Body): unknown {
    return reviveMessage(origin, body);
  }

  async close(): Promise<void> {
    this.#members.close();
    await Promise.all(this.#lines.map((line) => line.close()));
  }

  async #open(): Promise<void> {
    for (const line of this.#lines) await line.connect();
    void this.#lease.keep(this.#closed);
    await this.#registry.ensure();
    await this.#registry.read();
    await this.#clock.read();
    void this.#clock.follow(this.#closed);
  }

  async #checkSource(queue: string): Promise<void> {
    if (Buffer.byteLength(queue) > MAX_NAME_BYTES) {
      throw new LanebusError("INVALID_NAME", `external: ${describe(queue)} is too long for the name of a queue.`);
    }
    const found = this.#access.line.use(({ channel }) => channel.checkQueue(queue));
    if (await found.catch(tolerate(Reply.notFound))) return;
    throw invalidOption(
      `external: there is no queue ${describe(queue)} in this vhost. Check the name, or declare it first.`,
    );
  }

  readonly #seatsChanged = (group: string): void => {
    for (const member of this.#members.all) if (member.name === group) member.seating.lookAgain();
  };

  readonly #holdings = (): Holdings =>
    this.#members.all.map(({ name, held, report }) => [name, held + (this.#writer.retrying.get(name) ?? 0), report]);
}
