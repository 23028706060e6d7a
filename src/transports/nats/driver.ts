import { LanebusError } from "../../errors.ts";
import { taskGroup } from "../../kit/assignment.ts";
import {
  type Counting,
  type Counts,
  type DeadLetterTable,
  type Delays,
  type ExternalSource,
  type ExternalSources,
  type LogDriver,
  type Positions,
  type Queue,
  type ReaderLimits,
  type RouteLog,
  routeOf,
  SHARED_ROUTE,
  type TrimPolicy,
} from "../../port/driver.ts";
import {
  type Assignment,
  type Batching,
  MAX_NOTE_SIZE,
  type OpenSettings,
  type Outgoing,
} from "../../port/transport.ts";
import { ignore, singleFlight } from "../../support/async.ts";
import { translate } from "./client/errors.ts";
import { Session } from "./client/session.ts";
import { checkVersion } from "./compat.ts";
import { NatsEntry } from "./consume/entry.ts";
import type { StreamView } from "./consume/ephemeral.ts";
import { heardLogs } from "./consume/heard/log.ts";
import { durableQueue } from "./consume/queue.ts";
import { reassemblingLog, reassemblingQueue } from "./consume/reassembly.ts";
import { NatsDeadLetters } from "./dead-letters.ts";
import { dropDelayed } from "./delays/due-times.ts";
import { Forwarder } from "./delays/forwarder.ts";
import { reviveMessage } from "./external/entry.ts";
import { findSource } from "./external/source.ts";
import type { ResolvedOptions } from "./options.ts";
import { MessageParts } from "./publish/parts.ts";
import { writeRun } from "./publish/runs.ts";
import { headersOf, type Message } from "./publish/writer.ts";
import { readCounts, subjectsOf, total } from "./state/counts.ts";
import { NatsPageStore } from "./state/page-store.ts";
import { NatsStateStore } from "./state/state-store.ts";
import { deleteStreams } from "./storage/deletion.ts";
import { Header } from "./storage/names.ts";
import { Reserve } from "./storage/reserve.ts";
import { type Bounds, boundsOf, Streams } from "./storage/streams.ts";
import { trimEvents } from "./storage/trim.ts";

const CLOCK_CHECK_INTERVAL = 60_000;

export class NatsLog implements LogDriver, Delays, Counting, ExternalSources, ReaderLimits {
  readonly stateStore: NatsStateStore;
  readonly pageStore: NatsPageStore;
  readonly maxEventSize: number;
  /** Small batches let the server store one while the next is being built. */
  readonly batching: Batching = { size: 64, parallel: 32, atomic: false };
  readonly revive: typeof reviveMessage = reviveMessage;
  readonly #streams: Streams;
  readonly #settings: OpenSettings;
  readonly #parts: MessageParts;
  readonly #reserve: Reserve;
  readonly #logOf: (route: number) => RouteLog;
  readonly #closed = new AbortController();

  private constructor(session: Session, options: ResolvedOptions, settings: OpenSettings) {
    const { maxPayload } = session;
    this.#settings = settings;
    this.#streams = new Streams(session, options, settings, () => this.#brokerTime());
    this.#reserve = new Reserve(this.#streams);
    this.stateStore = new NatsStateStore(this.#streams, this.#reserve);
    this.pageStore = new NatsPageStore(this.#streams, this.#reserve);
    this.#parts = new MessageParts(this.#streams);
    this.#logOf = heardLogs(this.#streams, (filter) => this.#view(filter));
    // On a server with a low limit, a long note splits a dead letter instead.
    this.maxEventSize = maxPayload - Math.min(MAX_NOTE_SIZE, Math.ceil(maxPayload / 8));
  }

  static async open(options: ResolvedOptions, settings: OpenSettings): Promise<NatsLog> {
    const session = await Session.open(options, settings);
    let log: NatsLog | undefined;
    try {
      checkVersion(session);
      log = new NatsLog(session, options, settings);
      await log.#prepare();
      return log;
    } catch (error) {
      await (log ?? session).close().catch(ignore);
      throw translate(error);
    }
  }

  problem(): string | undefined {
    return (this.#streams.session.outage ?? this.#streams.session.refusal)?.message;
  }

  async append(batch: readonly Outgoing[]): Promise<(LanebusError | undefined)[]> {
    const messages = batch.map((event) => this.#messageOf(event));
    for (const [index, { body, note, delay, token }] of batch.entries()) {
      if (note === undefined || delay !== undefined || this.#parts.fit({ body, note })) continue;
      Object.assign(messages[index] as Message, await this.#parts.split({ body, note }, token));
    }
    const results = await this.#streams.writer.write(messages);
    this.#reserve.appended(batch);
    return results.map((result) => (result instanceof LanebusError ? result : undefined));
  }

  async appendRun(run: readonly Outgoing[]): Promise<number> {
    const messages = run.map((event) => this.#messageOf(event));
    const stored = await writeRun(this.#streams, messages);
    this.#reserve.appended(run.slice(0, stored));
    return stored;
  }

  async heads(routes: number): Promise<Positions> {
    const { base, last } = boundsOf(await this.#streams.info("events"));
    return new Array<number>(routes).fill(base + last);
  }

  route(route: number): RouteLog {
    return reassemblingLog(this.#logOf(route), this.#parts);
  }

  queue(group: string, routes: number): Queue {
    const { names } = this.#streams;
    // A filter equal to the stream's subject counts as none, and a purge makes such a consumer forget what is unacked.
    const filter = routes === 1 ? names.routeFilter(SHARED_ROUTE) : names.subject("events", "*.>");
    return reassemblingQueue(durableQueue(this.#view(filter), names.consumer(group), routes), this.#parts, group);
  }

  source(group: string, subject: string, ordered: boolean): Promise<ExternalSource> {
    return findSource(this.#streams.session, subject, this.#streams.names.consumer(group), ordered);
  }

  checkReaders(): Promise<void> {
    return this.#streams.session.checkSubscriptions();
  }

  deadLetters(group: string): DeadLetterTable {
    return new NatsDeadLetters(this.#streams, this.#parts, this.#reserve, group);
  }

  async countDelayed(group: string): Promise<number> {
    const subjects = subjectsOf(this.#streams.names, await this.#delayed());
    return total(subjects.filter(({ to }) => to === group));
  }

  dropDelayed(group: string): Promise<void> {
    return dropDelayed(this.#streams, group);
  }

  counts(): Promise<Counts> {
    return readCounts(this.#streams);
  }

  trim(policy: TrimPolicy): Promise<void> {
    return trimEvents(this.#streams, policy);
  }

  forwardDelayed(assignment: Assignment): Promise<void> {
    const forwarder = new Forwarder(this.#streams, this.stateStore.clock, this.#settings.report);
    return taskGroup(assignment, (controller) => [
      forwarder.run(controller),
      this.#reserve.maintain(controller.draining),
    ]);
  }

  deleteNamespace(): Promise<void> {
    return deleteStreams(this.#streams);
  }

  async close(): Promise<void> {
    this.#closed.abort();
    await this.#streams.session.close();
    this.#streams.writer.close();
  }

  async #prepare(): Promise<void> {
    await this.#streams.session.whileElecting(async () => {
      await this.#streams.ensure();
      await this.stateStore.setClock();
    });
    void this.stateStore.clock.keep(() => this.stateStore.setClock(), CLOCK_CHECK_INTERVAL, this.#closed.signal);
  }

  async #brokerTime(): Promise<number> {
    await this.stateStore.setClock();
    return this.stateStore.now();
  }

  #messageOf({ type, body, partition, to, delay, due, note, token }: Outgoing): Message {
    return {
      subject: this.#streams.names.event(delay === undefined ? "events" : "delayed", routeOf(partition), to, type),
      body,
      headers: headersOf({ [Header.messageId]: token, [Header.delay]: delay, [Header.due]: due, [Header.note]: note }),
    };
  }

  /** Sixteen readers open at once, and can share one look at the stream. */
  readonly #bounds = singleFlight(async (): Promise<Bounds> => boundsOf(await this.#streams.info("events")));

  /** So can the groups of one `stats` call. */
  readonly #delayed = singleFlight(() => this.#streams.info("delayed", ">"));

  #view(filter: string): StreamView {
    const { session, names } = this.#streams;
    return {
      session,
      stream: names.stream("events"),
      filter,
      bounds: this.#bounds,
      entry: (message, stamp, base) => new NatsEntry(message, stamp, base, names.addressOf(message.subject)),
    };
  }
}
