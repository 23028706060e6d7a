import type { StreamInfo } from "@nats-io/jetstream";
import { LanebusError } from "../../../errors.ts";
import type { Outgoing } from "../../../port/transport.ts";
import { ignore, singleFlight } from "../../../support/async.ts";
import { afterUnref, sleep } from "../../../support/time.ts";
import { isOutOfStorage } from "../client/errors.ts";
import type { Message } from "../publish/writer.ts";
import type { Streams } from "./streams.ts";

/** Space for the records to grow in. A namespace that holds less than this keeps no reserve. */
const SPARE_BYTES = 256 * 1024;
const CHECK_INTERVAL = 5000;
const CHECK_INTERVAL_WHILE_BLOCKED = 1000;
/** Only a write can tell whether others have made room, and a refused one fills the server for a moment. */
const RETRY_INTERVAL = 30_000;
/** A `max_msg_size` that no event fits. Unlike the other limits, it never makes the server delete anything. */
const BLOCKED = 1;
const NO_LIMIT = -1;
/** Ends the description of a blocked stream that had a limit of its own. */
const FORMER_LIMIT = / ?\[max_msg_size was (\d+)\]$/;

function isBlocked({ config }: StreamInfo): boolean {
  return config.max_msg_size === BLOCKED;
}

function chunksIn({ state }: StreamInfo): string[] {
  return Object.keys(state.subjects ?? {});
}

interface Usage {
  readonly events: StreamInfo;
  readonly delayed: StreamInfo;
  /** Of all but the state stream. */
  readonly bytes: number;
  readonly isPadded: boolean;
  readonly mayKeepReserve: boolean;
}

/**
 * Keeps room for leases and checkpoints on a server or account that runs out of storage. NATS judges each write by what
 * all streams hold together, and `max_bytes` sets nothing aside. So the room is held by padding in the state stream.
 * Before that is deleted, the streams that take publishes are blocked, or those would take its place. The dead letters'
 * stream stays open, since an event that cannot be dead-lettered would keep retention from ever making room.
 */
export class Reserve {
  readonly #streams: Streams;
  readonly #subjectOf: (chunk: number | "*") => string;
  readonly #sizes: readonly number[];
  #appended = 0;
  #isBlocked = false;
  #refused = { bytes: 0, until: 0 };

  constructor(streams: Streams) {
    const { maxPayload } = streams.session;
    this.#streams = streams;
    this.#subjectOf = (chunk) => streams.names.subject("state", `reserve.${chunk}`);
    // A server takes one more message as long as it is within its limit. So it can be over by the largest, and only an
    // empty chunk at the end shows that the others fit.
    const size = Math.min(maxPayload, SPARE_BYTES);
    this.#sizes = [...new Array<number>(Math.ceil((maxPayload + SPARE_BYTES) / size)).fill(size), 0];
  }

  /** The leader runs this. */
  async maintain(stop: AbortSignal): Promise<void> {
    while (!stop.aborted) {
      await this.#check().catch(ignore);
      await sleep(this.#isBlocked ? CHECK_INTERVAL_WHILE_BLOCKED : CHECK_INTERVAL, stop, afterUnref);
    }
  }

  /** A burst could fill the server before the leader checks. */
  appended(batch: readonly Outgoing[]): void {
    if (this.#appended >= SPARE_BYTES) return;
    for (const { body } of batch) this.#appended += body.length;
    if (this.#appended >= SPARE_BYTES) this.#check().catch(ignore);
  }

  /** For the writes that the reserve is kept for. One that is refused for lack of storage is tried once more. */
  async protect<T>(write: () => Promise<T>): Promise<T> {
    try {
      return await write();
    } catch (error) {
      if (!isOutOfStorage(error)) throw error;
      await this.#release().catch(ignore);
      return write();
    }
  }

  readonly #release = singleFlight(async (): Promise<void> => {
    const { isPadded, mayKeepReserve } = await this.#readUsage();
    // Partial padding may never have fitted, and then the streams would never open again.
    if (isPadded && mayKeepReserve)
      await Promise.all([this.#setBlocked("events", true), this.#setBlocked("delayed", true)]);
    await this.#removePadding();
  });

  readonly #check = singleFlight(async (): Promise<void> => {
    const { events, delayed, bytes, isPadded, mayKeepReserve } = await this.#readUsage();
    this.#isBlocked = isBlocked(events) || isBlocked(delayed);
    if (!this.#isBlocked) {
      if (mayKeepReserve && bytes >= SPARE_BYTES && !isPadded) await this.#padWithBackoff(bytes, false);
    } else if (!mayKeepReserve || (await this.#padWithBackoff(bytes, true))) {
      await Promise.all([this.#setBlocked("events", false), this.#setBlocked("delayed", false)]);
    } else {
      // Retention cannot free what delayed events hold until they have been forwarded.
      const isStuck = events.state.bytes < SPARE_BYTES && delayed.state.bytes >= SPARE_BYTES;
      await this.#setBlocked("delayed", true);
      await this.#setBlocked("events", !isStuck);
    }
  });

  async #readUsage(): Promise<Usage> {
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
      isPadded: chunksIn(state).length >= this.#sizes.length,
      // At its `max_bytes`, the state stream would delete records to make room for the padding.
      mayKeepReserve: !isReplicated && state.config.max_bytes <= 0,
    };
  }

  async #padWithBackoff(bytes: number, toSpare: boolean): Promise<boolean> {
    if (bytes >= this.#refused.bytes && performance.now() < this.#refused.until) return false;
    if (await this.#pad(toSpare)) return true;
    this.#refused = { bytes, until: performance.now() + RETRY_INTERVAL };
    return false;
  }

  /** Streams that opened with no room `toSpare` would be blocked again at once. */
  async #pad(toSpare: boolean): Promise<boolean> {
    const padding = new Uint8Array(SPARE_BYTES);
    const chunkOf = (size: number, chunk: number): Message => ({
      subject: this.#subjectOf(chunk),
      body: padding.subarray(0, size),
      headers: undefined,
    });
    const chunks = this.#sizes.map(chunkOf);
    // The empty chunk replaces this one.
    if (toSpare) chunks.splice(-1, 0, chunkOf(this.#sizes[0] as number, chunks.length - 1));
    const results = await this.#streams.writer.write(chunks);
    const fits = !results.some((result) => result instanceof LanebusError);
    // Another bus may have deleted the first chunks before the last was stored.
    if (fits && (await this.#readUsage()).isPadded) return true;
    await this.#removePadding();
    return false;
  }

  async #removePadding(): Promise<void> {
    for (const subject of chunksIn(await this.#streams.info("state", this.#subjectOf("*")))) {
      const stored = await this.#streams.get("state", { last_by_subj: subject });
      if (stored) await this.#streams.delete("state", stored.seq);
    }
  }

  /** A limit of the user's own is noted in the same update, so that any bus can put it back. */
  async #setBlocked(kind: "events" | "delayed", blocked: boolean): Promise<void> {
    const info = await this.#streams.info(kind);
    if (isBlocked(info) === blocked) return;
    const { max_msg_size: limit, description = "" } = info.config;
    const note = blocked && limit > 0 ? ` [max_msg_size was ${limit}]` : "";
    await this.#streams.update(kind, {
      max_msg_size: blocked ? BLOCKED : Number(FORMER_LIMIT.exec(description)?.[1] ?? NO_LIMIT),
      description: description.replace(FORMER_LIMIT, "") + note,
    });
  }
}
