import type { StateStore } from "../../port/driver.ts";
import { Condition, ignore } from "../../support/async.ts";
import { afterUnref, type Cancel } from "../../support/time.ts";

const BEATS_PER_LEASE = 4;
/** A member gives up its lease this far in, well before any other may take it. */
const SAFE_SHARE_OF_LEASE = 5 / 6;
/** A heartbeat should have renewed the lease by this far in. */
const OVERDUE_SHARE_OF_LEASE = 1 / 3;
/** A timer can fire a little early, and must not find its own beat still ahead. */
const LEEWAY = 20;

const phases = new WeakMap<StateStore, number>();

/**
 * Milliseconds until the next heartbeat. A connection's members beat together, so that its state store can serve them in one
 * go. Connections beat apart, so that they seldom clash over a roster.
 */
export function untilNextBeat(stateStore: StateStore): number {
  const interval = stateStore.leaseTime / BEATS_PER_LEASE;
  if (interval === Infinity) return interval;
  const phase = phases.get(stateStore) ?? Math.random() * interval;
  phases.set(stateStore, phase);
  return LEEWAY + interval - ((performance.now() + LEEWAY + phase) % interval);
}

/** A connection's leases that are overdue, and can still be saved. */
interface OverdueLeases {
  readonly leases: Set<Lease>;
  readonly cleared: Condition;
}

const overdueOf = new WeakMap<StateStore, OverdueLeases>();

/** How long this process may go on trusting its last heartbeat, by its own clock. */
export class Lease {
  readonly #leaseTime: number;
  readonly #onLapse: () => void;
  readonly #renewed = new Condition();
  readonly #overdue: OverdueLeases;
  #overdueAt = Infinity;
  #endsAt = Infinity;
  #cancelTimer: Cancel = ignore;

  /** `onLapse` is called at every check until the lease is renewed. */
  constructor(stateStore: StateStore, onLapse: () => void) {
    this.#overdue = overdueOf.get(stateStore) ?? { leases: new Set(), cleared: new Condition() };
    overdueOf.set(stateStore, this.#overdue);
    this.#leaseTime = stateStore.leaseTime;
    this.#onLapse = onLapse;
  }

  get isOverdue(): boolean {
    return this.#overdueAt !== Infinity && performance.now() >= this.#overdueAt;
  }

  /**
   * For `Assignment.renewal`. It waits for the connection's other leases too: while any group keeps the event loop busy, a
   * heartbeat is slow between its read and its write, and loses the roster to other instances again and again.
   */
  readonly renewal = (): Promise<void> | undefined => {
    if (this.isOverdue) return this.#renewed.wait();
    return this.#overdue.leases.size > 0 ? this.#overdue.cleared.wait() : undefined;
  };

  /** For a process that was frozen, and wakes before its timers do. */
  readonly check = (): void => {
    if (this.#endsAt !== Infinity && performance.now() >= this.#endsAt) this.#onLapse();
  };

  /** `sentAt` is when the heartbeat that has just been stored was sent. */
  renew(sentAt: number): void {
    if (this.#leaseTime === Infinity) return;
    this.check();
    this.#endsAt = sentAt + this.#leaseTime * SAFE_SHARE_OF_LEASE;
    this.#overdueAt = sentAt + this.#leaseTime * OVERDUE_SHARE_OF_LEASE;
    this.stopTimer();
    this.#cancelTimer = afterUnref(this.#overdueAt - performance.now(), this.#fallBehind);
    this.#renewed.notify();
  }

  stopTimer(): void {
    const { leases, cleared } = this.#overdue;
    this.#cancelTimer();
    if (leases.delete(this) && leases.size === 0) cleared.notify();
  }

  readonly #fallBehind = (): void => {
    this.#overdue.leases.add(this);
    this.#cancelTimer = afterUnref(this.#endsAt - performance.now(), () => {
      this.stopTimer();
      this.#onLapse();
    });
  };
}
