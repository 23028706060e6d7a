import { unknownGroup } from "../../../errors.ts";
import {
  type ExternalSource,
  type LogDriver,
  type Positions,
  type Queue,
  routeOf,
  type StateStore,
} from "../../../port/driver.ts";
import type { GroupSpec } from "../../../port/transport.ts";
import { aCount, aString, listOf, objectWith, optional, type Shape, where } from "../../../support/shapes.ts";
import { newToken } from "../../../support/token.ts";
import { pagesOf, sizeOf } from "../../dead-letters.ts";
import { existing, mergeBindings, withoutBinding } from "../../group-rules.ts";
import { announceVersion } from "../../membership/roster.ts";
import { escapeName } from "../../names.ts";
import { keys } from "../../state/keys.ts";
import { parseRecord, type RecordKind, readRecord, updateRecord } from "../../state/state-store.ts";
import type { CheckpointRef } from "../consume/checkpoint.ts";
import { GroupDefinition, type GroupRecord, groupRecord } from "./definition.ts";
import type { Namespace } from "./namespace.ts";

interface FloorsRecord {
  incarnation: string;
  queue: Positions;
  source?: Positions | undefined;
}

function floorsRecord({ queueRoutes }: GroupDefinition): RecordKind<FloorsRecord> {
  const positions = (routes: number): Shape<Positions> => where(listOf(aCount), ({ length }) => length === routes);
  const fields = { incarnation: aString, queue: positions(queueRoutes), source: optional(positions(1)) };
  return { shape: objectWith<FloorsRecord>(fields), dispensable: true };
}

/** Creates, changes and deletes the groups of a namespace. */
export class Registry {
  readonly #driver: LogDriver;
  readonly #stateStore: StateStore;
  readonly #namespace: Namespace;

  constructor(driver: LogDriver, namespace: Namespace) {
    this.#driver = driver;
    this.#stateStore = driver.stateStore;
    this.#namespace = namespace;
  }

  /** Includes a deleted group's last record. */
  async stored(group: string): Promise<GroupDefinition | undefined> {
    const stored = await this.#stateStore.get(keys.group(group));
    const record = parseRecord(keys.group(group), groupRecord(group, this.#namespace.routes), stored);
    return record && this.define(record, stored?.revision);
  }

  async find(group: string): Promise<GroupDefinition | undefined> {
    const definition = await this.stored(group);
    return definition?.record.deleted ? undefined : definition;
  }

  async get(group: string): Promise<GroupDefinition> {
    const definition = await this.find(group);
    if (!definition) throw unknownGroup(group);
    return definition;
  }

  async all(): Promise<GroupDefinition[]> {
    const { groups } = await this.#namespace.read();
    const definitions = await Promise.all(groups.map((group) => this.find(group)));
    return definitions.filter((definition) => definition !== undefined);
  }

  queueOf(definition: GroupDefinition): Queue | undefined {
    return this.#driver.queue?.(definition.record.name, definition.queueRoutes);
  }

  checkpointOf({ record, start }: GroupDefinition, route: number | "source"): CheckpointRef {
    const { name, incarnation, sourceStart } = record;
    const first = route === "source" ? sourceStart : start[route];
    return { stateStore: this.#stateStore, key: keys.checkpoint(name, route), incarnation, start: first ?? 0 };
  }

  /** The checkpoints of the group's routes that have owners; with a partition, of the one that its keys come by. */
  ownedCheckpoints(definition: GroupDefinition, partition?: number): CheckpointRef[] {
    const { mode, external } = definition.record;
    const owned = definition.ownedRoutes.filter((route) => partition === undefined || route === routeOf(partition));
    const routes = mode === "ordered" && external !== undefined ? ["source" as const] : owned;
    return routes.map((route) => this.checkpointOf(definition, route));
  }

  async sourceOf({ name, mode, external }: GroupSpec | GroupRecord): Promise<ExternalSource | undefined> {
    return external === undefined ? undefined : this.#driver.source?.(name, external, mode === "ordered");
  }

  async declare(spec: GroupSpec): Promise<void> {
    const { record } = await this.create(spec);
    await announceVersion(this.#stateStore, keys.roster(spec.name), record.version);
  }

  /** `declare`, without waiting for the group's instances to learn of it. */
  async create(spec: GroupSpec): Promise<GroupDefinition> {
    const source = await this.sourceOf(spec);
    // Listed first, so that retention waits for the group from the moment that it has a starting position.
    await this.#namespace.list(spec.name, true);
    const record = await this.update(spec.name, async (stored) => {
      if (!stored || stored.deleted) return this.#newRecord(spec, source, (stored?.version ?? 0) + 1);
      const { bindings } = this.define(stored);
      const added = mergeBindings(stored, bindings, spec).filter((pattern) => !bindings.includes(pattern));
      return added.length === 0 ? stored : this.#changed(stored, added, []);
    });
    // A deletion that was still under way may have unlisted it meanwhile.
    if (record.rebornAt !== undefined) await this.#namespace.list(spec.name, true);
    const definition = this.define(record);
    await this.createQueues(definition, source);
    return definition;
  }

  /** Creates those that are missing, from the last floors known. */
  async createQueues(definition: GroupDefinition, source: ExternalSource | undefined): Promise<void> {
    const { mode, sourceStart = 0 } = definition.record;
    if (mode === "broadcast") return;
    const floors = await this.storedFloors(definition);
    await this.queueOf(definition)?.create(floors?.queue ?? definition.start);
    if (mode === "unordered") await source?.queue.create(floors?.source ?? [sourceStart]);
  }

  async storedFloors(definition: GroupDefinition): Promise<FloorsRecord | undefined> {
    const { record } = definition;
    const floors = await readRecord(this.#stateStore, keys.floors(record.name), floorsRecord(definition));
    return floors?.incarnation === record.incarnation ? floors : undefined;
  }

  /** Should a queue be deleted behind the group's back, it is created again from here. */
  async storeFloors(definition: GroupDefinition, queue: Positions, source: Positions | undefined): Promise<void> {
    const { record } = definition;
    await updateRecord(this.#stateStore, keys.floors(record.name), floorsRecord(definition), (stored) => ({
      incarnation: record.incarnation,
      queue,
      source: source ?? (stored?.incarnation === record.incarnation ? stored.source : undefined),
    }));
  }

  async unbind(group: string, pattern: string): Promise<void> {
    await this.#change(group, (stored) => {
      const { bindings } = this.define(stored);
      const isBound = withoutBinding(group, bindings, pattern).length < bindings.length;
      return isBound ? this.#changed(stored, [], [pattern]) : stored;
    });
  }

  async delete(group: string): Promise<void> {
    const stateStore = this.#stateStore;
    // A deletion that was cut short is still listed, and can be run again.
    if (!(await this.#namespace.read()).groups.includes(group)) throw unknownGroup(group);
    const definition = await this.stored(group);
    if (definition) {
      const { record } = definition;
      if (record.deleted) await announceVersion(stateStore, keys.roster(group), record.version);
      else await this.#change(group, (stored) => ({ ...stored, deleted: true, version: stored.version + 1 }));
      await this.queueOf(definition)?.delete();
      await (await this.sourceOf(record).catch(() => undefined))?.queue.delete();
      await this.#driver.dropDelayed?.(group);
      const letters = this.#driver.deadLetters(group);
      for await (const page of pagesOf(letters.scan({}), sizeOf)) await letters.remove(page);
      await Promise.all([this.clearRoutes(definition), stateStore.remove(keys.letters(group))]);
    }
    await this.#namespace.list(group, false);
    // An instance that started meanwhile has created it again, and found it listed.
    if (await this.find(group)) await this.#namespace.list(group, true);
  }

  /** Removes the group's key queues, and its records of how far it has got. */
  async clearRoutes({ record: { name }, start }: GroupDefinition): Promise<void> {
    await this.#driver.pageStore.clearPages(escapeName(name));
    const checkpoints = ["source" as const, ...start.keys()].map((route) => keys.checkpoint(name, route));
    await Promise.all([keys.floors(name), ...checkpoints].map((key) => this.#stateStore.remove(key)));
  }

  define(record: GroupRecord, revision?: number): GroupDefinition {
    return new GroupDefinition(record, this.#driver.queue !== undefined, revision);
  }

  async #change(group: string, change: (stored: GroupRecord) => GroupRecord | Promise<GroupRecord>): Promise<void> {
    const record = await this.update(group, (stored) => change(existing(group, stored)));
    await announceVersion(this.#stateStore, keys.roster(group), record.version);
  }

  async update(
    group: string,
    change: (stored?: GroupRecord) => Promise<GroupRecord> | GroupRecord,
  ): Promise<GroupRecord> {
    const kind = groupRecord(group, this.#namespace.routes);
    return (await updateRecord(this.#stateStore, keys.group(group), kind, change)).record;
  }

  async #changed(record: GroupRecord, add: string[], remove: string[]): Promise<GroupRecord> {
    record.changes.push({ after: await this.#driver.heads(this.#namespace.routes), add, remove });
    record.version++;
    return record;
  }

  async #newRecord(spec: GroupSpec, source: ExternalSource | undefined, version: number): Promise<GroupRecord> {
    const { name, mode, external, from, bindings } = spec;
    const { routes } = this.#namespace;
    const after = from === "now" || source ? await this.#driver.heads(routes) : new Array<number>(routes).fill(0);
    const sourceStart = from === "now" ? await source?.head() : undefined;
    const changes: GroupRecord["changes"] = [{ after, add: [...bindings], remove: [] }];
    return {
      name,
      mode,
      external,
      incarnation: newToken(),
      version,
      rebornAt: version > 1 ? version : undefined,
      successor: version > 1 || undefined,
      changes,
      sourceStart,
    };
  }
}
