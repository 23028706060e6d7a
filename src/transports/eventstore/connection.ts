import { LanebusError } from "../../errors.ts";
import { letterStore } from "../../kit/dead-letters.ts";
import { readParked } from "../../kit/log/consume/route-store.ts";
import { Memberships } from "../../kit/memberships.ts";
import { startCounter } from "../../kit/state/starts.ts";
import { asBrokerError, unknownNamespace } from "../../port/errors.ts";
import type {
  Batching,
  Body,
  Claim,
  Connection,
  DeadLetterStore,
  GroupSpec,
  GroupStats,
  Membership,
  OpenSettings,
  Outgoing,
  Prepare,
  ResetPlan,
  ResetPoint,
  StartCounter,
} from "../../port/transport.ts";
import { ignore } from "../../support/async.ts";
import { after, type Cancel, sleep } from "../../support/time.ts";
import { needsRecords, sourceOnly } from "./client/errors.ts";
import { HttpClient } from "./client/http.ts";
import { Session } from "./client/session.ts";
import { reviveEntry } from "./consume/entry.ts";
import type { Fetched } from "./consume/fetcher.ts";
import { EventStoreDeadLetters } from "./dead-letters/table.ts";
import type { Member } from "./membership/member.ts";
import { StreamMember } from "./membership/stream-member.ts";
import { SubscriptionMember } from "./membership/subscription-member.ts";
import type { ResolvedOptions } from "./options.ts";
import { deleteNamespace } from "./state/deletion.ts";
import { GroupAdmin } from "./state/group-admin.ts";
import type { GroupRecord } from "./state/registry.ts";
import { EventStoreResets } from "./state/reset.ts";

export class EventStoreConnection implements Connection {
  readonly partitions = 1;
  /** Only replays are appended, and large ones go in parts. */
  readonly maxEventSize: number = Infinity;
  readonly batching: Batching = { size: 100, parallel: 1, atomic: false };
  readonly #session: Session;
  readonly #groups: GroupAdmin;
  readonly #resets: EventStoreResets;
  readonly #members = new Memberships<Member>();
  #releaseProcess: Cancel | undefined;
  #toldOfHiddenLetters = false;

  private constructor(session: Session) {
    this.#session = session;
    this.#groups = new GroupAdmin(session);
    this.#resets = new EventStoreResets(session, this.#groups, this.#members.closed);
  }

  static async open(options: ResolvedOptions, settings: OpenSettings): Promise<Connection> {
    for (const option of settings.secondary ? [] : (["partitions", "retention"] as const)) {
      if (settings[option] !== undefined) throw sourceOnly(`"${option}"`);
    }
    const client = new HttpClient(options);
    try {
      const readsStreams = (await client.connect(settings.report)).features?.atomPub !== false;
      if (options.records && !readsStreams) throw needsRecords("records: true");
      const session = new Session(client, options, settings, readsStreams);
      if (settings.mustExist && !session.keepsRecords) throw needsRecords("looking at other instances' groups");
      if (settings.mustExist && !(await session.registry.exists())) throw unknownNamespace(settings.namespace);
      return new EventStoreConnection(session);
    } catch (error) {
      client.close();
      throw error;
    }
  }

  now(): number {
    return this.#session.client.now();
  }

  ageOf(time: number): number {
    return this.#session.client.clock.ageOf(time);
  }

  problem(): string | undefined {
    return this.#session.client.problem();
  }

  /** Only what the engine requeues for a group has a note: a replay, or an early version that has to wait. */
  async append(batch: readonly Outgoing[]): Promise<(LanebusError | undefined)[]> {
    const groupOf = ({ to, note }: Outgoing): string | undefined => (note === undefined ? undefined : to);
    const results = new Map<string | undefined, LanebusError | undefined>();
    for (const group of new Set(batch.map(groupOf))) {
      const events = batch.filter((event) => groupOf(event) === group);
      if (group === undefined) results.set(group, sourceOnly("publish() and send()"));
      else results.set(group, await this.#requeue(group, events).then(() => undefined, asBrokerError));
    }
    return batch.map((event) => results.get(groupOf(event)));
  }

  declare(spec: GroupSpec): Promise<void> {
    return this.#groups.declare(spec);
  }

  async join(
    spec: GroupSpec,
    consume: (claim: Claim) => Promise<void>,
    report: () => string,
    prepare?: Prepare,
  ): Promise<Membership> {
    const session = this.#session;
    const setup = { session, spec, consume, composeReport: report, record: await this.#resets.joinable(spec.name) };
    const Kind = spec.mode === "ordered" ? StreamMember : SubscriptionMember;
    const membership = await this.#members.join(setup.record, prepare, () => new Kind(setup));
    // An instance that stands by, or is paused, has no request open to keep the process alive.
    if (!this.#members.closed.aborted) this.#releaseProcess ??= after(Infinity, ignore);
    return membership;
  }

  async tap(): Promise<never> {
    throw sourceOnly("tail()");
  }

  async unbind(group: string, pattern: string): Promise<void> {
    if (!this.#session.keepsRecords) throw needsRecords("unbind()");
    await this.#session.registry.unbind(group, pattern);
  }

  deleteGroup(group: string): Promise<void> {
    return this.#groups.delete(group);
  }

  planReset(group: string, from: ResetPoint): Promise<ResetPlan> {
    return this.#resets.plan(group, from);
  }

  deleteNamespace(): Promise<void> {
    return deleteNamespace(this.#session, this.#groups);
  }

  async stats(): Promise<GroupStats[]> {
    await Promise.all(this.#members.all.map((member) => member.flush()));
    const records = (await this.#session.registry.all()).filter(({ deleted }) => !deleted);
    return Promise.all(records.map((record) => this.#groups.stats(record, this.#lettersOf(record))));
  }

  deadLetters(group: string): DeadLetterStore {
    const session = this.#session;
    const letters = async (): Promise<EventStoreDeadLetters> => {
      if (!session.keepsRecords) throw needsRecords("deadLetters()");
      return this.#lettersOf(await session.registry.get(group));
    };
    return {
      ...letterStore(session.stateStore, group, letters),
      async add(body, note, delivery): Promise<void> {
        if (session.keepsRecords) return (await letters()).add(body, note, delivery);
        (delivery as Fetched).event.action = "Park";
      },
    };
  }

  async journals(group: string, partition?: number): Promise<string[]> {
    const session = this.#session;
    const ref = session.checkpointOf(await session.registry.get(group), "source");
    return readParked(session.pageStore, ref, partition !== undefined);
  }

  starts(group: string): StartCounter {
    return startCounter(this.#session.stateStore, group);
  }

  revive(origin: string, body: Body): unknown {
    return reviveEntry(origin, body);
  }

  async close(): Promise<void> {
    this.#members.close();
    this.#releaseProcess?.();
    this.#session.client.close();
  }

  async #requeue(group: string, events: readonly Outgoing[]): Promise<void> {
    const session = this.#session;
    const record = await session.registry.get(group);
    const stream = session.streamOf("replays", record);
    await this.#groups.expectReplays(record);
    // The server has no delays. The original is not acked until this returns, so waiting here loses nothing.
    const delay = Math.max(...events.map((event) => event.delay ?? 0));
    if (delay > 0) await sleep(delay);
    await session.streams.append(stream, await Promise.all(events.map((event) => session.packer.pack(event))));
  }

  #lettersOf(record: GroupRecord): EventStoreDeadLetters {
    return new EventStoreDeadLetters(this.#session, record, (cause) => {
      if (this.#toldOfHiddenLetters) return;
      this.#toldOfHiddenLetters = true;
      const message = `Events that the server itself has parked are left out of the dead letters. ${cause.message}`;
      this.#session.report(new LanebusError("ACCESS_DENIED", message, { cause }));
    });
  }
}
