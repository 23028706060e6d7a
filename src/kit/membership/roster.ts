import type { Positions, StateStore } from "../../port/driver.ts";
import { Condition, ignore } from "../../support/async.ts";
import {
  aCount,
  aFlag,
  among,
  aNumber,
  aString,
  listOf,
  objectWith,
  optional,
  or,
  where,
} from "../../support/shapes.ts";
import { after } from "../../support/time.ts";
import { keys } from "../state/keys.ts";
import { type RecordKind, readRecord, updateRecord } from "../state/state-store.ts";

export interface RosterEntry {
  id: string;
  /** Rises with each heartbeat. */
  beat: number;
  /** The time of that heartbeat, by the broker's clock. For counting instances only. */
  at: number;
  /** The version of the group's definition that it works by. */
  version: number;
  /** Whether it has a handler for every binding. */
  complete: boolean;
  leaving: boolean;
  /** How far a broadcast instance has got. */
  floors?: Positions | undefined;
  /** Its connection's `Presence.id`. */
  presence?: string | undefined;
}

/** A group's instances and what each owns, in one record, so that every change to either is atomic. */
export interface Roster {
  /** The newest version of the group's definition. */
  version: number;
  /** In order of joining. */
  members: RosterEntry[];
  /** A member's id for each partition. */
  owners: (string | null)[];
}

const anEntry = objectWith<RosterEntry>({
  id: aString,
  beat: aCount,
  at: aNumber,
  version: aCount,
  complete: aFlag,
  leaving: aFlag,
  floors: optional(listOf(aCount)),
  presence: optional(aString),
});

const ROSTER: RecordKind<Roster> = {
  shape: where(
    objectWith<Roster>({ version: aCount, members: listOf(anEntry), owners: listOf(or(aString, among(null))) }),
    ({ members, owners }) => {
      const ids = new Set(members.map(({ id }) => id));
      // Nobody would ever free the partition of an owner that is no member.
      return ids.size === members.length && owners.every((owner) => owner === null || ids.has(owner));
    },
  ),
};

export function readRoster(stateStore: StateStore, key: string): Promise<Roster | undefined> {
  return readRecord(stateStore, key, ROSTER);
}

export function emptyRoster(): Roster {
  return { version: 0, members: [], owners: [] };
}

export function removeMember(roster: Roster, id: string): void {
  roster.members = roster.members.filter((member) => member.id !== id);
  roster.owners = roster.owners.map((owner) => (owner === id ? null : owner));
}

/** As `updateRecord`. The reports of the members that `change` removes go with them. */
export async function updateRoster(
  stateStore: StateStore,
  key: string,
  change: (stored: Roster | undefined) => Roster | Promise<Roster>,
): Promise<Roster> {
  let before: string[] = [];
  const { record } = await updateRecord(stateStore, key, ROSTER, (stored) => {
    before = stored?.members.map(({ id }) => id) ?? [];
    return change(stored);
  });
  const gone = before.filter((id) => !record.members.some((member) => member.id === id));
  // The roster has changed, and a report that nothing points to does no harm.
  await Promise.all(gone.map((id) => stateStore.remove(keys.report(key, id)).catch(ignore)));
  return record;
}

export function liveMembers(roster: Roster | undefined, stateStore: StateStore, leases = 1): RosterEntry[] {
  const isRecent = ({ at }: RosterEntry): boolean => stateStore.now() - at < leases * stateStore.leaseTime;
  return roster?.members.filter((member) => isRecent(member) && !isGone(member, stateStore)) ?? [];
}

function isGone({ presence }: RosterEntry, stateStore: StateStore): boolean {
  return presence !== undefined && stateStore.presence?.isGone(presence) === true;
}

export async function isAnyStaying(stateStore: StateStore, key: string): Promise<boolean> {
  return liveMembers(await readRoster(stateStore, key), stateStore).some(({ leaving }) => !leaving);
}

/** How many partitions a member should own, or undefined if the work should go to others. The oldest get the remainder. */
export function quotaOf({ members }: Roster, id: string, partitions: number): number | undefined {
  const staying = members.filter((member) => !member.leaving);
  const complete = staying.filter((member) => member.complete);
  const workers = complete.length > 0 ? complete : staying;
  const rank = workers.findIndex((member) => member.id === id);
  return rank < 0 ? undefined : Math.floor(partitions / workers.length) + (rank < partitions % workers.length ? 1 : 0);
}

/** Finds dead members by how long this process has seen their beat stand still, so that no two clocks need agree. */
export class FailureDetector {
  readonly #stateStore: StateStore;
  #seen = new Map<string, { beat: number; since: number }>();

  constructor(stateStore: StateStore) {
    this.#stateStore = stateStore;
  }

  /** Milliseconds until a member's lease could run out. */
  get untilNextExpiry(): number {
    const since = Math.min(...Array.from(this.#seen.values(), (seen) => seen.since));
    return since + this.#stateStore.leaseTime - performance.now();
  }

  removeSilent(roster: Roster, self?: string): void {
    const now = performance.now();
    const before = this.#seen;
    this.#seen = new Map();
    for (const member of roster.members) {
      const { id, beat } = member;
      if (id === self) continue;
      const known = before.get(id);
      const seen = known?.beat === beat ? known : { beat, since: now };
      this.#seen.set(id, seen);
      if (now - seen.since >= this.#stateStore.leaseTime || isGone(member, this.#stateStore)) removeMember(roster, id);
    }
  }

  /** After an outage everyone has been silent, and deserves a whole lease to show up again. */
  reset(): void {
    this.#seen.clear();
  }
}

const ANNOUNCE_POLL_INTERVAL = 200;

/**
 * Resolves once every live member works by `version` of the definition. Until then, one could skip an event that the
 * group has just begun to collect.
 */
export async function announceVersion(stateStore: StateStore, key: string, version: number): Promise<void> {
  const detector = new FailureDetector(stateStore);
  const changed = new Condition();
  const stopListening = stateStore.listen?.(key, changed.notify);
  try {
    for (let round = 0; ; round++) {
      const next = changed.wait();
      const record = await updateRoster(stateStore, key, (roster = emptyRoster()) => {
        detector.removeSilent(roster);
        roster.version = Math.max(roster.version, version);
        return roster;
      });
      if (record.members.every((member) => member.version >= version)) return;
      if (round === 0) stateStore.signal?.(key);
      const cancel = after(ANNOUNCE_POLL_INTERVAL, changed.notify);
      await next;
      cancel();
    }
  } finally {
    stopListening?.();
  }
}
