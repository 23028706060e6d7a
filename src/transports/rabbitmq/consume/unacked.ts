import { LanebusError } from "../../../errors.ts";
import { ignore } from "../../../support/async.ts";

/** Each group gets this part of the limit, so that four fit beside a tail or a reading of dead letters. */
const GROUP_SHARE = 1 / 5;
/** The rest is for records and notices. */
const USABLE = 0.95;
const LEAST_PREFETCH = 2;

/** Keeps a connection within its namespace's `maxUnacked`, for a broker that closes one which holds more. */
export class UnackedBudget {
  readonly #limit: () => number | undefined;
  #reserved = 0;

  constructor(limit: () => number | undefined) {
    this.#limit = limit;
  }

  get isLimited(): boolean {
    return this.#limit() !== undefined;
  }

  /** The most for each of a group's queues. Every instance works out the same, or returns would be reordered. */
  prefetchFor(queues: number): number {
    return Math.floor(((this.#limit() ?? Infinity) * GROUP_SHARE) / queues);
  }

  /** Gives the way to free the group's share. */
  reserveGroup(group: string, queues: number): () => void {
    if (this.prefetchFor(queues) >= LEAST_PREFETCH)
      return this.reserve(`Group "${group}"`, this.prefetchFor(1), "Spread the groups over several buses.");
    const message = `maxUnacked: ${this.#limit()} is too little for the ${queues} queues of group "${group}". Use a new namespace, with fewer partitions.`;
    throw new LanebusError("BROKER_REFUSED", message);
  }

  reserve(what: string, count: number, remedy: string): () => void {
    const limit = this.#limit();
    if (limit === undefined) return ignore;
    const room = Math.floor(limit * USABLE) - this.#reserved;
    if (count > room) {
      const message = `${what} needs room for ${count} unacked messages, but maxUnacked: ${limit} leaves this bus ${room}. ${remedy}`;
      throw new LanebusError("BROKER_REFUSED", message);
    }
    this.#reserved += count;
    return () => {
      this.#reserved -= count;
    };
  }
}
