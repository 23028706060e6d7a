import { LanebusError, unknownGroup } from "../../../errors.ts";
import { existing, mergeBindings, withoutBinding } from "../../../kit/group-rules.ts";
import { inFormat } from "../../../kit/state/state-store.ts";
import { partitionsConflict } from "../../../port/errors.ts";
import { DEFAULT_PARTITIONS, type GroupSpec, type OpenSettings } from "../../../port/transport.ts";
import { ignore, singleFlight } from "../../../support/async.ts";
import { messageOf } from "../../../support/describe.ts";
import { every, sleep } from "../../../support/time.ts";
import { newToken } from "../../../support/token.ts";
import { hasReply, Reply, resourceLost } from "../client/errors.ts";
import type { Session } from "../client/session.ts";
import { bindingKey } from "../storage/names.ts";
import { ensureNamespace } from "../storage/namespace.ts";
import { type GroupShape, GroupTopology } from "../storage/topology.ts";
import { aLayout, FORMAT, findGroup, type GroupRecord, LAYOUT_KEY, type Layout } from "./layout.ts";
import { type Held, RecordQueue } from "./record-queue.ts";

const INSPECTIONS_PER_READING = 20;
/** A deletion takes at least this long, so a group that was seen this recently has no successor yet. */
export const SHORTEST_DELETION = 250;

function storeGroup(held: Held<Layout>, name: string, group: GroupRecord | undefined): Promise<void> {
  const others = held.value.groups.filter((other) => other.name !== name);
  const deletedNames = (held.value.deletedNames ?? []).filter((other) => other !== name);
  if (!group) deletedNames.push(name);
  return held.write({ ...held.value, groups: group ? [...others, group] : others, deletedNames });
}

function unackedConflict(namespace: string, stored: number | undefined, wanted: number | undefined): LanebusError {
  return new LanebusError(
    "CONFLICT",
    `Namespace "${namespace}" has ${stored === undefined ? "no maxUnacked" : `maxUnacked: ${stored}`}, but this bus asks for ${wanted}. Instances that differ in it would break the order of keys. Leave the option out, or use a new namespace.`,
  );
}

/** Creates, changes and deletes the groups of a namespace. */
export class RabbitRegistry {
  /** Told of every newer layout. */
  readonly watchers: Set<(layout: Layout) => void> = new Set();
  readonly #session: Session;
  readonly #record: RecordQueue<Layout>;
  readonly #mustExist: boolean;
  #partitions: number | undefined;
  #maxUnacked: number | undefined;
  #latest: Layout | undefined;

  constructor(session: Session, { partitions, mustExist = false }: OpenSettings) {
    this.#session = session;
    this.#partitions = partitions;
    this.#maxUnacked = session.options.maxUnacked;
    this.#record = new RecordQueue(session, LAYOUT_KEY, inFormat(session.names.namespace, FORMAT, aLayout), () => ({
      version: 0,
      format: FORMAT,
      id: newToken(),
      partitions: this.partitions,
      groups: [],
      maxUnacked: this.#maxUnacked,
      quickFailover: true,
    }));
    this.#mustExist = mustExist;
  }

  get partitions(): number {
    return this.#partitions ?? DEFAULT_PARTITIONS;
  }

  /** The newest that this bus has seen. */
  get latest(): Layout {
    return this.#latest as Layout;
  }

  topologyOf(shape: GroupShape): GroupTopology {
    return new GroupTopology(this.#session, this.partitions, shape);
  }

  /** Declares whatever the namespace itself lacks. */
  readonly ensure: () => Promise<void> = singleFlight(() =>
    ensureNamespace(this.#session, this.#mustExist, (work) => this.#hold(work)),
  );

  read(): Promise<Layout> {
    return this.hold(async ({ value }) => value);
  }

  async get(name: string): Promise<GroupRecord> {
    return existing(name, findGroup(await this.read(), name));
  }

  /** Quorum queues are created only in here: a client can be told that one exists while another is still creating it. */
  async hold<T>(work: (held: Held<Layout>) => Promise<T>): Promise<T> {
    try {
      return await this.#hold(work);
    } catch (error) {
      if (!hasReply(error, Reply.notFound)) throw error;
      await this.ensure();
      return this.#hold(work);
    }
  }

  #hold<T>(work: (held: Held<Layout>) => Promise<T>): Promise<T> {
    return this.#record.hold(async (held) => {
      const { namespace } = this.#session.names;
      const { partitions, maxUnacked } = held.value;
      this.#partitions ??= partitions;
      if (partitions !== this.#partitions) throw partitionsConflict(namespace, partitions, this.#partitions);
      this.#maxUnacked ??= maxUnacked;
      if (maxUnacked !== this.#maxUnacked) throw unackedConflict(namespace, maxUnacked, this.#maxUnacked);
      try {
        return await work(held);
      } finally {
        this.#adopt(held.value);
      }
    });
  }

  /** For a layout that was overheard. One with another id may be a first draft that lost a race. */
  hear(layout: Layout): void {
    if (layout.id === this.#latest?.id) this.#adopt(layout);
    else this.read().catch(ignore);
  }

  async declare(spec: GroupSpec): Promise<GroupRecord> {
    const { name, mode, external } = spec;
    // A pattern that no routing key can hold is refused before anything is stored.
    for (const pattern of spec.bindings) bindingKey("*", pattern);
    const [group, declared] = await this.hold(async (held): Promise<[GroupRecord, boolean]> => {
      if (held.value.groups.some((other) => other.name === name && other.deleted)) await this.#delete(held, name);
      const stored = findGroup(held.value, name);
      const bindings = mergeBindings(stored ?? spec, stored?.bindings ?? [], spec);
      const unfinished = !stored || stored.unfinished;
      if (!unfinished && stored.bindings.length === bindings.length) return [stored, false];
      const incarnation = stored?.incarnation ?? `${held.value.id}/${held.value.version}`;
      const successor = stored ? stored.successor : held.value.deletedNames?.includes(name) || undefined;
      const next = { ...stored, name, mode, external, bindings, incarnation, successor, unfinished };
      if (!unfinished) await this.#rebind(stored);
      // Stored first, so that no queue collects without a record that names it.
      await storeGroup(held, name, next);
      return [await this.#build(held, next), true];
    });
    // Binding again finds nothing to do, as a rule, and so need not keep the other starters waiting.
    if (!declared && !(await this.#rebind(group))) await this.repair(name);
    return group;
  }

  async #build(held: Held<Layout>, { unfinished, ...group }: GroupRecord): Promise<GroupRecord> {
    const topology = this.topologyOf(group);
    // A group whose record was lost is unfinished too, but its queues may hold events.
    const isNew = unfinished && !(await topology.exists());
    await topology.declare(held.value.quickFailover);
    if (isNew) await this.#checkAccepting(held, topology, group.name);
    await topology.rebind(held.channel.amqp, group.bindings);
    if (unfinished) await storeGroup(held, group.name, group);
    return group;
  }

  /** Takes a new group away again if its queues have shut every client out of the broker. */
  async #checkAccepting(held: Held<Layout>, topology: GroupTopology, name: string): Promise<void> {
    try {
      await this.#session.connection.checkAccepting();
    } catch (cause) {
      await topology.delete(held.channel.amqp);
      await held.write({ ...held.value, groups: held.value.groups.filter((other) => other.name !== name) });
      const message = `Group "${name}" was not created, since its queues left the broker unable to take connections. ${messageOf(cause)}`;
      throw new LanebusError("BROKER_REFUSED", message, { cause });
    }
  }

  /** False, and reported, if a queue is missing. */
  async #rebind(group: GroupRecord): Promise<boolean> {
    const { connection, report } = this.#session;
    if (
      await connection.tryUse((amqp) =>
        this.topologyOf(group)
          .rebind(amqp, group.bindings)
          .then(() => true),
      )
    )
      return true;
    report(resourceLost(`A queue of group "${group.name}" was gone`));
    return false;
  }

  /** Declares what a group has lost. False if there is no such group. */
  repair(name: string): Promise<boolean> {
    return this.hold(async (held) => {
      const group = findGroup(held.value, name);
      if (group) await this.#build(held, group);
      return group !== undefined;
    });
  }

  /**
   * The broker confirms an event whose queue is gone, and a group that is not running cannot notice. So every bus looks
   * for the queues of one group after another.
   */
  keep(): Promise<void> {
    let turn = Math.floor(Math.random() * 2 ** 16);
    return every(this.#session.options.checkInterval, this.#session.closed, () => this.#inspect(turn++));
  }

  async #inspect(turn: number): Promise<void> {
    // A bus that only publishes hears of no new group. Reading takes a lock, so it is done seldom.
    const { groups } = turn % INSPECTIONS_PER_READING === 0 ? await this.read() : this.latest;
    const known = groups[turn % groups.length];
    if (!known || (await this.#session.connection.hasQueues(this.topologyOf(known).queues))) return;
    await this.hold(async (held) => {
      const group = findGroup(held.value, known.name);
      if (group && !group.unfinished && !(await this.#rebind(group))) await this.#build(held, group);
    });
  }

  unbind(name: string, pattern: string): Promise<void> {
    return this.hold(async (held) => {
      const group = existing(name, findGroup(held.value, name));
      const bindings = withoutBinding(name, group.bindings, pattern);
      await this.topologyOf(group).unbind(held.channel.amqp, pattern);
      if (bindings.length < group.bindings.length) await storeGroup(held, name, { ...group, bindings });
    });
  }

  amend(name: string, change: Pick<GroupRecord, "reset" | "resetting">): Promise<GroupRecord> {
    return this.hold(async (held) => {
      const group = { ...existing(name, findGroup(held.value, name)), ...change };
      await storeGroup(held, name, group);
      return group;
    });
  }

  delete(name: string): Promise<void> {
    return this.hold((held) => this.#delete(held, name));
  }

  /** A deletion that was cut short is still listed, and can be run again. */
  async #delete(held: Held<Layout>, name: string): Promise<void> {
    const group = held.value.groups.find((other) => other.name === name);
    if (!group) throw unknownGroup(name);
    await storeGroup(held, name, { ...group, deleted: true });
    await this.topologyOf(group).unbindAll(held.channel.amqp, group.bindings);
    // This also lets the events that were routed just before arrive.
    await sleep(SHORTEST_DELETION);
    await this.topologyOf(group).delete(held.channel.amqp);
    await storeGroup(held, name, undefined);
  }

  #adopt(layout: Layout): void {
    if (layout.id === this.#latest?.id && layout.version <= this.#latest.version) return;
    this.#latest = layout;
    for (const watcher of [...this.watchers]) watcher(layout);
  }
}
