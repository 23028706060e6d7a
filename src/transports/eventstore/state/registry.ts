import { LanebusError, unknownGroup } from "../../../errors.ts";
import {
  existing,
  mergeBindings,
  type StoredGroup,
  storedGroupFields,
  withoutBinding,
} from "../../../kit/group-rules.ts";
import { keys } from "../../../kit/state/keys.ts";
import { inFormat, type RecordKind, readRecord, updateRecord } from "../../../kit/state/state-store.ts";
import type { StateStore } from "../../../port/driver.ts";
import type { GroupSpec } from "../../../port/transport.ts";
import { aCount, aFlag, among, aNumber, aString, listOf, objectWith, optional, or } from "../../../support/shapes.ts";
import { sleep } from "../../../support/time.ts";
import { newWord } from "../../../support/token.ts";
import { TOMBSTONE } from "../consume/entry.ts";

const FORMAT = 1;

/** How long an instance goes by the bindings that it has read. A group that gains one waits as long for them. */
export const BINDINGS_LIFE = 1000;

export interface GroupRecord extends StoredGroup {
  external: string;
  /** Undefined with a key. */
  subscription: string | undefined;
  /** Whether the subscription was there before the group. 0.1.0 does not say. */
  adopted?: boolean | undefined;
  /** Every event of the source below this number is settled, or was never wanted. */
  start: number;
  /** Rises with each reset. An instance gives it to the roster, as the version that it works by. */
  version?: number | undefined;
  bindings: string[];
}

interface Directory {
  format: number;
  groups: GroupRecord[];
}

const aGroup = objectWith<GroupRecord>({
  ...storedGroupFields,
  external: aString,
  subscription: optional(aString),
  adopted: optional(aFlag),
  // -1 is the end of a stream that cannot be read.
  start: or(aCount, among(-1)),
  version: optional(aCount),
  bindings: listOf(aString),
});

const aDirectory = objectWith<Directory>({ format: among(FORMAT), groups: listOf(aGroup) });

const hasStarts = objectWith<{ groups: { start: number }[] }>({ groups: listOf(objectWith({ start: aNumber })) });

/** 0.1.0 stored a tombstone's number as the start of its stream's group. */
function mend(directory: unknown): void {
  if (hasStarts(directory)) for (const group of directory.groups) if (group.start === TOMBSTONE) group.start = -1;
}

type NewGroup = Omit<GroupRecord, "incarnation">;

/** The groups of a namespace, all in one record. */
export class EventStoreRegistry {
  readonly #stateStore: StateStore;
  readonly #kind: RecordKind<Directory>;

  constructor(stateStore: StateStore, namespace: string) {
    this.#stateStore = stateStore;
    this.#kind = { ...inFormat(namespace, FORMAT, aDirectory), mend };
  }

  async exists(): Promise<boolean> {
    return (await this.#stateStore.get(keys.namespace)) !== undefined;
  }

  /** Deleted ones included. */
  async all(): Promise<GroupRecord[]> {
    return (await readRecord(this.#stateStore, keys.namespace, this.#kind))?.groups ?? [];
  }

  async stored(name: string): Promise<GroupRecord | undefined> {
    return (await this.all()).find((group) => group.name === name);
  }

  async get(name: string): Promise<GroupRecord> {
    return existing(name, await this.stored(name));
  }

  async declare(spec: GroupSpec, wanted: NewGroup): Promise<GroupRecord> {
    let gained = false;
    const record = await this.#update(spec.name, (stored) => {
      if (!stored || stored.deleted) return { ...wanted, incarnation: newWord(4), successor: stored?.deleted };
      const bindings = mergeBindings(stored, stored.bindings, spec);
      if (stored.subscription !== wanted.subscription) throw otherSubscription(stored, wanted);
      gained = bindings.length > stored.bindings.length;
      return { ...stored, bindings };
    });
    if (gained) await sleep(BINDINGS_LIFE);
    return record;
  }

  /** Puts back a record that the server has lost. */
  restore(record: GroupRecord): Promise<GroupRecord> {
    return this.#update(record.name, (stored) => stored ?? record);
  }

  /** Should the subscription be deleted while no instance runs, it is created again from here. */
  advance(record: GroupRecord, start: number): Promise<GroupRecord> {
    return this.#update(record.name, (stored = record) =>
      stored.incarnation === record.incarnation && stored.reset === record.reset
        ? { ...stored, start: Math.max(stored.start, start) }
        : stored,
    );
  }

  amend(name: string, change: (group: GroupRecord) => Partial<GroupRecord>): Promise<GroupRecord> {
    return this.#update(name, (stored) => ({ ...existing(name, stored), ...change(existing(name, stored)) }));
  }

  async unbind(name: string, pattern: string): Promise<void> {
    await this.amend(name, ({ bindings }) => ({ bindings: withoutBinding(name, bindings, pattern) }));
  }

  /** It can be run again, should the deletion be cut short. */
  markDeleted(name: string): Promise<GroupRecord> {
    return this.#update(name, (stored) => {
      if (!stored) throw unknownGroup(name);
      return { ...stored, deleted: true };
    });
  }

  async #update(name: string, change: (stored: GroupRecord | undefined) => GroupRecord): Promise<GroupRecord> {
    const isIt = (group: GroupRecord): boolean => group.name === name;
    const { record } = await updateRecord(this.#stateStore, keys.namespace, this.#kind, (stored) => {
      const directory = stored ?? { format: FORMAT, groups: [] };
      const index = directory.groups.findIndex(isIt);
      directory.groups[index < 0 ? directory.groups.length : index] = change(directory.groups[index]);
      return directory;
    });
    return record.groups.find(isIt) as GroupRecord;
  }
}

function otherSubscription(stored: GroupRecord, wanted: NewGroup): LanebusError {
  return new LanebusError(
    "CONFLICT",
    `Group "${stored.name}" reads the subscription "${stored.subscription}", but this bus asks for "${wanted.subscription}". Use a new group name.`,
  );
}
