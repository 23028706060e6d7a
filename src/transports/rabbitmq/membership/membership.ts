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
import type { QueueClaim, Source } from "../consume/claim.ts";
import { Reader, type ReaderSetup } from "../consume/reader.ts";
import type { RescueSetup } from "../consume/rescue.ts";
import type { Access } from "../state/record-queue.ts";
import { findGroup, type GroupRecord, isEarlier, type Layout, type Registry } from "../state/registry.ts";
import type { Starts } from "../state/starts.ts";
import { ownsPartitions, quorum } from "../storage/topology.ts";
import type { Lease } from "./lease.ts";
import { Seating } from "./seating.ts";

/** How long a broadcast instance's queue waits for it to reconnect. */
const COPY_LIFETIME = 5 * 60_000;

export interface MemberSetup {
  readonly access: Access;
  readonly registry: Registry;
  readonly starts: Starts;
  readonly lease: Lease;
  readonly holdTime: number;
  readonly spec: GroupSpec;
  readonly group: GroupRecord;
  consume(claim: Claim): Promise<void>;
  /** Gives the engine's report. */
  compose(): string;
  announce(): Promise<void>;
}

function rescueOf({ access, registry, spec }: MemberSetup): RescueSetup | undefined {
  if (spec.external === undefined) return undefined;
  return {
    access,
    from: spec.external,
    to: registry.topologyOf(spec).rescued ?? access.names.ofGroup(spec.name, undefined),
    ordered: spec.mode === "ordered",
    ensure: registry.ensure,
    repair: () => registry.repair(spec.name),
  };
}

/** This instance in one group: it reads the queues that its seat gives it. */
export class RabbitMembership implements Joinable {
  readonly name: string;
  readonly seating: Seating;
  readonly #setup: MemberSetup;
  readonly #readerSetup: ReaderSetup;
  readonly #faults: FaultSet;
  readonly #claims = new Set<QueueClaim>();
  readonly #assignments = new Map<string, AssignmentController>();
  /** The latest reading of each queue, draining or not. */
  readonly #readings = new Map<string, Promise<void>>();
  readonly #leaving = new AbortController();
  /** A broadcast instance's own queue. */
  readonly #copy: string | undefined;
  #group: GroupRecord;
  #layoutId: string;
  #seated: Promise<void> | undefined;
  #left: Promise<void> | undefined;
  #deleted = false;

  constructor(setup: MemberSetup) {
    const { access, registry, starts, lease, holdTime, spec, consume, announce } = setup;
    const handles = matcherOf(spec.handles);
    const faults = new FaultSet((error) => this.#leaving.signal.aborted || access.report(error));
    this.#faults = faults;
    this.name = spec.name;
    this.#setup = setup;
    this.#group = setup.group;
    this.#layoutId = registry.latest.id;
    this.#copy = spec.mode === "broadcast" ? access.names.ofGroup(spec.name, `copy/${newToken()}`) : undefined;
    const lock = access.names.ofGroup(spec.name, "reader");
    const repair = (queue: string): Promise<void> => this.#repair(queue);
    const rescue = rescueOf(setup);
    this.#readerSetup = {
      access,
      starts,
      lease,
      holdTime,
      faults,
      claims: this.#claims,
      lock,
      rescue,
      isBygone: (incarnation) => isEarlier(incarnation, this.#group.incarnation),
      consume,
      repair,
    };
    this.seating = new Seating({
      access,
      group: spec.name,
      slots: ownsPartitions(spec) ? registry.partitions : spec.mode === "ordered" ? 1 : 0,
      faults,
      tier: () => (this.#copy || this.#group.bindings.every(handles) ? "current" : "outdated"),
      assign: (slots) => this.#read(slots && !this.#leaving.signal.aborted ? this.#sourcesOf(slots) : []),
      announce,
    });
  }

  /** Deliveries that the broker counts as neither ready nor settled. */
  get held(): number {
    return [...this.#claims].reduce((sum, claim) => sum + claim.acks.held, 0);
  }

  /** None from an instance that is leaving, which `stats` does not count. */
  get report(): string | null {
    return this.#leaving.signal.aborted ? null : this.#setup.compose();
  }

  async start(): Promise<void> {
    await this.#declareCopy();
    this.#setup.registry.watchers.add(this.#follow);
    this.#follow(this.#setup.registry.latest);
    const fault = await new Promise<LanebusError | undefined>((onFirst) => {
      this.#seated = this.seating.run(this.#leaving.signal, onFirst).then(() => onFirst(undefined));
    });
    if (fault) throw fault;
  }

  problem(): string | undefined {
    return this.#deleted ? groupDeleted(this.name).message : this.#faults.problem;
  }

  leave(): Promise<void> {
    this.#left ??= this.#leave();
    return this.#left;
  }

  abandon(): void {
    void this.leave();
  }

  async #leave(): Promise<void> {
    const { access, registry } = this.#setup;
    const copy = this.#copy;
    registry.watchers.delete(this.#follow);
    this.#leaving.abort();
    this.#read([]);
    await Promise.all([this.#seated, ...this.#readings.values()]);
    if (copy) await access.line.use(({ channel }) => channel.deleteQueue(copy)).catch(ignore);
  }

  #sourcesOf(slots: readonly number[]): Source[] {
    const { access, registry, spec } = this.#setup;
    const plain = { partition: undefined, foreign: false, prefetch: undefined };
    const shared = { ...plain, queue: access.names.ofGroup(spec.name, undefined) };
    if (this.#copy) return [{ ...plain, queue: this.#copy, prefetch: MAX_WINDOW }];
    if (spec.external === undefined) {
      const prefetch = partitionWindow(registry.partitions);
      const queueOf = (partition: number): string => access.names.ofGroup(spec.name, partition);
      return [shared, ...slots.map((partition) => ({ ...plain, queue: queueOf(partition), partition, prefetch }))];
    }
    const source = { ...plain, queue: spec.external, foreign: true };
    if (spec.mode === "unordered") return [shared, source];
    // The source's one reader also takes the replays, so that they share its lanes.
    return slots.length === 0 ? [] : [shared, { ...source, prefetch: MAX_WINDOW }];
  }

  /** Reads these queues, and drains the others. */
  #read(sources: readonly Source[]): void {
    const wanted = new Set(sources.map(({ queue }) => queue));
    for (const [queue, controller] of this.#assignments) {
      if (wanted.has(queue)) continue;
      this.#assignments.delete(queue);
      controller.drain();
    }
    for (const source of sources) {
      if (this.#assignments.has(source.queue)) continue;
      const controller = new AssignmentController(this.#setup.lease.check);
      const before = this.#readings.get(source.queue) ?? Promise.resolve();
      const reader = new Reader(this.#readerSetup, source);
      this.#assignments.set(source.queue, controller);
      this.#readings.set(
        source.queue,
        before.then(() => reader.run(controller)),
      );
    }
  }

  readonly #follow = (layout: Layout): void => {
    const group = findGroup(layout, this.name);
    if (layout.id !== this.#layoutId) this.#redeclare().catch(ignore);
    else if (group?.incarnation === this.#group.incarnation) {
      this.#group = group;
      this.seating.lookAgain();
      if (this.#seated) this.#bindCopy().catch(ignore);
    } else {
      this.#deleted = true;
      this.#setup.access.report(groupDeleted(this.name));
      void this.leave();
    }
  };

  /** The broker has lost the layout, which is no wish to delete the group. */
  readonly #redeclare = singleFlight(async (): Promise<void> => {
    const { access, registry, spec } = this.#setup;
    this.#group = await registry.declare(spec);
    this.#layoutId = registry.latest.id;
    const message = `The broker has lost its record of group "${this.name}". It is declared again. Find out what deleted it.`;
    access.report(new LanebusError("RESOURCE_LOST", message));
  });

  async #repair(queue: string): Promise<void> {
    await this.#restore();
    if (!this.#leaving.signal.aborted) this.#setup.access.report(resourceLost(`The queue "${queue}" was gone`));
  }

  readonly #restore = singleFlight(async (): Promise<void> => {
    const { registry } = this.#setup;
    await registry.repair(this.name);
    if (registry.latest.id !== this.#layoutId) await this.#redeclare();
    if (!this.#leaving.signal.aborted) await this.#declareCopy();
  });

  async #declareCopy(): Promise<void> {
    const copy = this.#copy;
    if (!copy) return;
    const options = quorum({ "x-single-active-consumer": true, "x-expires": COPY_LIFETIME });
    await this.#setup.access.line.use(({ channel }) => channel.assertQueue(copy, options));
    await this.#bindCopy();
  }

  async #bindCopy(): Promise<void> {
    const { access, registry, spec } = this.#setup;
    const copy = this.#copy;
    if (copy) await access.line.use(({ channel }) => registry.topologyOf(spec).bind(channel, copy, spec.bindings));
  }
}
