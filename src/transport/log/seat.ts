import type { LanebusError } from "../../errors.ts";
import { Bell, ignore } from "../../support/async.ts";
import { idlyAfter } from "../../support/time.ts";
import { Duty, ownershipLost } from "../duty.ts";
import { asBrokerError } from "../errors.ts";
import { FaultSet } from "../faults.ts";
import type { Tenure } from "../port.ts";
import { newToken } from "../token.ts";
import { Lease, untilNextBeat } from "./lease.ts";
import type { Ledger } from "./ledger.ts";
import { emptyRoster, type Member, quotaOf, type Roster, removeMember, SilenceWatch, updateRoster } from "./roster.ts";

/** The duty that every working member has, beside its slots. */
const COMMON = -1;
const RETRY_INTERVAL = 250;

export type Standing = Pick<Member, "version" | "complete" | "floors"> & {
  /** Why the member must drop its work and leave. */
  retire?: LanebusError;
};

export interface SeatPlan {
  readonly key: string;
  /** Each slot has one owner at a time. */
  readonly slots: number;
  /** Stay off the roster while anyone else is on it. */
  readonly standby?: boolean;
  /** Asked before each heartbeat. `version` is undefined if this member is not on the roster, which may be a new one. */
  standing(version: number | undefined): Promise<Standing>;
  /** These work until `draining`. One that ends sooner is started again at the next heartbeat. */
  own(slot: number, tenure: Tenure): Promise<void>;
  share?(tenure: Tenure): Promise<void>;
  /** This member is being put on the roster: at first, and after others took it for dead. */
  enlisting?(): void;
  report(error: LanebusError): void;
}

/** This instance's place on a roster: its heartbeat, and its fair share of the slots. */
export class Seat {
  readonly id: string = newToken();
  readonly #ledger: Ledger;
  readonly #plan: SeatPlan;
  readonly #duties = new Map<number, Duty>();
  readonly #watch: SilenceWatch;
  readonly #alarm = new Bell();
  readonly #lease: Lease;
  readonly #faults = new FaultSet<number | "beat">((error) => this.#closed || this.#plan.report(error));
  #beats = 0;
  #leaving = false;
  #closed = false;
  #running: Promise<void> = Promise.resolve();

  constructor(ledger: Ledger, plan: SeatPlan) {
    this.#ledger = ledger;
    this.#plan = plan;
    this.#watch = new SilenceWatch(ledger.leaseTime);
    this.#lease = new Lease(ledger, this.#lapse);
  }

  /** Resolves after the first heartbeat, with its fault if it had one. The seat keeps trying either way. */
  take(): Promise<LanebusError | undefined> {
    return new Promise((resolve) => {
      this.#running = this.#run(() => resolve(this.#faults.get("beat")));
    });
  }

  problem(): string | undefined {
    return this.#faults.problem;
  }

  /** Drains every duty, then leaves the roster. */
  leave(): Promise<void> {
    this.#leaving = true;
    for (const duty of this.#duties.values()) duty.drain();
    this.#alarm.ring();
    return this.#running;
  }

  /** Stops without a word to the broker. */
  abandon(reason: LanebusError): void {
    this.#closed = true;
    this.#loseAll(reason);
    this.#alarm.ring();
  }

  async #run(afterBeat: () => void): Promise<void> {
    const stopListening = this.#ledger.listen(this.#plan.key, this.#alarm.ring);
    while (!this.#closed) {
      const alarm = this.#alarm.wait();
      const last = this.#leaving && this.#duties.size === 0;
      const ok = await this.#beat(last).then(
        () => this.#clearFault("beat"),
        (error: unknown) => this.#fault("beat", error),
      );
      afterBeat();
      if (last) break;
      if (!ok) this.#watch.reset();
      const interval = Math.min(untilNextBeat(this.#ledger), this.#watch.untilNextExpiry);
      const isBehind = this.#faults.problem !== undefined || this.#lease.isOverdue;
      const wait = isBehind ? Math.min(RETRY_INTERVAL, interval) : interval;
      const cancel = wait === Infinity ? ignore : idlyAfter(wait, this.#alarm.ring);
      await alarm;
      cancel();
    }
    this.#lease.stopTimer();
    stopListening();
  }

  async #beat(last: boolean): Promise<void> {
    const { key } = this.#plan;
    let sentAt = 0;
    let before = "";
    const record = await updateRoster(this.#ledger, key, async (stored) => {
      const roster = stored ?? emptyRoster();
      before = outline(roster);
      this.#watch.removeSilent(roster, this.id);
      const isListed = roster.members.some(({ id }) => id === this.id);
      if (last) removeMember(roster, this.id);
      else this.#enlist(roster, await this.#plan.standing(isListed ? roster.version : undefined));
      sentAt = performance.now();
      return roster;
    });
    if (outline(record) !== before) this.#ledger.signal(key);
    if (last || this.#closed) return;
    this.#lease.renew(sentAt);
    this.#matchDuties(record);
  }

  #enlist(roster: Roster, { retire, ...standing }: Standing): void {
    const id = this.id;
    const place = roster.members.findIndex((member) => member.id === id);
    if (place < 0) this.#loseAll(ownershipLost());
    if (place < 0 && this.#plan.standby && roster.members.length > 0) return;
    if (place < 0) this.#plan.enlisting?.();
    if (retire) this.#loseAll(retire);
    if (retire && !this.#leaving) void this.leave();
    const member = { id, beat: ++this.#beats, at: Math.round(this.#ledger.now()), leaving: this.#leaving, ...standing };
    roster.members[place < 0 ? roster.members.length : place] = member;
    roster.version = Math.max(roster.version, standing.version);

    const working = this.#workingSlots().length;
    let wanted = (quotaOf(roster, id, this.#plan.slots) ?? 0) - working;
    roster.owners = Array.from({ length: this.#plan.slots }, (_, slot) => {
      const owner = roster.owners[slot] ?? null;
      if (this.#duties.has(slot) || (owner !== null && owner !== id)) return owner;
      return wanted-- > 0 ? id : null;
    });
  }

  #workingSlots(): number[] {
    const working = [...this.#duties].filter(([slot, duty]) => slot !== COMMON && !duty.draining.aborted);
    return working.map(([slot]) => slot).sort((a, b) => a - b);
  }

  #matchDuties(roster: Roster): void {
    if (this.#leaving) return;
    const plan = this.#plan;
    const quota = quotaOf(roster, this.id, plan.slots);
    roster.owners.forEach((owner, slot) => {
      if (owner === this.id) this.#assume(slot, (tenure) => plan.own(slot, tenure));
      else this.#faults.clear(slot);
    });
    for (const slot of this.#workingSlots().slice(quota ?? 0)) this.#duties.get(slot)?.drain();
    if (quota === undefined) {
      this.#duties.get(COMMON)?.drain();
      this.#faults.clear(COMMON);
    } else if (plan.share) this.#assume(COMMON, plan.share);
  }

  #assume(slot: number, work: (tenure: Tenure) => Promise<void>): void {
    if (this.#duties.has(slot)) return;
    const duty = new Duty(this.#lease.check, this.#lease.renewal);
    this.#duties.set(slot, duty);
    // A duty that has outlasted a retry interval or two has got over its last fault.
    const cancelRecovery = this.#faults.get(slot)
      ? idlyAfter(2 * RETRY_INTERVAL, () => this.#clearFault(slot))
      : ignore;
    const ended = (ok: boolean): void => {
      cancelRecovery();
      this.#duties.delete(slot);
      // A failed duty waits for the next heartbeat, or it could fail again in a tight loop.
      if (ok || this.#leaving) this.#alarm.ring();
    };
    work(duty).then(
      () => ended(this.#clearFault(slot)),
      (error: unknown) => ended(this.#fault(slot, error)),
    );
  }

  readonly #lapse = (): void => {
    if ([...this.#duties.values()].every((duty) => duty.lost.aborted)) return;
    this.#loseAll(ownershipLost());
    this.#plan.report(ownershipLost());
  };

  #loseAll(reason: LanebusError): void {
    for (const duty of this.#duties.values()) duty.lose(reason);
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
