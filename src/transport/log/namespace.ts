import { checkFormat, partitionsConflict, unknownNamespace } from "../errors.ts";
import { DEFAULT_PARTITIONS, type OpenSettings } from "../port.ts";
import { keys } from "./keys.ts";
import { type Ledger, readRecord, updateRecord } from "./ledger.ts";

const FORMAT = 1;

interface NamespaceRecord {
  format: number;
  partitions: number;
  /** Absent until a bus sets it. */
  retention?: number | "forever";
  groups: string[];
}

/** The record that the buses of a namespace share. */
export class Namespace {
  readonly #ledger: Ledger;
  readonly #settings: OpenSettings;
  #partitions: number | undefined;

  constructor(ledger: Ledger, settings: OpenSettings) {
    this.#ledger = ledger;
    this.#settings = settings;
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
    return (await readRecord<NamespaceRecord>(this.#ledger, keys.namespace)) ?? this.#update(() => {});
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
    const { record } = await updateRecord<NamespaceRecord>(this.#ledger, keys.namespace, (stored) => {
      if (!stored && mustExist) throw unknownNamespace(namespace);
      const next = stored ?? this.#setRetention({ format: FORMAT, partitions: this.partitions, groups: [] });
      checkFormat(namespace, next.format, FORMAT);
      if (this.#partitions !== undefined && next.partitions !== this.#partitions) {
        throw partitionsConflict(namespace, next.partitions, this.#partitions);
      }
      change(next);
      return next;
    });
    return record;
  }
}
