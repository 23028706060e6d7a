import type { ErrorCode, LanebusError } from "../errors.ts";
import type { OutboxRow, ReadExclusion } from "../port/store.ts";
import type { Forwarded } from "./forward.ts";

const FAULTS_OF_THE_EVENT: readonly ErrorCode[] = ["EVENT_TOO_LARGE", "INVALID_NAME", "UNKNOWN_GROUP", "UNSUPPORTED"];

/** Tells a row that the broker will never take from a broker that takes nothing just now. */
export class OutboxErrorPolicy {
  /** For each row refused at the front: whether the broker has taken another since it was first refused. */
  #suspects = new Map<string, boolean>();
  /** The rows that failed at the front, and are to be tried again. */
  #stuck: OutboxRow[] = [];
  #through: string | undefined;

  /** Rows that fail can fill whole reads, so after a round of those the next looks behind them. */
  get skip(): ReadExclusion {
    return { stuck: this.#stuck, through: this.#through };
  }

  /** The next read starts at the front. */
  rewind(): void {
    this.#through = undefined;
  }

  isSuspect({ id }: OutboxRow): boolean {
    return this.#suspects.has(id) || (this.#through !== undefined && this.#suspects.size > 0);
  }

  /** Call once for each round. */
  hopeless({ sent, failed }: Forwarded): [OutboxRow, LanebusError][] {
    const found: [OutboxRow, LanebusError][] = [];
    const suspects = new Map<string, boolean>();
    const stuck: OutboxRow[] = [];
    for (const [row, error] of failed) {
      const refused = error.code === "BROKER_REFUSED";
      const overtaken = this.#suspects.get(row.id);
      if (FAULTS_OF_THE_EVENT.includes(error.code) || (refused && overtaken)) {
        found.push([row, error]);
        continue;
      }
      stuck.push(row);
      // What was sent in the round of the first refusal may have gone before the broker closed its doors.
      if (refused) suspects.set(row.id, overtaken !== undefined && sent.length > 0);
    }
    const atFront = this.#through === undefined;
    if (atFront) [this.#suspects, this.#stuck] = [suspects, stuck];
    else if (sent.length > 0) for (const id of this.#suspects.keys()) this.#suspects.set(id, true);
    this.#through = stuck.length > sent.length && (atFront || sent.length === 0) ? stuck.at(-1)?.id : undefined;
    return found;
  }
}
