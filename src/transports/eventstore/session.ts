import type { LanebusError } from "../../errors.ts";
import type { CheckpointPlace } from "../../transport/log/checkpoint.ts";
import { keys } from "../../transport/log/keys.ts";
import type { Ledger } from "../../transport/log/ledger.ts";
import { MemoryLedger } from "../../transport/log/memory-ledger.ts";
import type { ReportStore } from "../../transport/log/report-poster.ts";
import { escapeName } from "../../transport/names.ts";
import type { OpenSettings } from "../../transport/port.ts";
import type { Client } from "./http.ts";
import { StreamLedger } from "./ledger.ts";
import { ownStream } from "./names.ts";
import type { ResolvedOptions } from "./options.ts";
import { Parcels } from "./parcels.ts";
import { type GroupRecord, Registry } from "./registry.ts";
import { Streams } from "./streams.ts";
import { Subscription } from "./subscription.ts";

const LEASE_TIME = 6000;
/** Without a key a heartbeat only counts instances, and each is an event on the server's disk, so they are rare. */
const PRESENCE_TIME = 60_000;

/** What the parts of one connection share, and where a group's things are on the server. */
export class Session {
  readonly client: Client;
  readonly options: ResolvedOptions;
  readonly namespace: string;
  /** Whether the server serves `/streams`. */
  readonly readsStreams: boolean;
  /** If not, the ledger is in memory, and knows this connection alone. */
  readonly keepsRecords: boolean;
  readonly streams: Streams;
  readonly parcels: Parcels;
  readonly ledger: Ledger;
  readonly registry: Registry;
  readonly reportStore: ReportStore;
  readonly #presence: Ledger;
  readonly #settings: OpenSettings;

  constructor(client: Client, options: ResolvedOptions, settings: OpenSettings, readsStreams: boolean) {
    const { namespace } = settings;
    this.client = client;
    this.options = options;
    this.namespace = namespace;
    this.readsStreams = readsStreams;
    this.keepsRecords = readsStreams && options.records !== false;
    this.streams = new Streams(client);
    this.parcels = new Parcels(this.streams, namespace);
    const ledger = (leaseTime: number): Ledger =>
      this.keepsRecords ? new StreamLedger(client, this.streams, namespace, leaseTime) : new MemoryLedger();
    this.ledger = ledger(LEASE_TIME);
    this.#presence = ledger(PRESENCE_TIME);
    this.registry = new Registry(this.ledger, namespace);
    this.reportStore = { ledger: this.ledger, reports: this.keepsRecords ? undefined : new Map() };
    this.#settings = settings;
  }

  /** An outage is reported once, by the client, and not again by everything that runs into it. */
  readonly report = (error: LanebusError): void => {
    if (error.code !== "BUS_STOPPED" && error.code !== "UNAVAILABLE") this.#settings.report(error);
  };

  rosterLedger({ mode }: GroupRecord): Ledger {
    return mode === "ordered" ? this.ledger : this.#presence;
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
  checkpointOf({ name, incarnation, start }: GroupRecord, route: "source" | 0): CheckpointPlace {
    return { ledger: this.ledger, key: keys.checkpoint(name, route), incarnation, start: route === 0 ? 0 : start };
  }
}
