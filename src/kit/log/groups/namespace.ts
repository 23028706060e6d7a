import type { StateStore } from "../../../port/driver.ts";
import { notLowered, partitionsConflict, unknownNamespace } from "../../../port/errors.ts";
import { DEFAULT_PARTITIONS, MAX_PARTITIONS, type OpenSettings } from "../../../port/transport.ts";
import { aCount, among, aNumber, aString, listOf, objectWith, optional, or, where } from "../../../support/shapes.ts";
import { keys } from "../../state/keys.ts";
import { inFormat, type RecordKind, readRecord, updateRecord } from "../../state/state-store.ts";

const FORMAT = 1;
const DEFAULT_RETENTION = 7 * 86_400_000;

interface NamespaceRecord {
  format: number;
  partitions: number;
  /** Absent until a bus sets it. */
  retention?: number | "forever" | undefined;
  groups: string[];
}

const isOfThisFormat = objectWith<NamespaceRecord>({
  format: among(FORMAT),
  partitions: where(aCount, (count) => count >= 1 && count <= MAX_PARTITIONS),
  retention: optional(
    or(
      where(aNumber, (ms) => ms >= 0),
      among("forever"),
    ),
  ),
  groups: listOf(aString),
});

export function retentionOf({ retention = DEFAULT_RETENTION }: NamespaceRecord): number {
  return retention === "forever" ? Infinity : retention;
}

function toStored(retention: number | undefined): NamespaceRecord["retention"] {
  return retention === Infinity ? "forever" : retention;
}

/** The record that the buses of a namespace share. */
export class Namespace {
  readonly #stateStore: StateStore;
  readonly #settings: OpenSettings;
  readonly #kind: RecordKind<NamespaceRecord>;
  #partitions: number | undefined;
  /** As last seen. A record that the broker has lost comes back with it, and not with this bus's own wish. */
  #retention: NamespaceRecord["retention"];

  constructor(stateStore: StateStore, settings: OpenSettings) {
    this.#stateStore = stateStore;
    this.#settings = settings;
    this.#kind = inFormat(settings.namespace, FORMAT, isOfThisFormat);
    this.#partitions = settings.partitions;
    this.#retention = toStored(settings.retention);
  }

  get partitions(): number {
    return this.#partitions ?? DEFAULT_PARTITIONS;
  }

  get routes(): number {
    return this.partitions + 1;
  }

  /** Creates the record, or adopts the one that is there. Others may rely on its retention, so that only grows. */
  async open(): Promise<void> {
    const { namespace, retention: wish } = this.#settings;
    const record = await this.#update((record) => {
      if (wish !== undefined && wish >= retentionOf(record)) record.retention = toStored(wish);
    });
    const kept = retentionOf(record);
    this.#partitions = record.partitions;
    if (wish === undefined || wish === kept) return;
    const remedy = "call setRetention() or run lanebus retention";
    this.#settings.report(notLowered(`Namespace "${namespace}"`, "retention", kept, wish, remedy));
  }

  async read(): Promise<NamespaceRecord> {
    const record = (await readRecord(this.#stateStore, keys.namespace, this.#kind)) ?? (await this.#update(() => {}));
    this.#retention = record.retention;
    return record;
  }

  async list(group: string, listed: boolean): Promise<void> {
    await this.#update((record) => {
      if (listed && !record.groups.includes(group)) record.groups.push(group);
      if (!listed) record.groups = record.groups.filter((name) => name !== group);
    });
  }

  async setRetention(retention: number): Promise<void> {
    await this.#update((record) => {
      record.retention = toStored(retention);
    });
  }

  async #update(change: (record: NamespaceRecord) => void): Promise<NamespaceRecord> {
    const { namespace, mustExist } = this.#settings;
    const { record } = await updateRecord(this.#stateStore, keys.namespace, this.#kind, (stored) => {
      if (!stored && mustExist) throw unknownNamespace(namespace);
      const next = stored ?? { format: FORMAT, partitions: this.partitions, groups: [], retention: this.#retention };
      if (this.#partitions !== undefined && next.partitions !== this.#partitions) {
        throw partitionsConflict(namespace, next.partitions, this.#partitions);
      }
      change(next);
      return next;
    });
    this.#retention = record.retention;
    return record;
  }
}
