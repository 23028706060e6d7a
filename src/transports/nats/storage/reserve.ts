import type { StreamInfo } from "@nats-io/jetstream";
import { LanebusError } from "../../../errors.ts";
import type { Outgoing } from "../../../port/transport.ts";
import { ignore, singleFlight } from "../../../support/async.ts";
import { afterUnref, sleep } from "../../../support/time.ts";
import { isOutOfStorage } from "../client/errors.ts";
import type { Message, Writer } from "../publish/writer.ts";
import type { Names } from "./names.ts";
import type { Streams } from "./streams.ts";

/** FetchLimit for the records to grow in. A namespace that holds less than this keeps no reserve. */
const SPARE_BYTES = 256 * 1024;
const CHECK_INTERVAL = 5000;
const CHECK_INTERVAL_WHILE_SHUT = 1000;
/** Only a write can tell whether others have made room, and a refused one fills the server for a moment. */
const RETRY_INTERVAL = 30_000;
/** A `max_msg_size` that no event fits. Unlike the other limits, it never makes the server delete anything. */
const SHUT = 1;
const NO_LIMIT = -1;
/** Ends the description of a shut stream that had a limit of its own. */
const FORMER_LIMIT = / ?\[max_msg_size was (\d+)\]$/;

function isShut({ config }: StreamInfo): boolean {
  return config.max_msg_size === SHUT;
}

function piecesIn({ state }: StreamInfo): string[] {
  return Object.keys(state.subjects ?? {});
}

interface Look {
  readonly events: StreamInfo;
  readonly delayed: StreamInfo;
  /** Of all but the state stream. */
  readonly bytes: number;
  readonly isWhole: boolean;
  readonly mayKeepReserve: boolean;
}

/**
 * Keeps room for leases and checkpoints on a server or account that runs out of storage. NATS judges each write by what
 * all streams hold together, and `max_bytes` sets nothing aside. So the room is held by padding in the state stream.
 * Before that is deleted, the streams that take publishes are shut, or those would take its place. The dead letters'
 * stream stays open, since an event that cannot be buried would keep retention from ever making room.
 */
export class Reserve {
  readonly #streams: Streams;
  readonly #writer: Writer;
  readonly #subjectOf: (piece: number | "*") => string;
  readonly #sizes: readonly number[];
  #appended = 0;
  #isShut = false;
  #refused = { bytes: 0, until: 0 };

  constructor(names: Names, streams: Streams, writer: Writer, maxPayload: number) {
    this.#streams = streams;
    this.#writer = writer;
    this.#subjectOf = (piece) => names.subject("state", `reserve.${piece}`);
    // A server takes one more message as long as it is within its limit. So it can be over by the largest, and only an
    // empty piece at the end shows that the others fit.
    const size = Math.min(maxPayload, SPARE_BYTES);
    this.#sizes = [...new Array<number>(Math.ceil((maxPayload + SPARE_BYTES) / size)).fill(size), 0];
  }

  /** The leader's chore. */
  async tendOften(stop: AbortSignal): Promise<void> {
    while (!stop.aborted) {
      await this.#tend().catch(ignore);
      await sleep(this.#isShut ? CHECK_INTERVAL_WHILE_SHUT : CHECK_INTERVAL, stop, afterUnref);
    }
  }

  /** A burst could fill the server before the leader looks. */
  appended(batch: readonly Outgoing[]): void {
    if (this.#appended >= SPARE_BYTES) return;
    for (const { body } of batch) this.#appended += body.length;
    if (this.#appended >= SPARE_BYTES) this.#tend().catch(ignore);
  }

  /** For the writes that the reserve is kept for. One that is refused for lack of storage is tried once more. */
  async drawnOnBy<T>(write: () => Promise<T>): Promise<T> {
    try {
      return await write();
    } catch (error) {
      if (!isOutOfStorage(error)) throw error;
      await this.#spend().catch(ignore);
      return write();
    }
  }

  readonly #spend = singleFlight(async (): Promise<void> => {
    const { isWhole, mayKeepReserve } = await this.#look();
    // Less than the whole may never have fitted, and then the streams would never open again.
    if (isWhole && mayKeepReserve) await Promise.all([this.#setShut("events", true), this.#setShut("delayed", true)]);
    await this.#removePadding();
  });

  readonly #tend = singleFlight(async (): Promise<void> => {
    const { events, delayed, bytes, isWhole, mayKeepReserve } = await this.#look();
    this.#isShut = isShut(events) || isShut(delayed);
    if (!this.#isShut) {
      if (mayKeepReserve && bytes >= SPARE_BYTES && !isWhole) await this.#layUnlessLatelyRefused(bytes, false);
    } else if (!mayKeepReserve || (await this.#layUnlessLatelyRefused(bytes, true))) {
      await Promise.all([this.#setShut("events", false), this.#setShut("delayed", false)]);
    } else {
      // Retention cannot free what delayed events hold until they have been forwarded.
      const isStuck = events.state.bytes < SPARE_BYTES && delayed.state.bytes >= SPARE_BYTES;
      await this.#setShut("delayed", true);
      await this.#setShut("events", !isStuck);
    }
  });

  async #look(): Promise<Look> {
    const streams = this.#streams;
    const [events, delayed, dead, state] = await Promise.all([
      streams.info("events"),
      streams.info("delayed"),
      streams.info("dead"),
      streams.info("state", this.#subjectOf("*")),
    ]);
    // Replicas learn of a new limit at different times, and can then disagree on what is stored.
    const isReplicated = [events, delayed].some(({ config }) => config.num_replicas > 1);
    return {
      events,
      delayed,
      bytes: events.state.bytes + delayed.state.bytes + dead.state.bytes,
      isWhole: piecesIn(state).length >= this.#sizes.length,
      // At its `max_bytes`, the state stream would delete records to make room for the padding.
      mayKeepReserve: !isReplicated && state.config.max_bytes <= 0,
    };
  }

  async #layUnlessLatelyRefused(bytes: number, toSpare: boolean): Promise<boolean> {
    if (bytes >= this.#refused.bytes && performance.now() < this.#refused.until) return false;
    if (await this.#lay(toSpare)) return true;
    this.#refused = { bytes, until: performance.now() + RETRY_INTERVAL };
    return false;
  }

  /** Streams that opened with no room `toSpare` would be shut again at once. */
  async #lay(toSpare: boolean): Promise<boolean> {
    const padding = new Uint8Array(SPARE_BYTES);
    const pieceOf = (size: number, piece: number): Message => ({
      subject: this.#subjectOf(piece),
      body: padding.subarray(0, size),
      headers: undefined,
    });
    const pieces = this.#sizes.map(pieceOf);
    // The empty piece replaces this one.
    if (toSpare) pieces.splice(-1, 0, pieceOf(this.#sizes[0] as number, pieces.length - 1));
    const receipts = await this.#writer.write(pieces);
    const fits = !receipts.some((receipt) => receipt instanceof LanebusError);
    // Another bus may have deleted the first pieces before the last was stored.
    if (fits && (await this.#look()).isWhole) return true;
    await this.#removePadding();
    return false;
  }

  async #removePadding(): Promise<void> {
    for (const subject of piecesIn(await this.#streams.info("state", this.#subjectOf("*")))) {
      const stored = await this.#streams.get("state", { last_by_subj: subject });
      if (stored) await this.#streams.delete("state", stored.seq);
    }
  }

  /** A limit of the user's own is noted in the same update, so that any bus can put it back. */
  async #setShut(kind: "events" | "delayed", shut: boolean): Promise<void> {
    const info = await this.#streams.info(kind);
    if (isShut(info) === shut) return;
    const { max_msg_size: limit, description = "" } = info.config;
    const note = shut && limit > 0 ? ` [max_msg_size was ${limit}]` : "";
    await this.#streams.update(kind, {
      max_msg_size: shut ? SHUT : Number(FORMER_LIMIT.exec(description)?.[1] ?? NO_LIMIT),
      description: description.replace(FORMER_LIMIT, "") + note,
    });
  }
}
