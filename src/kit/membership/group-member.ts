import type { LanebusError } from "../../errors.ts";
import type { StateStore } from "../../port/driver.ts";
import { asBrokerError } from "../../port/errors.ts";
import type { Assignment } from "../../port/transport.ts";
import { Condition, ignore } from "../../support/async.ts";
import { afterUnref } from "../../support/time.ts";
import { newToken } from "../../support/token.ts";
import { AssignmentController, ownershipLost } from "../assignment.ts";
import { FaultSet } from "../faults.ts";
import { keys } from "../state/keys.ts";
import { Lease } from "./lease.ts";
import { ReportWriter } from "./reports.ts";
import {
  emptyRoster,
  FailureDetector,
  quotaOf,
  type Roster,
  type RosterEntry,
  removeMember,
  updateRoster,
} from "./roster.ts";

/** The assignment that every working member has, beside its partitions. */
const COMMON = -1;
const RETRY_INTERVAL = 250;

const UNVERSIONED: MemberState = { version: 0, complete: true };

export type MemberState = Pick<RosterEntry, "version" | "complete" | "floors"> & {
  /** Why the member must drop its work and leave. */
  retire?: LanebusError;
};

export interface MemberPlan {
  readonly key: string;
  /** Each partition has one owner at a time. */
  readonly partitions: number;
  /** Stay off the roster while anyone else is on it. */
  readonly standby?: boolean;
  /** Asked before each heartbeat. `version` is undefined if this member is not on the roster, which may be a new one. */
  state?(version: number | undefined): Promise<MemberState>;
  /** These work until `draining`. One that ends sooner is started again at the next heartbeat. */
  own(partition: number, assignment: AssignmentController): Promise<void>;
  share?(assignment: Assignment): Promise<void>;
  /** The text for `readInstances`. */
  readonly composeReport?: () => string;
  report(error: LanebusError): void;
}

/** This instance on a roster: its heartbeat, its report, and its fair share of the partitions. */
export class GroupMember {
  readonly #id = newToken();
  readonly #stateStore: StateStore;
  readonly #plan: MemberPlan;
  readonly #assignments = new Map<number, AssignmentController>();
  readonly #detector: FailureDetector;
  readonly #changed = new Condition();
  readonly #lease: Lease;
  readonly #faults = new FaultSet<number | "beat">((error) => this.#closed || this.#plan.report(error));
  #reports: ReportWriter | undefined;
  #beats = 0;
  #leaving = false;
  #lingers = false;
  #closed = false;
  #outdated = false;
  #running: Promise<void> = Promise.resolve();

  constructor(stateStore: StateStore, plan: MemberPlan) {
    this.#stateStore = stateStore;
    this.#plan = plan;
    this.#detector = new FailureDetector(stateStore);
    this.#lease = new Lease(stateStore, this.#lapse);
  }

  /** Resolves after the first heartbeat, with its fault if it had one. The member keeps trying either way. */
  join(): Promise<LanebusError | undefined> {
    return new Promise((resolve) => {
      this.#running = this.#run(() => resolve(this.#faults.get("beat")));
    });
  }

  problem(): string | undefined {
    return this.#faults.problem;
  }

  setOutdated(isOutdated: boolean): void {
    this.#outdated = isOutdated;
    this.#changed.notify();
  }

  /** Drains every assignment, then leaves the roster, though not before `workEnded`. */
  leave(workEnded?: Promise<void>): Promise<void> {
    this.#leaving = true;
    this.#lingers ||= workEnded !== undefined;
    void workEnded?.then(() => {
      this.#lingers = false;
      this.#changed.notify();
    });
    void this.#reports?.stop();
    for (const controller of this.#assignments.values()) controller.drain();
    this.#changed.notify();
    return this.#running;
  }

  /** Stops without a word to the broker. */
  abandon(reason: LanebusError): void {
    this.#closed = true;
    void this.#reports?.stop();
    this.#loseAll(reason);
    this.#changed.notify();
  }

  async #run(afterBeat: () => void): Promise<void> {
    const stopListening = this.#stateStore.listen?.(this.#plan.key, this.#changed.notify);
    while (!this.#closed) {
      const changed = this.#changed.wait();
      const last = this.#leaving && this.#assignments.size === 0 && !this.#lingers;
      const ok = await this.#beat(last).then(
        () => this.#clearFault("beat"),
        (error: unknown) => this.#fault("beat", error),
      );
      afterBeat();
      if (last) break;
      if (!ok) this.#detector.reset();
      const interval = Math.min(this.#lease.untilNextBeat, this.#detector.untilNextExpiry);
      const isBehind = this.#faults.problem !== undefined || this.#lease.isOverdue;
      const wait = isBehind ? Math.min(RETRY_INTERVAL, interval) : interval;
      const cancel = wait === Infinity ? ignore : afterUnref(wait, this.#changed.notify);
      await changed;
      cancel();
    }
    this.#lease.stopTimer();
    stopListening?.();
  }

  async #beat(last: boolean): Promise<void> {
    const { key, composeReport } = this.#plan;
    // A late write of the report would outlive the member.
    if (last) await this.#reports?.stop();
    let sentAt = 0;
    let before = "";
    const record = await updateRoster(this.#stateStore, key, async (stored) => {
      const roster = stored ?? emptyRoster();
      before = outline(roster);
      this.#detector.removeSilent(roster, this.#id);
      const isListed = roster.members.some(({ id }) => id === this.#id);
      if (last) removeMember(roster, this.#id);
      else this.#list(roster, (await this.#plan.state?.(isListed ? roster.version : undefined)) ?? UNVERSIONED);
      sentAt = performance.now();
      return roster;
    });
    if (outline(record) !== before) this.#stateStore.signal?.(key);
    if (last || this.#closed) return;
    this.#lease.renew(sentAt);
    if (this.#leaving) return;
    if (composeReport) this.#reports ??= new ReportWriter(this.#stateStore, keys.report(key, this.#id), composeReport);
    this.#matchAssignments(record);
  }

  #list(roster: Roster, { retire, ...state }: MemberState): void {
    const id = this.#id;
    const index = roster.members.findIndex((member) => member.id === id);
    if (index < 0) this.#loseAll(ownershipLost());
    if (index < 0 && this.#plan.standby && roster.members.length > 0) return;
    if (index < 0) this.#reports?.writeAgain();
    if (retire) this.#loseAll(retire);
    if (retire && !this.#leaving) void this.leave();
    const member = {
      id,
      beat: ++this.#beats,
      at: Math.round(this.#stateStore.now()),
      leaving: this.#leaving,
      presence: this.#stateStore.presence?.id,
      ...state,
      complete: state.complete && !this.#outdated,
    };
    roster.members[index < 0 ? roster.members.length : index] = member;
    roster.version = Math.max(roster.version, state.version);

    const working = this.#workingPartitions().length;
    let wanted = (quotaOf(roster, id, this.#plan.partitions) ?? 0) - working;
    roster.owners = Array.from({ length: this.#plan.partitions }, (_, partition) => {
      const owner = roster.owners[partition] ?? null;
      if (this.#assignments.has(partition) || (owner !== null && owner !== id)) return owner;
      return wanted-- > 0 ? id : null;
    });
  }

  #workingPartitions(): number[] {
    const working = [...this.#assignments].filter(
      ([partition, controller]) => partition !== COMMON && !controller.draining.aborted,
    );
    return working.map(([partition]) => partition).sort((a, b) => a - b);
  }

  #matchAssignments(roster: Roster): void {
    const plan = this.#plan;
    const quota = quotaOf(roster, this.#id, plan.partitions);
    roster.owners.forEach((owner, partition) => {
      if (owner === this.#id) this.#assign(partition, (assignment) => plan.own(partition, assignment));
      else this.#faults.clear(partition);
    });
    for (const partition of this.#workingPartitions().slice(quota ?? 0)) this.#assignments.get(partition)?.drain();
    if (quota === undefined) {
      this.#assignments.get(COMMON)?.drain();
      this.#faults.clear(COMMON);
    } else if (plan.share) this.#assign(COMMON, plan.share);
  }

  #assign(partition: number, work: (assignment: AssignmentController) => Promise<void>): void {
    if (this.#assignments.has(partition)) return;
    const controller = new AssignmentController(this.#lease.check, this.#lease.renewal);
    this.#assignments.set(partition, controller);
    // An assignment that has outlasted a retry interval or two has got over its last fault.
    const cancelRecovery = this.#faults.get(partition)
      ? afterUnref(2 * RETRY_INTERVAL, () => this.#clearFault(partition))
      : ignore;
    const ended = (ok: boolean): void => {
      cancelRecovery();
      this.#assignments.delete(partition);
      // A failed assignment waits for the next heartbeat, or it could fail again in a tight loop.
      if (ok || this.#leaving) this.#changed.notify();
    };
    work(controller).then(
      () => ended(this.#clearFault(partition)),
      (error: unknown) => ended(this.#fault(partition, error)),
    );
  }

  readonly #lapse = (): void => {
    if ([...this.#assignments.values()].every((controller) => controller.lost.aborted)) return;
    this.#loseAll(ownershipLost());
    this.#plan.report(ownershipLost());
  };

  #loseAll(reason: LanebusError): void {
    for (const controller of this.#assignments.values()) controller.lose(reason);
  }

  #clearFault(source: number | "beat"): true {
    this.#faults.clear(source);
    return true;
  }

  #fault(source: number | "beat", thrown: unknown): false {
    this.#faults.set(source, asBrokerError(thrown));
    return false;
  }
}

/** All that other members act on: a heartbeat alone does not change it. */
function outline({ members, owners }: Roster): string {
  return JSON.stringify([
    members.map(({ id, version, complete, leaving }) => [id, version, complete, leaving]),
    owners,
  ]);
}
