import { hasCode } from "../../../errors.ts";
import type { StateStore, StoredRecord } from "../../../port/driver.ts";
import { type StoreCounts, someCounts } from "../../../port/route-store.ts";
import { Mutex } from "../../../support/async.ts";
import { isRecord } from "../../../support/options.ts";
import {
  aCount,
  among,
  aString,
  listOf,
  objectWith,
  optional,
  or,
  type Shape,
  where,
} from "../../../support/shapes.ts";
import { afterUnref, type Cancel } from "../../../support/time.ts";
import { newToken } from "../../../support/token.ts";
import { type AssignmentController, ownershipLost } from "../../assignment.ts";
import {
  formatRecord,
  parseRecord,
  type RecordKind,
  readRecord,
  type Updated,
  updateRecord,
} from "../../state/state-store.ts";
import { floorOf, Progress, type ProgressRecord, startingAt } from "./progress.ts";

/** After a crash, about this much of the route's work is repeated. */
const WRITE_DELAY = 100;
/** After repeated crashes, fewer changes than this are no progress: they may be only the culprit's neighbours. */
const CHANGES_THAT_CLEAR = 256;

/** Where a route's journal is. */
export interface JournalHead {
  readonly generation: number;
  readonly pages: readonly string[];
  readonly counts?: StoreCounts | undefined;
}

interface CheckpointRecord extends ProgressRecord {
  journal?: JournalHead | undefined;
  incarnation: string;
  /** Who is writing it. Null once the route was handed over in good order. */
  holder: string | null;
  /** How many owners in a row have vanished with the floor still at `crashFloor`. */
  crashes: number;
  crashFloor: number;
}

const countsByPosition: Shape<ProgressRecord["attempts"]> = (value): value is ProgressRecord["attempts"] =>
  isRecord(value) && Object.entries(value).every(([at, count]) => aCount(Number(at)) && aCount(count));

const CHECKPOINT: RecordKind<CheckpointRecord> = {
  shape: where(
    objectWith<CheckpointRecord>({
      position: aCount,
      pending: listOf(aCount),
      attempts: countsByPosition,
      incarnation: aString,
      holder: or(aString, among(null)),
      crashes: aCount,
      crashFloor: aCount,
      journal: optional(
        objectWith<JournalHead>({ generation: aCount, pages: listOf(aString), counts: optional(someCounts) }),
      ),
    }),
    ({ position, pending }) => pending.every((at, index) => at > (pending[index - 1] ?? 0) && at <= position),
  ),
};

export interface CheckpointRef {
  readonly stateStore: StateStore;
  readonly key: string;
  readonly incarnation: string;
  /** The position for a route that has no checkpoint yet. */
  readonly start: number;
}

function ownOrNew(stored: CheckpointRecord | undefined, { incarnation, start }: CheckpointRef): CheckpointRecord {
  if (stored?.incarnation === incarnation) return stored;
  return { ...startingAt(start), incarnation, holder: null, crashes: 0, crashFloor: 0 };
}

export async function readCheckpoint(ref: CheckpointRef): Promise<ProgressRecord & Pick<CheckpointRecord, "journal">> {
  return ownOrNew(await readRecord(ref.stateStore, ref.key, CHECKPOINT), ref);
}

/** Whichever incarnation has left it. */
export async function readJournalHead({ stateStore, key }: CheckpointRef): Promise<JournalHead | undefined> {
  return (await readRecord(stateStore, key, CHECKPOINT))?.journal;
}

/** A route's stored progress, in the hands of its owner. Taking it over fences off the last owner's writes. */
export class Checkpoint {
  readonly progress: Progress;
  readonly #ref: CheckpointRef;
  readonly #controller: AssignmentController;
  readonly #record: CheckpointRecord;
  readonly #era: number | undefined;
  readonly #writes = new Mutex();
  #stored: StoredRecord;
  #dirty = false;
  #changes = 0;
  #released = false;
  #cancelWrite: Cancel | undefined;

  private constructor(ref: CheckpointRef, controller: AssignmentController, taken: Updated<CheckpointRecord>) {
    this.progress = new Progress(taken.record);
    this.#ref = ref;
    this.#controller = controller;
    this.#era = ref.stateStore.era;
    this.#record = taken.record;
    this.#stored = taken.stored;
  }

  static async takeOver(ref: CheckpointRef, controller: AssignmentController): Promise<Checkpoint> {
    const holder = newToken();
    const taken = await updateRecord(ref.stateStore, ref.key, CHECKPOINT, (current) => {
      if (!controller.held()) throw ownershipLost();
      const last = ownOrNew(current, ref);
      const crashFloor = floorOf(last);
      const crashes = last.holder === null ? 0 : last.crashFloor === crashFloor ? last.crashes + 1 : 1;
      return { ...last, holder, crashes, crashFloor };
    });
    return new Checkpoint(ref, controller, taken);
  }

  get crashes(): number {
    return this.#record.crashes;
  }

  /** The broker may have lost the dead letters and pages that this owner's acks and journal rest on. */
  get isOutdated(): boolean {
    return this.#era !== this.#ref.stateStore.era;
  }

  get journal(): JournalHead | undefined {
    return this.#record.journal;
  }

  /** Stores it at once, with the acks so far. After a failure, a later write may still store it. */
  storeJournal(head: JournalHead): Promise<void> {
    return this.#writes.run(async () => {
      if (this.#released) throw ownershipLost();
      this.#record.journal = head;
      this.#dirty = false;
      await this.#write(this.#record.holder).catch((error: unknown) => {
        this.changed();
        throw error;
      });
      this.#controller.lost.throwIfAborted();
    });
  }

  readonly changed = (): void => {
    this.#dirty = true;
    this.#changes++;
    if (!this.#released) this.#cancelWrite ??= afterUnref(WRITE_DELAY, () => void this.flush());
  };

  /** Never rejects: a failed write is tried again later. */
  flush(): Promise<void> {
    return this.#writes.run(async () => {
      this.#cancelWrite?.();
      this.#cancelWrite = undefined;
      if (!this.#dirty || this.#released) return;
      this.#dirty = false;
      await this.#write(this.#record.holder).catch(this.changed);
    });
  }

  /**
   * The last write. It is safe even after the lease is lost, since it fails if there is a new owner. It then leaves the
   * holder's name, as a crash would: an event in hand may be why the lease was lost.
   */
  release(): Promise<void> {
    this.#released = true;
    this.#cancelWrite?.();
    return this.#writes.run(() => this.#write(this.#controller.lost.aborted ? this.#record.holder : null));
  }

  async #write(holder: string | null): Promise<void> {
    const snapshot = this.progress.snapshot();
    try {
      await this.#store(snapshot, holder);
    } catch (error) {
      // Trying again would not help, so the route starts over from its last good checkpoint.
      if (hasCode(error, "DAMAGED_RECORD")) this.#controller.lose(error);
      if (!hasCode(error, "EVENT_TOO_LARGE")) throw error;
      // The list of what is pending has outgrown the broker's limit. The floor alone is safe, though more may repeat.
      await this.#store(startingAt(floorOf(snapshot)), holder);
    }
  }

  async #store(snapshot: ProgressRecord, holder: string | null): Promise<void> {
    const { stateStore, key } = this.#ref;
    if (this.isOutdated) return this.#controller.lose(ownershipLost());
    if (this.crashes > 1 && this.#changes < CHANGES_THAT_CLEAR) this.#record.crashFloor = floorOf(snapshot);
    const value = formatRecord(key, CHECKPOINT, { ...this.#record, ...snapshot, holder });
    let revision = await stateStore.put(key, value, this.#stored);
    if (revision === undefined) {
      // An earlier write of ours may have been stored though its answer was lost.
      const stored = await stateStore.get(key);
      // If it is damaged, the next attempt to take over says so.
      const ours =
        stored && parseRecord(key, { ...CHECKPOINT, dispensable: true }, stored)?.holder === this.#record.holder;
      if (!ours || this.isOutdated) return this.#controller.lose(ownershipLost());
      revision = await stateStore.put(key, value, stored);
      if (revision === undefined) return this.#store(snapshot, holder);
    }
    this.#stored = { value, revision };
  }
}
