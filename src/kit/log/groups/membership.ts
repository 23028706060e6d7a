import { busStopped, LanebusError } from "../../../errors.ts";
import { matcherOf } from "../../../event/patterns.ts";
import {
  type Entry,
  type ExternalSource,
  type LogDriver,
  type PageStore,
  partitionAt,
  type QueueInterest,
  type QueueReader,
} from "../../../port/driver.ts";
import { groupDeleted } from "../../../port/errors.ts";
import type { Assignment, Claim, GroupSpec } from "../../../port/transport.ts";
import { type AssignmentController, taskGroup } from "../../assignment.ts";
import { FaultSet } from "../../faults.ts";
import { GroupMember, type MemberState } from "../../membership/group-member.ts";
import type { Joinable } from "../../memberships.ts";
import { whyRetire } from "../../reset.ts";
import { keys } from "../../state/keys.ts";
import type { ClaimSetup } from "../consume/base-claim.ts";
import type { Checkpoint } from "../consume/checkpoint.ts";
import { ExclusiveClaim, type Interests } from "../consume/exclusive-claim.ts";
import { FirstOpens } from "../consume/first-opens.ts";
import { consumeOwned } from "../consume/owned-partition.ts";
import { floorOf, Progress, startingAt } from "../consume/progress.ts";
import { QueueClaim } from "../consume/queue-claim.ts";
import { headOf } from "../scan-counts.ts";
import type { GroupDefinition } from "./definition.ts";
import { interestOf } from "./interest.ts";
import type { Registry } from "./registry.ts";

interface MemberSetup {
  readonly driver: LogDriver;
  readonly registry: Registry;
  readonly spec: GroupSpec;
  readonly definition: GroupDefinition;
  readonly source: ExternalSource | undefined;
  /** Where a broadcast instance starts on each route. */
  readonly broadcastFrom: readonly number[];
  readonly checkpoints: Set<Checkpoint>;
  consume(claim: Claim): Promise<void>;
  composeReport(): string;
  report(error: LanebusError): void;
}

/** This instance in one group: it turns the assignments that it is given into claims for the engine. */
export class LogMembership implements Joinable {
  readonly #reset = new AbortController();
  readonly reset: AbortSignal = this.#reset.signal;
  readonly #member: GroupMember;
  readonly #setup: MemberSetup;
  readonly #handles: (pattern: string) => boolean;
  readonly #binds: (type: string) => boolean;
  readonly #faults: FaultSet;
  readonly #firstOpens: FirstOpens | undefined;
  readonly #broadcast: Progress[];
  readonly #onRedefined = new Set<() => void>();
  #definition: GroupDefinition;
  #deleted = false;

  constructor(setup: MemberSetup) {
    const { driver, spec, definition, source } = setup;
    const readsSourceAlone = source && spec.mode === "ordered";
    this.#setup = setup;
    this.#faults = new FaultSet(setup.report);
    this.#firstOpens = driver.checkReaders && new FirstOpens();
    this.#definition = definition;
    this.#handles = matcherOf(spec.handles);
    this.#binds = matcherOf(spec.bindings);
    this.#broadcast = setup.broadcastFrom.map((position) => new Progress(startingAt(position)));
    const sharesWork = !readsSourceAlone && (spec.mode === "broadcast" || definition.queueRoutes > 0);
    this.#member = new GroupMember(driver.stateStore, {
      key: keys.roster(spec.name),
      partitions: readsSourceAlone ? 1 : definition.ownedRoutes.length,
      state: (version) => this.#state(version),
      own: (index, assignment) => (source ? this.#ownSource(source, assignment) : this.#ownRoute(index, assignment)),
      share: sharesWork ? (assignment) => this.#share(assignment) : undefined,
      composeReport: setup.composeReport,
      report: setup.report,
    });
  }

  problem(): string | undefined {
    if (this.#deleted) return groupDeleted(this.#setup.spec.name).message;
    return this.#member.problem() ?? this.#faults.problem;
  }

  async start(): Promise<void> {
    const fault = await this.#member.join();
    if (fault) throw fault;
    await this.#firstOpens?.check();
    await this.#setup.driver.checkReaders?.();
  }

  setOutdated(isOutdated: boolean): void {
    this.#member.setOutdated(isOutdated);
  }

  leave(handlersEnded?: Promise<void>): Promise<void> {
    return this.#member.leave(handlersEnded);
  }

  abandon(): void {
    this.#member.abandon(busStopped());
  }

  async #state(announced: number | undefined): Promise<MemberState> {
    if (!this.#deleted && (announced === undefined || announced > this.#definition.record.version))
      await this.#reload();
    const { record, bindings } = this.#definition;
    const standing = { isDeleted: this.#deleted, isReset: this.reset.aborted, isListed: announced !== undefined };
    const retire = whyRetire(record.name, standing);
    if (retire) return { version: Math.max(record.version, announced ?? 0), complete: false, retire };
    if (record.mode !== "broadcast") return { version: record.version, complete: bindings.every(this.#handles) };
    const floors = this.#broadcast.map((progress) => floorOf(progress.snapshot()));
    return { version: record.version, complete: true, floors };
  }

  async #reload(): Promise<void> {
    const { registry, spec, report } = this.#setup;
    const { incarnation, version } = this.#definition.record;
    const stored = await registry.stored(spec.name);
    const replacedAt = stored?.record.deleted ? stored.record.version : stored?.record.rebornAt;
    // Versions outlive a deletion, so a group that starts over at a low one means that the broker lost its data.
    if (replacedAt !== undefined && replacedAt > version) {
      this.#deleted = stored?.record.deleted === true || stored?.record.reset === undefined;
      if (this.#deleted) report(groupDeleted(spec.name));
      else this.#reset.abort();
    } else if (stored?.record.incarnation === incarnation) this.#redefine(stored);
    else {
      this.#redefine(await registry.create({ ...spec, from: spec.external === undefined ? "beginning" : spec.from }));
      report(resourceLost(`The broker has lost its record of group "${spec.name}"`, "what the broker still holds"));
    }
  }

  /** The readers hear of it before the heartbeat that tells others that this instance works by it. */
  #redefine(definition: GroupDefinition): void {
    this.#definition = definition;
    for (const listener of this.#onRedefined) listener();
  }

  #claimSetup(assignment: Assignment, source?: ExternalSource): ClaimSetup {
    const { spec } = this.#setup;
    const matchesOwn = (entry: Entry): boolean =>
      entry.to === undefined ? this.#binds(entry.type) : entry.to === spec.name;
    const matchesStored = (entry: Entry): boolean => this.#definition.matches(entry);
    return {
      assignment,
      faults: this.#firstOpens?.watch(this.#faults) ?? this.#faults,
      matches: source ? () => true : spec.mode === "broadcast" ? matchesOwn : matchesStored,
      mustKeep: (type) => !source || source.isWorkQueue || this.#definition.binds(type),
    };
  }

  get #stored(): { pageStore: PageStore; roster: string } {
    return { pageStore: this.#setup.driver.pageStore, roster: keys.roster(this.#setup.spec.name) };
  }

  #ownRoute(index: number, assignment: AssignmentController): Promise<void> {
    const { driver, registry, checkpoints: open, consume } = this.#setup;
    const route = this.#definition.ownedRoutes[index] as number;
    const ref = registry.checkpointOf(this.#definition, route);
    const head = (): Promise<number> => headOf(driver, route);
    const owned = { log: driver.route(route), head, partition: partitionAt(route), ref, open, stored: this.#stored };
    const interests: Interests = {
      after: (position) => this.#definition.interestAfter(route, position),
      listeners: this.#onRedefined,
    };
    return consumeOwned({ interests, ...this.#claimSetup(assignment), ...owned, assignment }, consume);
  }

  /** The source's one reader also takes the replays, so that they share its lanes. */
  #ownSource(source: ExternalSource, assignment: Assignment): Promise<void> {
    const { registry, checkpoints: open, consume } = this.#setup;
    const ref = registry.checkpointOf(this.#definition, "source");
    const owned = { log: source, head: () => source.head(), partition: undefined, ref, open, stored: this.#stored };
    return taskGroup(assignment, (controller) => [
      consumeOwned({ ...this.#claimSetup(controller, source), ...owned, assignment: controller }, consume),
      this.#compete(controller),
    ]);
  }

  #share(assignment: Assignment): Promise<void> {
    const { source, spec } = this.#setup;
    return taskGroup(assignment, (controller) => {
      if (spec.mode === "broadcast") {
        const interest = interestOf(spec.name, spec.bindings);
        return this.#broadcast.map((_, route) => this.#readBroadcast(route, controller, { after: () => interest }));
      }
      return source ? [this.#compete(controller), this.#compete(controller, source)] : [this.#compete(controller)];
    });
  }

  /** On the source's queue, or else on the group's own. */
  #compete(assignment: Assignment, source?: ExternalSource): Promise<void> {
    const { registry, spec, report } = this.#setup;
    const queue = source?.queue ?? registry.queueOf(this.#definition);
    const open = async (): Promise<QueueReader> => {
      let reader = await queue?.open(assignment);
      if (reader) return reader;
      const lost = resourceLost(
        `The queue of group "${spec.name}" is gone from the broker`,
        "its last stored position",
      );
      await registry.createQueues(await registry.get(spec.name), this.#setup.source);
      reader = await queue?.open(assignment);
      if (!reader) throw lost;
      report(lost);
      return reader;
    };
    const interest = (): QueueInterest | undefined => (source ? undefined : this.#definition.queueInterest);
    return this.#consumeAndClose(new QueueClaim({ ...this.#claimSetup(assignment, source), open, interest }));
  }

  #readBroadcast(route: number, assignment: Assignment, interests: Interests): Promise<void> {
    // Going through a snapshot winds back to whatever an earlier claim read and did not settle.
    const progress = new Progress((this.#broadcast[route] as Progress).snapshot());
    this.#broadcast[route] = progress;
    const reading = { log: this.#setup.driver.route(route), partition: partitionAt(route), progress, changed() {} };
    return this.#consumeAndClose(new ExclusiveClaim({ ...this.#claimSetup(assignment), ...reading, interests }));
  }

  #consumeAndClose(claim: ExclusiveClaim | QueueClaim): Promise<void> {
    return this.#setup.consume(claim).finally(() => claim.close());
  }
}

function resourceLost(what: string, from: string): LanebusError {
  return new LanebusError(
    "RESOURCE_LOST",
    `${what}. It is created again from ${from}, so some events may repeat. Find out what deleted it.`,
  );
}
