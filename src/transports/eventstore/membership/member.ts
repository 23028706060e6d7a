import { busStopped, type LanebusError } from "../../../errors.ts";
import { matcherOf } from "../../../event/patterns.ts";
import { AssignmentController } from "../../../kit/assignment.ts";
import { FaultSet } from "../../../kit/faults.ts";
import type { ClaimSetup } from "../../../kit/log/consume/base-claim.ts";
import { GroupMember, type MemberPlan, type MemberState } from "../../../kit/membership/group-member.ts";
import type { Joinable } from "../../../kit/memberships.ts";
import { whyRetire } from "../../../kit/reset.ts";
import { keys } from "../../../kit/state/keys.ts";
import { groupDeleted } from "../../../port/errors.ts";
import type { Assignment, Claim, GroupSpec } from "../../../port/transport.ts";
import { ignore } from "../../../support/async.ts";
import type { Session } from "../client/session.ts";
import { type FeedEntry, isEvent } from "../consume/entry.ts";
import { isPresent } from "../consume/stream-log.ts";
import { BINDINGS_LIFE, type GroupRecord } from "../state/registry.ts";

const TRIM_INTERVAL = 60_000;

interface MemberSetup {
  readonly session: Session;
  readonly spec: GroupSpec;
  readonly record: GroupRecord;
  consume(claim: Claim): Promise<void>;
  composeReport(): string;
}

/** This instance in one group: its roster entry, its view of the group's record, and its faults. */
export abstract class Member implements Joinable {
  readonly #reset = new AbortController();
  readonly reset: AbortSignal = this.#reset.signal;
  protected readonly setup: MemberSetup;
  protected readonly handles: (type: string) => boolean;
  /** Lasts from joining to leaving. */
  protected readonly controller: AssignmentController = new AssignmentController(() => {});
  protected readonly groupMember: GroupMember;
  protected record: GroupRecord;
  protected deleted = false;
  readonly #faults: FaultSet;
  #binds: (type: string) => boolean;
  #readAt = -Infinity;
  #trimmedAt = -Infinity;
  #trimmedTo = 0;

  constructor(setup: MemberSetup) {
    const { session, spec, record } = setup;
    this.setup = setup;
    this.record = record;
    this.#faults = new FaultSet(session.report, ({ code }) => code);
    this.handles = matcherOf(spec.handles);
    this.#binds = matcherOf(record.bindings);
    const plan: MemberPlan = {
      key: keys.roster(spec.name),
      partitions: spec.mode === "ordered" ? 1 : 0,
      state: (version) => this.state(version !== undefined),
      own: (_, assignment) => this.own(assignment),
      composeReport: setup.composeReport,
      report: session.report,
    };
    this.groupMember = new GroupMember(session.rosterStore(record), plan);
  }

  async start(): Promise<void> {
    const fault = await this.groupMember.join();
    if (fault) throw fault;
  }

  setOutdated(isOutdated: boolean): void {
    this.groupMember.setOutdated(isOutdated);
  }

  leave(handlersEnded?: Promise<void>): Promise<void> {
    return this.groupMember.leave(handlersEnded);
  }

  /** Nothing needs the replays below this number any more. */
  protected abstract settledReplays(): Promise<number>;

  /** Stores how far it has got. */
  async flush(): Promise<void> {}

  problem(): string | undefined {
    if (this.deleted) return groupDeleted(this.record.name).message;
    return this.#faults.problem;
  }

  abandon(): void {
    this.controller.lose(busStopped());
    this.groupMember.abandon(busStopped());
  }

  /** The work of the roster's one partition, which only a group with a key has. */
  protected async own(_assignment: Assignment): Promise<void> {}

  protected async state(isListed: boolean): Promise<MemberState> {
    await this.reload();
    if (!this.deleted && performance.now() - this.#trimmedAt > TRIM_INTERVAL) this.#trimReplays().catch(ignore);
    const { name, version = 0, bindings } = this.record;
    const retire = whyRetire(name, { isDeleted: this.deleted, isReset: this.reset.aborted, isListed });
    return { version, complete: bindings.every(this.handles), retire };
  }

  protected async reload(): Promise<void> {
    const { registry, report } = this.setup.session;
    const readAt = performance.now();
    const stored = (await registry.stored(this.record.name)) ?? (await registry.restore(this.record));
    if (this.deleted) return;
    if (stored.deleted || stored.incarnation !== this.record.incarnation) {
      this.deleted = true;
      this.controller.drain();
      report(groupDeleted(stored.name));
    } else if (stored.reset !== this.record.reset) this.#reset.abort();
    else if (readAt > this.#readAt) {
      this.record = stored;
      this.#binds = matcherOf(stored.bindings);
      this.#readAt = readAt;
    }
  }

  /** An event with no handler here is acked, unless a newer instance has bound its type. That must be known first. */
  protected async checkBindings(entries: readonly (FeedEntry | undefined)[]): Promise<void> {
    if (performance.now() - this.#readAt < BINDINGS_LIFE) return;
    if (entries.some((entry) => isEvent(entry) && !this.handles(entry.eventType))) await this.reload();
  }

  protected claimSetup(assignment: Assignment): ClaimSetup {
    const set = (source: object, error: LanebusError): void => {
      if (!assignment.draining.aborted) this.#faults.set(source, error);
    };
    const faults = { set, clear: (source: object) => this.#faults.clear(source) };
    return { assignment, faults, matches: isPresent, mustKeep: (type) => this.#binds(type) };
  }

  /** A failure is left to the next time. */
  async #trimReplays(): Promise<void> {
    const { session } = this.setup;
    const stream = session.streamOf("replays", this.record);
    this.#trimmedAt = performance.now();
    const floor = await this.settledReplays();
    if (floor <= this.#trimmedTo) return;
    await session.packer.discardIn(stream, this.#trimmedTo, floor);
    // New metadata would bring back the events of a deleted stream.
    if (!this.deleted) await session.streams.trim(stream, { $tb: floor });
    this.#trimmedTo = floor;
  }
}
