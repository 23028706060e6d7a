import type { PubAck } from "@nats-io/jetstream";
import { BrokerClock } from "../../../kit/broker-clock.ts";
import type { ChangeNotifier, StateStore, StoredRecord } from "../../../port/driver.ts";
import { LEASE_TIME } from "../../../port/transport.ts";
import { ignore } from "../../../support/async.ts";
import { ApiCode, hasApiCode, tolerate } from "../client/errors.ts";
import type { Session } from "../client/session.ts";
import { headersOf, type Writer } from "../publish/writer.ts";
import { Header, type Names } from "../storage/names.ts";
import type { Reserve } from "../storage/reserve.ts";
import type { Streams } from "../storage/streams.ts";

const CLOCK_KEY = "clock";
/**
 * Before 2.9.21 a cluster checks the revision only before it replicates, so two writes in flight can both pass. It drops
 * duplicates afterwards, so on those servers all writes over one revision share an id, and only the first is stored.
 */
const WITH_RACY_REVISIONS = /^2\.9\.(1?\d|20)\b/;

/** Each record is the one message on its subject, and its revision is that message's sequence. */
export class NatsStateStore implements StateStore, ChangeNotifier {
  readonly leaseTime: number = LEASE_TIME;
  readonly clock: BrokerClock = new BrokerClock();
  readonly #session: Session;
  readonly #names: Names;
  readonly #streams: Streams;
  readonly #writer: Writer;
  readonly #reserve: Reserve;

  constructor(session: Session, names: Names, streams: Streams, writer: Writer, reserve: Reserve) {
    this.#session = session;
    this.#names = names;
    this.#streams = streams;
    this.#writer = writer;
    this.#reserve = reserve;
  }

  now(): number {
    return this.clock.now();
  }

  /** Before 2.10, the only way to ask a server the time is to have it stamp a message. */
  async setClock(): Promise<void> {
    const subject = this.#subject(CLOCK_KEY);
    const sentAt = performance.now();
    await this.#reserve.drawnOnBy(() => this.#writer.writeOne({ subject, body: "", headers: undefined }));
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
    const needsId = WITH_RACY_REVISIONS.test(this.#session.nc.info?.version ?? "");
    for (let over = String(revision); ; ) {
      const ack = await this.#write(key, value, expected, needsId ? `${key}@${over}` : undefined);
      if (!ack?.duplicate) return ack?.seq;
      if (revision > 0 || (await this.get(key))) return undefined;
      // The record was created under this id and has been removed since. Whoever creates it anew sees the same sequence.
      over = `0.${ack.seq}`;
    }
  }

  async remove(key: string): Promise<void> {
    const stored = await this.get(key);
    if (stored) await this.#streams.delete("state", stored.revision);
  }

  signal(key: string): void {
    this.#session.tell(this.#names.subject("signal", key));
  }

  listen(key: string, listener: () => void): () => void {
    const { nc } = this.#session;
    if (nc.isClosed() || nc.isDraining()) return () => {};
    const subscription = nc.subscribe(this.#names.subject("signal", key), { callback: () => listener() });
    return () => subscription.unsubscribe();
  }

  /** Server 2.9 judges an account's limit only once a write has replaced the record, and then removes that too. */
  #write(key: string, value: string, expected: StoredRecord | undefined, id?: string): Promise<PubAck | undefined> {
    let current = expected?.revision ?? 0;
    let mayBeGone = false;
    return this.#reserve.drawnOnBy(async () => {
      try {
        return (
          (await this.#send(key, value, current, id)) ?? (mayBeGone ? await this.#send(key, value, 0, id) : undefined)
        );
      } catch (error) {
        mayBeGone = hasApiCode(error, ApiCode.accountResourcesExceeded);
        if (mayBeGone && expected) current = (await this.#send(key, expected.value, 0).catch(ignore))?.seq ?? current;
        throw error;
      }
    });
  }

  /** Undefined if the record is not at this revision. */
  #send(key: string, body: string, revision: number, id?: string): Promise<PubAck | undefined> {
    const headers = headersOf({ [Header.expectedRevision]: revision, [Header.messageId]: id });
    const conflict = tolerate(ApiCode.wrongLastSequence, ApiCode.wrongLastSequenceInFlight);
    return this.#writer.writeOne({ subject: this.#subject(key), body, headers }).catch(conflict);
  }

  #subject(key: string): string {
    return this.#names.subject("state", key);
  }
}
