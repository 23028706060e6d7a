/** What is left to do on a route: the `pending` entries, and everything past `position`. */
export interface ProgressRecord {
  position: number;
  /** Ascending, and all below `position`. */
  pending: number[];
  /** Failed attempts, by position. */
  attempts: Record<number, number>;
}

export function startingAt(position: number): ProgressRecord {
  return { position, pending: [], attempts: {} };
}

/** Everything up to here is settled. */
export function floorOf({ position, pending }: ProgressRecord): number {
  return pending[0] === undefined ? position : pending[0] - 1;
}

/** Which entries of a route are settled. They are read in order, but settled in any. */
export class Progress {
  /** The last position read. */
  position: number;
  /** In ascending order, which is the order of insertion. */
  readonly #unsettled: Set<number>;
  readonly #attempts: Map<number, number>;
  #highestAck: number;

  constructor({ position, pending, attempts }: ProgressRecord) {
    this.position = position;
    this.#unsettled = new Set(pending);
    this.#attempts = new Map(Object.entries(attempts).map(([at, count]) => [Number(at), count]));
    this.#highestAck = position;
  }

  read(position: number, wanted: boolean): void {
    this.position = position;
    if (wanted) this.#unsettled.add(position);
  }

  ack(position: number): void {
    this.#unsettled.delete(position);
    if (this.#attempts.size > 0) this.#attempts.delete(position);
    if (position > this.#highestAck) this.#highestAck = position;
  }

  attemptsAt(position: number): number {
    return this.#attempts.size === 0 ? 0 : (this.#attempts.get(position) ?? 0);
  }

  /** The highest position with a failed attempt, or 0. */
  lastFailed(): number {
    let last = 0;
    for (const position of this.#attempts.keys()) last = Math.max(last, position);
    return last;
  }

  setAttempts(position: number, attempts: number): void {
    this.#attempts.set(position, attempts);
  }

  snapshot(): ProgressRecord {
    const snapshot: ProgressRecord = {
      position: this.position,
      pending: [],
      attempts: Object.fromEntries(this.#attempts),
    };
    const listedThrough = Math.max(this.#highestAck, this.lastFailed());
    for (const position of this.#unsettled) {
      if (position > listedThrough) {
        // Nothing from here on is acked or has failed, so it can be read again in one sweep and need not be listed.
        snapshot.position = position - 1;
        break;
      }
      snapshot.pending.push(position);
    }
    return snapshot;
  }
}
