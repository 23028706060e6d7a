import type { ErrorCode, LanebusError } from "../errors.ts";
import type { OutboxRow } from "../port/store.ts";
import type { Forwarded } from "./forward.ts";

const FAULTS_OF_THE_EVENT: readonly ErrorCode[] = ["EVENT_TOO_LARGE", "INVALID_NAME", "UNKNOWN_GROUP", "UNSUPPORTED"];

/** Tells a row that the broker will never take from a broker that takes nothing just now. */
export class OutboxErrorPolicy {
  /** For each row that was refused: whether the broker has taken another since it was first refused. */
  #suspects = new Map<string, boolean>();
  #stuck: OutboxRow[] = [];

  /** The rows that failed in the last round, and are to be tried again. */
  get stuck(): readonly OutboxRow[] {
    return this.#stuck;
  }

  /** Keys behind the front take turns, so a round may not know which of them the broker refuses. */
  isSuspect({ id }: OutboxRow, isBehind: boolean): boolean {
    return isBehind ? this.#suspects.size > 0 : this.#suspects.has(id);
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
    [this.#suspects, this.#stuck] = [suspects, stuck];
    return found;
  }
}
