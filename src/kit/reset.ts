/** Moves a group, for any broker that has a state store and rosters. */

import { busStopped, type LanebusError } from "../errors.ts";
import type { StateStore } from "../port/driver.ts";
import { groupDeleted, groupReset } from "../port/errors.ts";
import type { StoreCounts } from "../port/route-store.ts";
import type { ResetCounts } from "../port/transport.ts";
import type { StoredGroup } from "./group-rules.ts";
import type { ProgressRecord } from "./log/consume/progress.ts";
import { keys } from "./state/keys.ts";
import { exclusively } from "./state/lock.ts";

export interface ResetSteps<Group extends StoredGroup> {
  readonly stateStore: StateStore;
  readonly closed: AbortSignal;
  read(name: string): Promise<Group>;
  /** Resolves once no instance works by an earlier record. */
  awaitInstances(group: Group): Promise<void>;
  /** Makes the broker agree with the record, and then clears `resetting`. It can be run again. */
  apply(group: Group): Promise<void>;
}

/**
 * One write of the group's record decides a reset: it holds the new position, and `resetting`. The rest follows from that
 * record, so whoever finds it can finish the work.
 */
export class Resets<Group extends StoredGroup> {
  readonly #steps: ResetSteps<Group>;

  constructor(steps: ResetSteps<Group>) {
    this.#steps = steps;
  }

  /** `decide` makes that write. */
  run(name: string, decide: () => Promise<Group>, whileStopped: () => Promise<void>): Promise<void> {
    return this.#alone(name, async (checkLease) => {
      await this.#steps.awaitInstances(await decide());
      checkLease();
      // Once more, so that what the instances did while they stopped is before "now", and is not done twice.
      const group = await decide();
      await whileStopped();
      checkLease();
      await this.#steps.apply(group);
    });
  }

  /** The group's record, for an instance to join by. */
  async joinable(name: string): Promise<Group> {
    const { read, awaitInstances, apply } = this.#steps;
    const found = await read(name);
    if (!found.resetting) return found;
    await this.#alone(name, async (checkLease) => {
      const group = await read(name);
      if (!group.resetting) return;
      await awaitInstances(group);
      checkLease();
      await apply(group);
    });
    return this.joinable(name);
  }

  /** Under the lock of the dead letters, since a replay that was sent meanwhile would be passed over with the old ones. */
  async #alone(name: string, work: (checkLease: () => void) => Promise<void>): Promise<void> {
    const { stateStore, closed } = this.#steps;
    await exclusively(stateStore, keys.letters(name), closed, work);
    if (closed.aborted) throw busStopped();
  }
}

interface MemberStanding {
  readonly isDeleted: boolean;
  readonly isReset: boolean;
  /** Whether it is on the roster. */
  readonly isListed: boolean;
}

/** Why an instance must drop its work at once, if it must. */
export function whyRetire(group: string, { isDeleted, isReset, isListed }: MemberStanding): LanebusError | undefined {
  // A handler left to finish could store a dead letter or a retry, for the next group of this name to find.
  if (isDeleted) return groupDeleted(group);
  // A member on the roster keeps its old version, so that the reset waits for it. Nothing waits for any other.
  return isReset && !isListed ? groupReset(group) : undefined;
}

export type CountAfter = (position: number) => Promise<number>;

/** The lower end is counted first, so that events which arrive meanwhile cannot add to the result. */
export async function countBetween(countAfter: CountAfter, after: number, through: number): Promise<number> {
  return after >= through ? 0 : Math.max(0, (await countAfter(after)) - (await countAfter(through)));
}

interface Reading extends Pick<ProgressRecord, "position" | "pending"> {
  /** Its key queues. Their events were read at or before `position`, but where is not known. */
  readonly stored?: StoreCounts | undefined;
}

/** What moving one reading to `target` would do. The group may count other events `ahead` of it than `behind` it. */
export async function countMove(
  { position, pending, stored }: Reading,
  target: number,
  ahead: CountAfter,
  behind: CountAfter = ahead,
): Promise<ResetCounts> {
  const kept = pending.filter((at) => at > target).length;
  const queued = stored && target >= position ? stored.backlog + stored.parkedEvents : 0;
  return {
    repeat: (await countBetween(behind, target, position)) - kept,
    skip: (await countBetween(ahead, position, target)) + pending.length - kept + queued,
  };
}

export function totalOf(moves: readonly ResetCounts[]): ResetCounts {
  const sum = (name: keyof ResetCounts): number => moves.reduce((total, move) => total + move[name], 0);
  return { repeat: Math.max(0, sum("repeat")), skip: sum("skip") };
}
