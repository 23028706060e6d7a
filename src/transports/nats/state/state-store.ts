import type { PubAck } from "@nats-io/jetstream";
import { BrokerClock } from "../../../kit/broker-clock.ts";
import type { ChangeNotifier, StateStore, StoredRecord } from "../../../port/driver.ts";
import { LEASE_TIME } from "../../../port/transport.ts";
import { ApiCode, tolerate } from "../client/errors.ts";
import { oncePerRevision, restoringRecord } from "../compat.ts";
import { headersOf } from "../publish/writer.ts";
import { Header } from "../storage/names.ts";
import type { Reserve } from "../storage/reserve.ts";
import type { Streams } from "../storage/streams.ts";

const CLOCK_KEY = "clock";

/** Each record is the one message on its subject, and its revision is that message's sequence. */
export class NatsStateStore implements StateStore, ChangeNotifier {
  readonly leaseTime: number = LEASE_TIME;
  readonly clock: BrokerClock = new BrokerClock();
  readonly #streams: Streams;
  readonly #reserve: Reserve;

  constructor(streams: Streams, reserve: Reserve) {
    this.#streams = streams;
    this.#reserve = reserve;
  }

  now(): number {
    return this.clock.now();
  }

  /** Before 2.10, the only way to ask a server the time is to have it stamp a message. */
  async setClock(): Promise<void> {
    const subject = this.#subject(CLOCK_KEY);
    const sentAt = performance.now();
    await this.#reserve.protect(() => this.#streams.writer.writeOne({ subject, body: "", headers: undefined }));
    const stamped = await this.#streams.get("state", { last_by_subj: subject });
    // The stamp is a little old by now, so this clock errs late, and nothing falls due or expires early.
    if (stamped) this.clock.observe(stamped.time.getTime(), sentAt);
  }

  async get(key: string): Promise<StoredRecord | undefined> {
    const message = await this.#streams.get("state", { last_by_subj: this.#subject(key) });
    return message && { value: message.string(), revision: message.seq };
  }

  async put(key: string, value: string, expected: StoredRecord | undefined): Promise<number | undefined> {
    const revision = expected?.revision ?? 0;
    const send = restoringRecord((...write) => this.#send(key, ...write), expected?.value);
    const write = (id?: string): Promise<PubAck | undefined> => this.#reserve.protect(() => send(value, revision, id));
    return (await oncePerRevision(this.#streams.session, key, revision, write, () => this.get(key)))?.seq;
  }

  async remove(key: string): Promise<void> {
    const stored = await this.get(key);
    if (stored) await this.#streams.delete("state", stored.revision);
  }

  signal(key: string): void {
    this.#streams.session.send(this.#streams.names.subject("signal", key));
  }

  listen(key: string, listener: () => void): () => void {
    const { nc } = this.#streams.session;
    if (nc.isClosed() || nc.isDraining()) return () => {};
    const subscription = nc.subscribe(this.#streams.names.subject("signal", key), { callback: () => listener() });
    return () => subscription.unsubscribe();
  }

  /** Undefined if the record is not at this revision. */
  #send(key: string, body: string, revision: number, id?: string): Promise<PubAck | undefined> {
    const headers = headersOf({ [Header.expectedRevision]: revision, [Header.messageId]: id });
    const conflict = tolerate(ApiCode.wrongLastSequence, ApiCode.wrongLastSequenceInFlight);
    return this.#streams.writer.writeOne({ subject: this.#subject(key), body, headers }).catch(conflict);
  }

  #subject(key: string): string {
    return this.#streams.names.subject("state", key);
  }
}
