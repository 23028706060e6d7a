import { matcherOf } from "../../../event/patterns.ts";
import type { Counts, Entry, EntryFilter, Interest, Positions, QueueInterest } from "../../../port/driver.ts";
import { aCount, among, aString, listOf, objectWith, optional, type Shape, where } from "../../../support/shapes.ts";
import { type StoredGroup, storedGroupFields } from "../../group-rules.ts";
import { keys } from "../../state/keys.ts";
import type { RecordKind } from "../../state/state-store.ts";
import { interestOf } from "./interest.ts";

/** A change to a group's bindings, which holds for the entries past `after`. */
interface BindingChange {
  after: Positions;
  add: string[];
  remove: string[];
}

export interface GroupRecord extends StoredGroup {
  /** Rises with every change. */
  version: number;
  /** The version at which this incarnation began. Absent for the first, and after the broker lost its data. */
  rebornAt?: number | undefined;
  /** The first one's `after` is where the group starts. */
  changes: [BindingChange, ...BindingChange[]];
  /** Where it starts in its external source. */
  sourceStart?: number | undefined;
  /**
   * How far it had settled at its last reset. The retries and replays up to here have run, so they are not read again. A later
   * one may be all that is left of its event.
   */
  resetAt?: Positions | undefined;
}

export function groupRecord(name: string, routes: number): RecordKind<GroupRecord> {
  const positions = where(listOf(aCount), ({ length }) => length === routes);
  const change = objectWith<BindingChange>({
    after: positions,
    add: listOf(aString),
    remove: listOf(aString),
  });
  return {
    shape: objectWith<GroupRecord>({
      ...storedGroupFields,
      name: among(name),
      version: aCount,
      rebornAt: optional(aCount),
      changes: where(listOf(change), ({ length }) => length > 0) as Shape<GroupRecord["changes"]>,
      sourceStart: optional(aCount),
      resetAt: optional(positions),
    }),
  };
}

interface BindingEpoch {
  readonly after: Positions;
  readonly matches: EntryFilter;
  readonly bindings: readonly string[];
}

/**
 * A stored group. Every group reads the same log, so what it has collected is decided as it reads: by the bindings
 * that it had when the entry was appended.
 */
export class GroupDefinition {
  readonly record: GroupRecord;
  readonly bindings: string[];
  /** Whether the current bindings match a type, or cover a pattern. */
  readonly binds: (type: string) => boolean;
  /** How many routes, from the first, the group's instances compete on. */
  readonly queueRoutes: number;
  /** The rest, each with one owner at a time. An external group reads none of them. */
  readonly ownedRoutes: readonly number[];
  readonly #epochs: BindingEpoch[] = [];
  /** By the first epoch that each covers. */
  readonly #interests = new Map<number, Interest | undefined>();
  readonly #revision: number | undefined;

  constructor(record: GroupRecord, hasQueue: boolean, revision?: number) {
    const bindings = new Set<string>();
    for (const { after, add, remove } of record.changes) {
      for (const pattern of add) bindings.add(pattern);
      for (const pattern of remove) bindings.delete(pattern);
      // An external group's bindings are about its source.
      const inLog = record.external === undefined ? [...bindings] : [];
      const binds = matcherOf(inLog);
      const matches: EntryFilter = (type, to) => (to === undefined ? binds(type) : to === record.name);
      this.#epochs.push({ after, matches, bindings: inLog });
    }
    this.record = record;
    this.#revision = revision;
    this.bindings = [...bindings].sort();
    this.binds = matcherOf(bindings);
    const mode = record.external === undefined ? record.mode : "external";
    this.queueRoutes = mode === "unordered" ? this.start.length : Number(hasQueue);
    this.ownedRoutes = mode === "ordered" ? [...this.start.keys()].slice(this.queueRoutes) : [];
  }

  get start(): Positions {
    return this.record.changes[0].after;
  }

  matches(entry: Entry): boolean {
    const { route, position, type, to } = entry;
    if (to !== undefined && position <= (this.record.resetAt?.[route] ?? 0) && entry.note !== undefined) return false;
    for (let index = this.#epochs.length - 1; index >= 0; index--) {
      const epoch = this.#epochs[index] as BindingEpoch;
      if (position > (epoch.after[route] as number)) return epoch.matches(type, to);
    }
    return false;
  }

  /** Covers all that `matches` past `position`. It is the same object until the position passes a change of bindings. */
  interestAfter(route: number, position: number): Interest | undefined {
    const current = this.#epochs.findLastIndex(({ after }) => (after[route] as number) <= position);
    return this.#interestFrom(Math.max(0, current));
  }

  /** Covers all that the group has ever collected, since an instance does not know where its queue stands. */
  get queueInterest(): QueueInterest | undefined {
    const [interest, revision] = [this.#interestFrom(0), this.#revision];
    return interest && revision ? { ...interest, record: { key: keys.group(this.record.name), revision } } : undefined;
  }

  /** The entries past `position` that are for the group. */
  async count(counts: Pick<Counts, "entries">, route: number, position: number): Promise<number> {
    let total = 0;
    for (const [index, { after, matches }] of this.#epochs.entries()) {
      const end = this.#epochs[index + 1]?.after[route];
      if (end !== undefined && end <= position) continue;
      total += await counts.entries(route, Math.max(position, after[route] as number), matches);
      if (end !== undefined) total -= await counts.entries(route, end, matches);
    }
    return total;
  }

  /** Those of them whose types it no longer binds. */
  async countUnbound(counts: Counts, route: number, position: number): Promise<number> {
    if (this.record.changes.every(({ remove }) => remove.length === 0)) return 0;
    const entries: Counts["entries"] = (_, after, matches) =>
      counts.entries(route, after, (type, to) => to === undefined && matches(type, to) && !this.binds(type));
    return this.count({ entries }, route, position);
  }

  /** The first entry past `position` that is for the group. */
  async first(counts: Counts, route: number, position: number): ReturnType<Counts["first"]> {
    for (const [index, { after, matches }] of this.#epochs.entries()) {
      const end = this.#epochs[index + 1]?.after[route] ?? Infinity;
      if (end <= position) continue;
      const first = await counts.first(route, Math.max(position, after[route] as number), matches);
      if (first && first.position <= end) return first;
    }
    return undefined;
  }

  #interestFrom(epoch: number): Interest | undefined {
    if (!this.#interests.has(epoch)) {
      const patterns = this.#epochs.slice(epoch).flatMap(({ bindings }) => bindings);
      this.#interests.set(epoch, interestOf(this.record.name, patterns));
    }
    return this.#interests.get(epoch);
  }
}
