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

/** What the leases of one connection share. */
interface Shared {
  /** A random part of the interval between heartbeats. */
  readonly phase: number;
  /** Those that are overdue, and can still be saved. */
  readonly overdue: Set<Lease>;
  readonly noneOverdue: Condition;
}

const sharedOf = new WeakMap<StateStore, Shared>();

/** How long this process may go on trusting its last heartbeat, by its own clock. */
export class Lease {
  readonly #stateStore: StateStore;
  readonly #leaseTime: number;
  readonly #onLapse: () => void;
  readonly #renewed = new Condition();
  readonly #shared: Shared;
  #era: number | undefined;
  #overdueAt = Infinity;
  #endsAt = Infinity;
  #cancelTimer: Cancel = ignore;

  /** `onLapse` is called at every check until the lease is renewed. */
  constructor(stateStore: StateStore, onLapse: () => void) {
    this.#shared = sharedOf.get(stateStore) ?? {
      phase: Math.random(),
      overdue: new Set(),
      noneOverdue: new Condition(),
    };
    sharedOf.set(stateStore, this.#shared);
    this.#stateStore = stateStore;
    this.#leaseTime = stateStore.leaseTime;
    this.#onLapse = onLapse;
  }

  /**
   * In milliseconds. A connection's members beat together, so that its state store can serve them in one go.
   * Connections beat apart, so that they seldom clash over a roster.
   */
  get untilNextBeat(): number {
    const interval = this.#leaseTime / BEATS_PER_LEASE;
    if (interval === Infinity) return interval;
    return LEEWAY + interval - ((performance.now() + LEEWAY + this.#shared.phase * interval) % interval);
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
    return this.#shared.overdue.size > 0 ? this.#shared.noneOverdue.wait() : undefined;
  };

  /** For a process that was frozen, and wakes before its timers do, and for a broker that may have lost the heartbeat. */
  readonly check = (): void => {
    if (this.#endsAt === Infinity) return;
    if (performance.now() >= this.#endsAt || this.#era !== this.#stateStore.era) this.#onLapse();
  };

  /** `sentAt` is when the heartbeat that has just been stored was sent. */
  renew(sentAt: number): void {
    if (this.#leaseTime === Infinity) return;
    this.check();
    this.#era = this.#stateStore.era;
    this.#endsAt = sentAt + this.#leaseTime * SAFE_SHARE_OF_LEASE;
    this.#overdueAt = sentAt + this.#leaseTime * OVERDUE_SHARE_OF_LEASE;
    this.stopTimer();
    this.#cancelTimer = afterUnref(this.#overdueAt - performance.now(), this.#fallBehind);
    this.#renewed.notify();
  }

  stopTimer(): void {
    const { overdue, noneOverdue } = this.#shared;
    this.#cancelTimer();
    if (overdue.delete(this) && overdue.size === 0) noneOverdue.notify();
  }

  readonly #fallBehind = (): void => {
    this.#shared.overdue.add(this);
    this.#cancelTimer = afterUnref(this.#endsAt - performance.now(), () => {
      this.stopTimer();
      this.#onLapse();
    });
  };
}
