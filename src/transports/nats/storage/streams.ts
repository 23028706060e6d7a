import {
  DiscardPolicy,
  RetentionPolicy,
  StorageType,
  type StoredMsg,
  type StreamConfig,
  type StreamInfo,
} from "@nats-io/jetstream";
import { nanos } from "@nats-io/transport-node";
import { LanebusError } from "../../../errors.ts";
import { notLowered, unavailable, unknownNamespace } from "../../../port/errors.ts";
import type { OpenSettings } from "../../../port/transport.ts";
import { singleFlight } from "../../../support/async.ts";
import { ApiCode, hasApiCode, isOutOfStorage, tolerate } from "../client/errors.ts";
import type { Session } from "../client/session.ts";
import { hasAtomicBatches } from "../compat.ts";
import type { ResolvedOptions } from "../options.ts";
import { StreamWriter } from "../publish/writer.ts";
import { Names, type StreamKind } from "./names.ts";

const CLUSTER_REPLICAS = 3;
/** Covers the resends of a publish that waits out an outage. */
export const DUPLICATE_WINDOW = 60_000;

const CONFIGS: Record<StreamKind, Partial<StreamConfig> & { subjects: [string] }> = {
  state: { subjects: [">"], max_msgs_per_subject: 1 },
  events: { subjects: ["*.*.>"], discard: DiscardPolicy.New },
  delayed: { subjects: ["*.*.>"], discard: DiscardPolicy.New, retention: RetentionPolicy.Workqueue },
  dead: { subjects: [">"], discard: DiscardPolicy.New },
};

type SideStream = Exclude<StreamKind, "events">;

/** For an account that wants a limit on every stream: the part of `maxBytes` that each gets. */
const SHARES: Record<SideStream, number> = { dead: 1 / 2, delayed: 1 / 4, state: 1 / 4 };
const SMALLEST_SHARE = 4 * 1024 * 1024;
/** Marks a limit as such a share, and not the user's own. */
const SHARE_MARK = "lanebus share of maxBytes";

function shareOf(kind: SideStream, maxBytes: number): number {
  return Math.max(Math.ceil(maxBytes * SHARES[kind]), SMALLEST_SHARE);
}

function noRoomFor(stream: string, cause: unknown): LanebusError {
  const message = `NATS has too little storage left to reserve for stream ${stream}. Lower "maxBytes", and delete the namespace's streams if they are new. Where the account wants a limit on every stream, they reserve twice maxBytes.`;
  return new LanebusError("BROKER_FULL", message, { cause });
}

/** How a stream's sequences map to positions. */
export interface Bounds {
  /** A position is this plus a sequence. */
  readonly base: number;
  readonly first: number;
  readonly last: number;
}

/**
 * A stream that is deleted and created again starts at sequence 1, below every checkpoint. So the event stream records
 * the broker's time of its creation in microseconds, and its positions count from there.
 */
export function baseOf({ config }: { config: { description?: string } }): number {
  return Number(/positions from (\d+)/.exec(config.description ?? "")?.[1] ?? 0);
}

export function describeBase(base: number): string {
  return `lanebus positions from ${base}`;
}

export function boundsOf(info: StreamInfo): Bounds {
  return { base: baseOf(info), first: info.state.first_seq, last: info.state.last_seq };
}

type Lookup = { seq: number } | { last_by_subj: string } | { seq: number; next_by_subj: string };

/** The first message that matches, past a position. */
export function firstAfter(position: number, base: number, filter: string): Lookup {
  return { seq: Math.max(0, position - base) + 1, next_by_subj: filter };
}

export function getMessage(session: Session, stream: string, lookup: Lookup): Promise<StoredMsg | undefined> {
  return session.call(async () => (await session.jsm.streams.getMessage(stream, lookup)) ?? undefined);
}

/** The four streams of a namespace, and the means to name, read and write them. */
export class Streams {
  readonly session: Session;
  readonly names: Names;
  readonly writer: StreamWriter;
  /** Set once the event stream has been led by a server that knows no batches, as in a cluster of mixed versions. */
  hasIgnoredBatch = false;
  readonly #options: ResolvedOptions;
  readonly #settings: OpenSettings;
  /** Needs the state stream. */
  readonly #brokerTime: () => Promise<number>;
  /** A stream that is lost comes back as this bus found it, and not with a smaller setting of its own. */
  readonly #adopted: Partial<Record<StreamKind, { replicas: number; maxBytes: number }>> = {};
  /** As this bus last found it. */
  #events: StreamInfo | undefined;
  #opened = false;
  #recreatedAt = 0;

  constructor(session: Session, options: ResolvedOptions, settings: OpenSettings, brokerTime: () => Promise<number>) {
    this.session = session;
    this.names = new Names(settings.namespace);
    this.writer = new StreamWriter(session, this.#recreate);
    this.#options = options;
    this.#settings = settings;
    this.#brokerTime = brokerTime;
  }

  /** Whether the events are on this connection's own server, and that is in no cluster. */
  get isStandalone(): boolean {
    const { info } = this.session.nc;
    return !this.#options.domain && info?.jetstream === true && !info.cluster && !this.#events?.cluster?.name;
  }

  /** With one replica, a batch is staged in files, which is slow, and a full account can refuse a part of it. */
  get allowsAtomic(): boolean {
    const { allow_atomic, num_replicas = 1 } = this.#events?.config ?? {};
    return allow_atomic === true && num_replicas > 1 && !this.hasIgnoredBatch && hasAtomicBatches(this.session);
  }

  /** Creates those that are missing. */
  readonly ensure: () => Promise<void> = singleFlight(async () => {
    const ensure = (kind: StreamKind): Promise<void> => this.session.call(() => this.#ensure(kind));
    await ensure("state");
    // All are awaited, so that a second try never runs beside the first.
    const results = await Promise.allSettled([ensure("events"), ensure("delayed"), ensure("dead")]);
    for (const result of results) if (result.status === "rejected") throw result.reason;
    this.#opened = true;
  });

  /** For a failure that a missing stream would explain. */
  readonly #recreate = (): void => {
    if (performance.now() - this.#recreatedAt < 500) return;
    this.#recreatedAt = performance.now();
    this.ensure().catch(() => {});
  };

  /** Passes a failure on, and creates the stream again if it is missing. */
  readonly #rethrow = (error: unknown): never => {
    if (hasApiCode(error, ApiCode.streamNotFound)) this.#recreate();
    throw error;
  };

  info(kind: StreamKind, subjects?: string): Promise<StreamInfo> {
    const { jsm } = this.session;
    const options = subjects === undefined ? undefined : { subjects_filter: subjects };
    return this.session.call(() => jsm.streams.info(this.names.stream(kind), options)).catch(this.#rethrow);
  }

  update(kind: StreamKind, config: Partial<StreamConfig>): Promise<StreamInfo> {
    return this.session.call(() => this.session.jsm.streams.update(this.names.stream(kind), config));
  }

  get(kind: StreamKind, lookup: Lookup): Promise<StoredMsg | undefined> {
    return getMessage(this.session, this.names.stream(kind), lookup).catch(this.#rethrow);
  }

  async delete(kind: StreamKind, sequence: number): Promise<boolean> {
    const remove = (): Promise<boolean> =>
      this.session.jsm.streams.deleteMessage(this.names.stream(kind), sequence, false);
    const gone = tolerate(ApiCode.sequenceNotFound, ApiCode.deleteFailed, ApiCode.noMessage);
    return (await this.session.call(remove).catch(gone)) ?? false;
  }

  async #ensure(kind: StreamKind, mayCreate = true): Promise<void> {
    const { streams } = this.session.jsm;
    const name = this.names.stream(kind);
    const info = await streams.info(name).catch(tolerate(...(mayCreate ? [ApiCode.streamNotFound] : [])));
    const { namespace, mustExist, deleting } = this.#settings;
    // A deletion that was cut short has left the state, and needs the rest in order to begin again.
    const isLeftover = deleting && kind !== "state" && !this.#opened;
    if (!info && mustExist && !isLeftover) throw unknownNamespace(namespace);
    if (!info) return this.#create(kind);
    if (kind === "events") this.#events = info;
    if (this.#opened) return;
    if (info.cluster && !info.cluster.leader) throw unavailable(`Stream ${name} has no leader`);
    const { num_replicas, max_bytes } = info.config;
    const raised = (option: "replicas" | "maxBytes", kept: number): number => {
      const wish = this.#options[option] ?? kept;
      const limit = kept < 0 ? Infinity : kept;
      if (wish === kept || wish > limit) return wish;
      const remedy = "use nats stream edit";
      if (kind === "events") this.#settings.report(notLowered(`Stream ${name}`, option, limit, wish, remedy));
      return kept;
    };
    const wanted = {
      num_replicas: raised("replicas", num_replicas),
      max_bytes: kind === "events" ? raised("maxBytes", max_bytes) : this.#raisedShare(kind, info.config),
    };
    if (wanted.num_replicas !== num_replicas || wanted.max_bytes !== max_bytes) await streams.update(name, wanted);
    this.#adopted[kind] = { replicas: wanted.num_replicas, maxBytes: wanted.max_bytes };
  }

  #raisedShare(kind: SideStream, { max_bytes, description }: StreamConfig): number {
    const { maxBytes } = this.#options;
    const isShare = max_bytes > 0 && description?.includes(SHARE_MARK);
    return isShare && maxBytes !== undefined ? Math.max(max_bytes, shareOf(kind, maxBytes)) : max_bytes;
  }

  /** Adds the stream, with a limit if its account insists on one. */
  async #add(kind: StreamKind, config: Partial<StreamConfig> & { name: string }): Promise<unknown> {
    const { streams } = this.session.jsm;
    try {
      return await streams.add(config);
    } catch (error) {
      if (kind === "events" || !hasApiCode(error, ApiCode.maxBytesRequired)) throw error;
      const { maxBytes } = this.#options;
      const max_bytes = this.#adopted[kind]?.maxBytes ?? (maxBytes && shareOf(kind, maxBytes));
      if (!max_bytes) throw error;
      // By default, a full state stream would delete its oldest records.
      return streams.add({ ...config, max_bytes, discard: DiscardPolicy.New, description: SHARE_MARK });
    }
  }

  async #create(kind: StreamKind): Promise<void> {
    const { replicas, maxBytes } = this.#adopted[kind] ?? this.#options;
    const name = this.names.stream(kind);
    const config = {
      ...CONFIGS[kind],
      name,
      subjects: [this.names.subject(kind, CONFIGS[kind].subjects[0])],
      storage: StorageType.File,
      duplicate_window: nanos(DUPLICATE_WINDOW),
      ...(kind === "events" && {
        description: describeBase(Math.round(await this.#brokerTime()) * 1000),
        max_bytes: maxBytes ?? -1,
      }),
    };
    const { streams } = this.session.jsm;
    const atomic = kind === "events" && hasAtomicBatches(this.session) ? { allow_atomic: true } : {};
    const add = (num_replicas: number): Promise<unknown> =>
      this.#add(kind, { ...config, num_replicas, ...(num_replicas > 1 && atomic) }).catch(async (error: unknown) => {
        // The loser of a race is told that the name is in use, or that its subjects overlap the winner's.
        if (hasApiCode(error, ApiCode.streamNameInUse)) return;
        if (isOutOfStorage(error) && this.#options.maxBytes) throw noRoomFor(name, error);
        if (!hasApiCode(error, ApiCode.subjectsOverlap)) throw error;
        if (!(await streams.info(name).catch(tolerate(ApiCode.streamNotFound)))) throw error;
      });
    await add(replicas ?? CLUSTER_REPLICAS).catch((error: unknown) => {
      if (replicas !== undefined || !hasApiCode(error, ApiCode.notClustered)) throw error;
      return add(1);
    });
    // Another instance may have won with a stream that is not ready yet, or that has other settings.
    if (!this.#opened) return this.#ensure(kind, false);
    const message = `Stream ${name} was gone from the broker, with what it held, and has been created again. Find out what deleted it.`;
    this.#settings.report(new LanebusError("RESOURCE_LOST", message));
  }
}
