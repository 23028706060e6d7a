import { partitionsConflict, unknownNamespace } from "../errors.ts";
import { DEFAULT_PARTITIONS, MAX_PARTITIONS, type OpenSettings } from "../port.ts";
import { keys } from "./keys.ts";
import { inFormat, type Ledger, type RecordKind, readRecord, updateRecord } from "./ledger.ts";
import { aCount, among, aNumber, aString, listOf, objectWith, optional, or, where } from "./shapes.ts";

const FORMAT = 1;

interface NamespaceRecord {
  format: number;
  partitions: number;
  /** Absent until a bus sets it. */
  retention?: number | "forever";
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

/** The record that the buses of a namespace share. */
export class Namespace {
  readonly #ledger: Ledger;
  readonly #settings: OpenSettings;
  readonly #kind: RecordKind<NamespaceRecord>;
  #partitions: number | undefined;

  constructor(ledger: Ledger, settings: OpenSettings) {
    this.#ledger = ledger;
    this.#settings = settings;
    this.#kind = inFormat(settings.namespace, FORMAT, isOfThisFormat);
    this.#partitions = settings.partitions;
  }

  get partitions(): number {
    return this.#partitions ?? DEFAULT_PARTITIONS;
  }

  get routes(): number {
    return this.partitions + 1;
  }

  /** Creates the record, or adopts the one that is there. */
  async open(): Promise<void> {
    const { partitions } = await this.#update((record) => this.#setRetention(record));
    this.#partitions = partitions;
  }

  async read(): Promise<NamespaceRecord> {
    return (await readRecord(this.#ledger, keys.namespace, this.#kind)) ?? this.#update(() => {});
  }

  async list(group: string, listed: boolean): Promise<void> {
    await this.#update((record) => {
      if (listed && !record.groups.includes(group)) record.groups.push(group);
      if (!listed) record.groups = record.groups.filter((name) => name !== group);
    });
  }

  #setRetention(record: NamespaceRecord): NamespaceRecord {
    const { retention } = this.#settings;
    if (retention !== undefined) record.retention = retention === Infinity ? "forever" : retention;
    return record;
  }

  async #update(change: (record: NamespaceRecord) => void): Promise<NamespaceRecord> {
    const { namespace, mustExist } = this.#settings;
    const { record } = await updateRecord(this.#ledger, keys.namespace, this.#kind, (stored) => {
      if (!stored && mustExist) throw unknownNamespace(namespace);
      const next = stored ?? this.#setRetention({ format: FORMAT, partitions: this.partitions, groups: [] });
      if (this.#partitions !== undefined && next.partitions !== this.#partitions) {
        throw partitionsConflict(namespace, next.partitions, this.#partitions);
      }
      change(next);
      return next;
    });
    return record;
  }
}
