import type { LanebusError } from "../../../errors.ts";
import type { Faults } from "../../../kit/faults.ts";
import { Condition, onAbort } from "../../../support/async.ts";
import { Backoff } from "../../../support/backoff.ts";
import { sleep } from "../../../support/time.ts";
import { translate } from "../client/errors.ts";
import { tryLock, unlock } from "../client/lock.ts";
import type { Wire } from "../client/wire.ts";
import type { Access } from "../state/record-queue.ts";
import { Headcount, type Tier } from "./headcount.ts";
import { shareOf } from "./shares.ts";

const RETRY_PAUSE = 200;
const SEAT_WAIT = 5000;
const SPARE_QUEUE_TIME = 10_000;
/** Beside one for each slot: to be counted, to hold a seat, and to read the shared queue. */
const CHANNELS_PER_GROUP = 3;

interface SeatingSetup {
  readonly access: Access;
  readonly group: string;
  /** How many things there are to own. */
  readonly slots: number;
  readonly faults: Faults;
  tier(): Tier;
  /** Gets this instance's slots; undefined if the work should go to others. */
  assign(slots: readonly number[] | undefined): void;
  /** Asks the other instances to look again now. They do so by themselves too. */
  announce(): Promise<void>;
}

interface GroupMember {
  readonly number: number;
  readonly name: string;
  readonly lock: Wire;
}

/**
 * Works out this instance's share. A tier of n instances has the seats 0 to n - 1, each a lock, and a seat's number
 * gives its slots. Instances may disagree for a moment. That is harmless, since a queue has one active consumer.
 */
export class Seating {
  readonly #setup: SeatingSetup;
  readonly #headcount: Headcount;
  readonly #changed = new Condition();
  #seat: GroupMember | undefined;
  #seatedAt = 0;
  readonly #backoff = new Backoff(30, 500);

  constructor(setup: SeatingSetup) {
    this.#setup = setup;
    this.#headcount = new Headcount(setup.access, setup.group);
  }

  readonly lookAgain = (): void => {
    this.#backoff.reset();
    this.#changed.notify();
  };

  /** `onFirst` hears how the first round went. */
  async run(stop: AbortSignal, onFirst: (fault?: LanebusError) => void): Promise<void> {
    const { access, group, slots } = this.#setup;
    let free: () => void;
    try {
      // For every slot, since the other instances may all go.
      free = access.line.reserve(group, slots + CHANNELS_PER_GROUP);
    } catch (refusal) {
      return onFirst(refusal as LanebusError);
    }
    await this.#keepSeated(stop, onFirst).finally(free);
  }

  async #keepSeated(stop: AbortSignal, onFirst: (fault?: LanebusError) => void): Promise<void> {
    const { access, faults, announce } = this.#setup;
    onAbort(stop, this.#changed.notify);
    while (!stop.aborted) {
      try {
        await this.#headcount.total();
        await access.line.use((wire) => this.#attend(wire, stop, onFirst));
      } catch (error) {
        onFirst(translate(error));
        faults.set(this, translate(error));
        await sleep(RETRY_PAUSE, stop);
      }
      await this.#stand();
    }
    faults.clear(this);
    await announce();
  }

  async #attend(wire: Wire, stop: AbortSignal, onRound: () => void): Promise<void> {
    const { tier: tierNow, faults, announce } = this.#setup;
    const tier = tierNow();
    const { spare } = this.#headcount;
    let checkedAt = performance.now();
    await wire.subscribe(this.#headcount.queueOf(tier), 1);
    void announce();
    onAbort(wire.ended, this.#changed.notify);
    this.#seatedAt = performance.now();
    while (!stop.aborted && tierNow() === tier && this.#headcount.spare === spare) {
      wire.ended.throwIfAborted();
      await this.#look(wire, tier);
      faults.clear(this);
      onRound();
      if (!stop.aborted) await this.#changed.waitAtMost(this.#backoff.next());
      if (spare === 0 || stop.aborted || performance.now() - checkedAt < SPARE_QUEUE_TIME) continue;
      // An earlier pair may be in reach again.
      await this.#headcount.total();
      checkedAt = performance.now();
    }
  }

  async #look(wire: Wire, tier: Tier): Promise<void> {
    const { slots, assign } = this.#setup;
    if (tier === "outdated" && (await this.#headcount.count(wire, "current")) > 0) {
      this.#seatedAt = performance.now();
      return assign(undefined);
    }
    if (slots === 0) return assign([]);
    const seats = await this.#headcount.count(wire, tier);
    if (this.#seat?.lock.ended.aborted) this.#seat = undefined;
    if (!this.#seat || this.#seat.number >= seats) await this.#move(wire, tier, seats);
    if (this.#seat && this.#seat.number < seats) {
      this.#seatedAt = performance.now();
      assign(shareOf(this.#seat.number, seats, slots));
    } else if (performance.now() - this.#seatedAt > SEAT_WAIT) {
      // Some seat is held by no instance. Standing by for every slot leaves none without a reader.
      assign(shareOf(0, 1, slots));
    }
  }

  async #move(wire: Wire, tier: Tier, seats: number): Promise<void> {
    for (let number = seats - 1; number >= 0; number--) {
      const name = `${this.#headcount.queueOf(tier)}/seat/${number}`;
      const lock = await tryLock(this.#setup.access.line, name);
      if (!lock) continue;
      await this.#stand();
      if (wire.ended.aborted) await unlock(lock, name);
      else this.#seat = { number, name, lock };
      return;
    }
  }

  async #stand(): Promise<void> {
    const seat = this.#seat;
    this.#seat = undefined;
    if (seat) await unlock(seat.lock, seat.name);
  }
}
