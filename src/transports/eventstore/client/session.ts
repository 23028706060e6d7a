import { exceptOutage } from "../../../kit/faults.ts";
import type { CheckpointRef } from "../../../kit/log/consume/checkpoint.ts";
import { escapeName } from "../../../kit/names.ts";
import { keys } from "../../../kit/state/keys.ts";
import { MemoryStateStore } from "../../../kit/state/memory-state-store.ts";
import type { PageStore, StateStore } from "../../../port/driver.ts";
import { LEASE_TIME, type OpenSettings } from "../../../port/transport.ts";
import { Subscription } from "../consume/subscription.ts";
import type { ResolvedOptions } from "../options.ts";
import { Packer } from "../publish/packer.ts";
import { StreamPageStore } from "../state/page-store.ts";
import { EventStoreRegistry, type GroupRecord } from "../state/registry.ts";
import { StreamStateStore } from "../state/state-store.ts";
import { Catalog } from "../storage/catalog.ts";
import { ownStream } from "../storage/names.ts";
import { Streams } from "../storage/streams.ts";
import type { HttpClient } from "./http.ts";

/** Without a key a heartbeat only counts instances, and each is an event on the server's disk, so they are rare. */
const PRESENCE_TIME = 60_000;

/** What the parts of one connection share, and where a group's things are on the server. */
export class Session {
  readonly client: HttpClient;
  readonly options: ResolvedOptions;
  readonly namespace: string;
  /** Whether the server serves `/streams`. */
  readonly readsStreams: boolean;
  /** If not, the state store is in memory, and knows this connection alone. */
  readonly keepsRecords: boolean;
  readonly streams: Streams;
  readonly catalog: Catalog;
  readonly packer: Packer;
  readonly stateStore: StateStore;
  readonly pageStore: PageStore;
  readonly registry: EventStoreRegistry;
  readonly report: OpenSettings["report"];
  readonly #presence: StateStore;

  constructor(client: HttpClient, options: ResolvedOptions, settings: OpenSettings, readsStreams: boolean) {
    const { namespace } = settings;
    this.client = client;
    this.options = options;
    this.namespace = namespace;
    this.readsStreams = readsStreams;
    this.keepsRecords = readsStreams && options.records !== false;
    this.streams = new Streams(client, (stream) => this.catalog.add(stream));
    this.catalog = new Catalog(this.streams, namespace);
    this.packer = new Packer(this.streams, namespace);
    const stateStore = (leaseTime: number): StateStore =>
      this.keepsRecords ? new StreamStateStore(client, this.streams, namespace, leaseTime) : new MemoryStateStore();
    this.stateStore = stateStore(LEASE_TIME);
    this.pageStore = new StreamPageStore(this.stateStore, this.streams, namespace);
    this.#presence = stateStore(PRESENCE_TIME);
    this.registry = new EventStoreRegistry(this.stateStore, namespace);
    // The client reports its outages itself.
    this.report = exceptOutage(settings.report, () => true);
  }

  rosterStore({ mode }: GroupRecord): StateStore {
    return mode === "ordered" ? this.stateStore : this.#presence;
  }

  keyOf(what: "dead" | "replays" | "removed", { name, incarnation }: GroupRecord): string {
    return `${what}.${escapeName(name)}.${incarnation}`;
  }

  streamOf(what: "dead" | "replays", record: GroupRecord): string {
    return ownStream(this.namespace, this.keyOf(what, record));
  }

  /** A group with a key has none: it reads both streams as logs. */
  subscriptionsOf(record: GroupRecord): { source?: Subscription; replays?: Subscription | undefined } {
    if (record.subscription === undefined) return {};
    const replays = new Subscription(this.client, this.streamOf("replays", record), "lanebus");
    const source = new Subscription(this.client, record.external, record.subscription);
    return { source, replays: this.keepsRecords ? replays : undefined };
  }

  /** The replays are route 0, as on a log. */
  checkpointOf({ name, incarnation, reset, start }: GroupRecord, route: "source" | 0): CheckpointRef {
    return {
      stateStore: this.stateStore,
      key: keys.checkpoint(name, route),
      incarnation: route === 0 ? incarnation : (reset ?? incarnation),
      start: route === 0 ? 0 : start,
    };
  }
}
