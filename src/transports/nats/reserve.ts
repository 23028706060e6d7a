import { LanebusError } from "../../errors.ts";
import { ignore, singleFlight } from "../../support/async.ts";
import { idlyAfter, sleep } from "../../support/time.ts";
import type { Outgoing } from "../../transport/port.ts";
import type { Names } from "./names.ts";
import type { Streams } from "./streams.ts";
import type { Message, Writer } from "./writer.ts";

/** Room for the records to grow in. A namespace that holds less than this keeps no reserve. */
const SPARE_BYTES = 256 * 1024;
const CHECK_INTERVAL = 5000;
const CHECK_INTERVAL_WHILE_SHUT = 1000;
/** Only a write can tell whether others have made room, and a refused one fills the server for a moment. */
const RETRY_INTERVAL = 30_000;
const GROWING = ["events", "delayed", "dead"] as const;
/** A `max_msg_size` that no event fits. Unlike the other limits, it never makes the server delete anything. */
const SHUT = 1;
const OPEN = -1;

/**
 * Keeps room for leases and checkpoints on a server or account that runs out of storage. NATS judges each write by what
 * all streams hold together, and `max_bytes` sets nothing aside. So the room is held by padding in the state stream.
 * Before that is deleted, the other streams are shut, or publishers would take its place.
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

  /** The keeper's chore. */
  async tendOften(stop: AbortSignal): Promise<void> {
    while (!stop.aborted) {
      await this.#tend().catch(ignore);
      await sleep(this.#isShut ? CHECK_INTERVAL_WHILE_SHUT : CHECK_INTERVAL, stop, idlyAfter);
    }
  }

  /** A burst could fill the server before the keeper looks. */
  appended(batch: readonly Outgoing[]): void {
    if (this.#appended >= SPARE_BYTES) return;
    for (const { body } of batch) this.#appended += body.length;
    if (this.#appended >= SPARE_BYTES) this.#tend().catch(ignore);
  }

  /** For when a record was refused for lack of room. */
  readonly spend: () => Promise<void> = singleFlight(async () => {
    const pieces = await this.#storedPieces();
    // Less than the whole may never have fitted, and then the streams would never open again.
    if (pieces.length >= this.#sizes.length && !(await this.#look()).isReplicated) await this.#limitMessages(SHUT);
    await this.#remove(pieces);
  });

  readonly #tend = singleFlight(async (): Promise<void> => {
    const { bytes, isShut, isReplicated } = await this.#look();
    this.#isShut = isShut;
    if (!isShut && (isReplicated || bytes < SPARE_BYTES || (await this.#isWhole()))) return;
    if (bytes >= this.#refused.bytes && performance.now() < this.#refused.until) return;
    if (!(await this.#lay(isShut))) this.#refused = { bytes, until: performance.now() + RETRY_INTERVAL };
    else if (isShut) await this.#limitMessages(OPEN);
  });

  /** Replicas learn of a new limit at different times, and can then disagree on what is stored. */
  async #look(): Promise<{ bytes: number; isShut: boolean; isReplicated: boolean }> {
    const infos = await Promise.all(GROWING.map((kind) => this.#streams.info(kind)));
    return {
      bytes: infos.reduce((sum, { state }) => sum + state.bytes, 0),
      isShut: infos.some(({ config }) => config.max_msg_size === SHUT),
      isReplicated: infos.some(({ config }) => config.num_replicas > 1),
    };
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
    // Another bus may have deleted the first pieces before the last was stored.
    if (!receipts.some((receipt) => receipt instanceof LanebusError) && (await this.#isWhole())) return true;
    await this.#remove(await this.#storedPieces());
    return false;
  }

  async #isWhole(): Promise<boolean> {
    return (await this.#storedPieces()).length >= this.#sizes.length;
  }

  async #storedPieces(): Promise<string[]> {
    return Object.keys((await this.#streams.info("state", this.#subjectOf("*"))).state.subjects ?? {});
  }

  async #remove(subjects: readonly string[]): Promise<void> {
    for (const subject of subjects) {
      const stored = await this.#streams.get("state", { last_by_subj: subject });
      if (stored) await this.#streams.delete("state", stored.seq);
    }
  }

  async #limitMessages(max_msg_size: number): Promise<void> {
    await Promise.all(GROWING.map((kind) => this.#streams.update(kind, { max_msg_size })));
  }
}
