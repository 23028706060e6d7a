import { LanebusError } from "../../../errors.ts";
import type { Delivery } from "../../../port/transport.ts";
import { describe } from "../../../support/describe.ts";
import { Unanswered } from "../client/errors.ts";
import { eventsGone } from "./bodies.ts";
import { type FeedEntry, isTombstone } from "./entry.ts";
import type { Gaps } from "./gaps.ts";
import { InFlight, type InFlightEvent } from "./in-flight.ts";
import { checkNotDeleted, floorOf, LARGEST_BATCH, type Subscription, type SubscriptionInfo } from "./subscription.ts";

const CHECK_INTERVAL = 3000;
/** The server looks for timed-out events once a second. */
const TIMEOUT_SLACK = 2000;
const LONGEST_ROUND = 3_600_000;
const MAX_ROUNDS = 8;

export interface Fetched extends Delivery {
  readonly event: InFlightEvent;
  readonly fetcher: SubscriptionFetcher;
}

/** "park" is for an event that is there, but cannot be read. */
export type Unpacked = Delivery | "gone" | "park";

export interface FetcherSetup {
  readonly subscription: Subscription;
  readonly info: SubscriptionInfo;
  /** Where the group stood when it was last recorded. */
  readonly start: number;
  /** Undefined where no event can go missing, or the stream cannot be read. */
  readonly gaps: Gaps | undefined;
  unpack(entries: readonly FeedEntry[]): Promise<Unpacked[]>;
  /** Rejects if there is a reason why nothing comes. */
  explainSilence(): Promise<unknown>;
  /** Whether the group still exists, and so should have its subscription back. */
  isWanted(): Promise<boolean>;
  report(error: LanebusError): void;
}

/** Takes events from one subscription, and gets round the server's faults. */
export class SubscriptionFetcher {
  readonly inFlight: InFlight;
  /** Every event below this number is settled. */
  floor: number;
  readonly #setup: FetcherSetup;
  #info: SubscriptionInfo;
  #checkedAt = performance.now();
  /** Fetched, but still without their bodies. */
  #unread: InFlightEvent[] = [];
  #singlyUntil = -Infinity;
  #rounds = 1;
  #singlePullsLeft = 0;

  constructor(setup: FetcherSetup) {
    this.inFlight = new InFlight(setup.subscription);
    this.floor = floorOf(setup.info) ?? setup.start;
    this.#setup = setup;
    this.#info = setup.info;
  }

  get timeout(): number {
    const timeout = this.#info.config.messageTimeoutMilliseconds;
    return timeout > 0 ? timeout : Infinity;
  }

  /** Undefined if the subscription had nothing. An empty array means that there may be more. */
  async pull(count: number): Promise<Fetched[] | undefined> {
    const found = this.#unread.length > 0 || (await this.#fetch(Math.min(count, LARGEST_BATCH)));
    if (performance.now() - this.#checkedAt >= CHECK_INTERVAL) {
      await this.#refresh();
      if (!found) checkNotDeleted(this.#setup.subscription.stream, this.#info);
      if (!found) await this.#setup.explainSilence();
      this.#checkedAt = performance.now();
    }
    const skipped = await this.#setup.gaps?.check();
    if (skipped) this.#setup.report(skipped);
    return found ? this.#unpack() : undefined;
  }

  async #fetch(wanted: number): Promise<boolean> {
    const sentAt = performance.now();
    if (sentAt >= this.#singlyUntil && this.#singlePullsLeft > 0) this.#singlePullsLeft--;
    const count = this.#singlePullsLeft > 0 ? 1 : wanted;
    const entries = await this.#setup.subscription.pull(count).catch((error: unknown) => {
      if (error instanceof Unanswered && count > 1) this.#pullSingly(sentAt);
      throw error;
    });
    if (entries) this.#setup.gaps?.note(entries, this.floor);
    else await this.#refresh();
    this.#unread = entries?.flatMap((entry) => this.inFlight.add(entry, sentAt + this.timeout) ?? []) ?? [];
    return Boolean(entries?.length);
  }

  /**
   * The server never answers a read that ends in a link whose target is gone, unless it begins with one too. The events
   * return after their timeout, ahead of all others, and have to be read one by one. Another instance may be the one
   * to get them, and hang in its turn, so each hang in a row makes this last longer.
   */
  #pullSingly(since: number): void {
    const round = Math.min(this.timeout, LONGEST_ROUND) + TIMEOUT_SLACK;
    const inARow = since < this.#singlyUntil + MAX_ROUNDS * round;
    this.#rounds = inARow ? Math.min(2 * this.#rounds, MAX_ROUNDS) : 1;
    this.#singlyUntil = since + this.#rounds * round;
    this.#singlePullsLeft = LARGEST_BATCH;
  }

  async #unpack(): Promise<Fetched[]> {
    const { unpack, subscription, report } = this.#setup;
    const events = this.#unread;
    const unpacked = await unpack(events.map(({ entry }) => entry));
    this.#unread = [];
    const gone = events.filter(({ entry }, index) => unpacked[index] === "gone" && !isTombstone(entry));
    if (gone[0]) report(eventsGone(subscription.stream, gone.length, gone[0].entry.title));
    return events.flatMap((event, index) => {
      const delivery = unpacked[index] as Unpacked;
      if (typeof delivery === "object") return { ...delivery, event, fetcher: this };
      this.inFlight.settle(event, delivery === "gone" ? "ack" : "Park");
      return [];
    });
  }

  /** Takes on the subscription's current settings, or creates it again with the last ones. */
  async #refresh(): Promise<void> {
    const { subscription, isWanted, report } = this.#setup;
    const info = await subscription.info();
    if (info) {
      this.#info = info;
      this.floor = floorOf(info) ?? this.floor;
    } else if (await isWanted()) {
      const lost = `The subscription ${describe(subscription.name)} of ${describe(subscription.stream)} is gone from the server`;
      const config = { ...this.#info.config, startFrom: this.floor, startPosition: undefined };
      await subscription.create(config).catch((cause: LanebusError) => {
        throw new LanebusError("RESOURCE_LOST", `${lost}, and cannot be created again. ${cause.message}`, { cause });
      });
      const outcome = `It is created again from event ${this.floor}, so some events may repeat. Find out what deleted it.`;
      report(new LanebusError("RESOURCE_LOST", `${lost}. ${outcome}`));
    }
  }
}
