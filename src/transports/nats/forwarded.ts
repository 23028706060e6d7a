import { type Ledger, readRecord } from "../../transport/log/ledger.ts";
import { aCount, aNumber, objectWith } from "../../transport/log/shapes.ts";
import type { Stamp } from "./entry.ts";
import type { Names } from "./names.ts";
import type { Session } from "./session.ts";

const KEY = "forwarded";

/**
 * Of the delayed messages up to the one with this sequence and time, all that are due before `dueBefore` have been
 * forwarded. Acks get lost, and a server that was killed can bring back messages that it had removed.
 */
export interface Forwarded {
  readonly sequence: number;
  readonly time: number;
  readonly dueBefore: number;
}

/** The time tells a message from one with its sequence in a stream that was made anew. */
export function isForwarded(record: Forwarded | undefined, { sequence, time }: Stamp, due: number): boolean {
  return record !== undefined && sequence <= record.sequence && time <= record.time && due < record.dueBefore;
}

export function readForwarded(ledger: Ledger): Promise<Forwarded | undefined> {
  const shape = objectWith<Forwarded>({ sequence: aCount, time: aNumber, dueBefore: aNumber });
  return readRecord(ledger, KEY, { shape, dispensable: true });
}

/** Every such record stays true, so it needs no revision, and no confirmation. */
export function storeForwarded(session: Session, names: Names, record: Forwarded): void {
  session.tell(names.subject("state", KEY), JSON.stringify(record));
}
