import type { LanebusError } from "../../../errors.ts";
import type { Faults } from "../../../kit/faults.ts";
import { Condition, onAbort } from "../../../support/async.ts";
import { Backoff } from "../../../support/backoff.ts";
import { messageOf } from "../../../support/describe.ts";
import { sleep } from "../../../support/time.ts";
import { translate } from "../client/errors.ts";
import { isLockTaken, tryLockOn } from "../client/lock.ts";
import type { ManagedChannel } from "../client/managed-channel.ts";
import type { Session } from "../client/session.ts";
import { REBALANCE_KEY, tell } from "../state/control.ts";
import { InstanceCounter, type Tier } from "./instance-counter.ts";
import { shareOf } from "./shares.ts";

const RETRY_PAUSE = 200;
const RANK_WAIT = 5000;
const SPARE_QUEUE_TIME = 10_000;
/** Beside one for each partition: one to be counted and hold a rank, and one to read the shared queue. */
const CHANNELS_PER_GROUP = 2;

interface AssignorSetup {
  readonly session: Session;
  readonly group: string;
  /** How many things there are to own. An ordered external queue counts as one. */
  readonly partitions: number;
  readonly faults: Faults;
  tier(): Tier;
  /** Gets this instance's partitions; undefined if the work should go to others. */
  assign(partitions: readonly number[] | undefined): void;
}

interface Rank {
  readonly number: number;
  /** Of the consumer that holds its lock. */
  readonly tag: string;
}

/** With another bus on the same connection, for a rank. That closes the channel, but is no fault. */
function lostRace(error: unknown): boolean {
  return isLockTaken(error) && /\/(?:current|outdated)-\d\/seat\/\d/.test(messageOf(error));
}

/**
 * Works out this instance's share. A tier of n instances has the ranks 0 to n - 1, each a lock, and a rank's number
 * gives its partitions. Instances may disagree for a moment. That is harmless, since a queue has one active consumer.
 */
export class PartitionAssignor {
  readonly #setup: AssignorSetup;
  readonly #counter: InstanceCounter;
  readonly #changed = new Condition();
  #rank: Rank | undefined;
  #rankedAt = 0;
  readonly #backoff = new Backoff(30, 500);

  constructor(setup: AssignorSetup) {
    this.#setup = setup;
    this.#counter = new InstanceCounter(setup.session, setup.group);
  }

  readonly rebalanceNow = (): void => {
    this.#backoff.reset();
    this.#changed.notify();
  };

  /** `onFirst` hears how the first round went. Rejects if the connection has too few channels. */
  async run(stop: AbortSignal, onFirst: (fault?: LanebusError) => void): Promise<void> {
    const { session, group, partitions, faults } = this.#setup;
    // For every partition, since the other instances may all go.
    const free = session.connection.reserve(group, partitions + CHANNELS_PER_GROUP);
    onAbort(stop, this.#changed.notify);
    while (!stop.aborted) {
      try {
        await this.#counter.total();
        await session.connection.use((channel) => this.#participate(channel, stop, onFirst));
      } catch (error) {
        if (!lostRace(error)) {
          onFirst(translate(error));
          faults.set(this, translate(error));
        }
        await sleep(RETRY_PAUSE, stop);
      }
    }
    faults.clear(this);
    await this.#announce().finally(free);
  }

  /** Asks the other instances to look again now. They do so by themselves too. */
  #announce(): Promise<void> {
    return tell(this.#setup.session, REBALANCE_KEY, this.#setup.group);
  }

  async #participate(channel: ManagedChannel, stop: AbortSignal, onRound: () => void): Promise<void> {
    const { tier: tierNow, faults } = this.#setup;
    const tier = tierNow();
    const { spare } = this.#counter;
    let checkedAt = performance.now();
    await channel.subscribe(this.#counter.queueOf(tier), 1);
    void this.#announce();
    onAbort(channel.ended, this.#changed.notify);
    this.#rank = undefined;
    this.#rankedAt = performance.now();
    while (!stop.aborted && tierNow() === tier && this.#counter.spare === spare) {
      channel.ended.throwIfAborted();
      await this.#rebalance(channel, tier);
      faults.clear(this);
      onRound();
      if (!stop.aborted) await this.#changed.waitAtMost(this.#backoff.next());
      if (spare === 0 || stop.aborted || performance.now() - checkedAt < SPARE_QUEUE_TIME) continue;
      // An earlier pair may be in reach again.
      await this.#counter.total();
      checkedAt = performance.now();
    }
  }

  async #rebalance(channel: ManagedChannel, tier: Tier): Promise<void> {
    const { partitions, assign } = this.#setup;
    if (tier === "outdated" && (await this.#counter.count(channel, "current")) > 0) {
      this.#rankedAt = performance.now();
      return assign(undefined);
    }
    if (partitions === 0) return assign([]);
    const instances = await this.#counter.count(channel, tier);
    if (!this.#rank || this.#rank.number >= instances) await this.#move(channel, tier, instances);
    if (this.#rank && this.#rank.number < instances) {
      this.#rankedAt = performance.now();
      assign(shareOf(this.#rank.number, instances, partitions));
    } else if (performance.now() - this.#rankedAt > RANK_WAIT) {
      // Some rank is held by no instance. Standing by for every partition leaves none without a reader.
      assign(shareOf(0, 1, partitions));
    }
  }

  async #move(channel: ManagedChannel, tier: Tier, instances: number): Promise<void> {
    for (let number = instances - 1; number >= 0; number--) {
      const name = `${this.#counter.queueOf(tier)}/seat/${number}`;
      const tag = await tryLockOn(this.#setup.session.connection, name, channel);
      channel.ended.throwIfAborted();
      if (tag === undefined) continue;
      if (this.#rank) await channel.race(channel.amqp.cancel(this.#rank.tag));
      this.#rank = { number, tag };
      return;
    }
  }
}
