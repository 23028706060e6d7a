import { setImmediate as endOfTurn } from "node:timers/promises";
import { LanebusError } from "../../../errors.ts";
import { BaseClaim, type ClaimSetup } from "../../../kit/log/consume/base-claim.ts";
import { asBrokerError } from "../../../port/errors.ts";
import type { Claim, Delivery, FetchLimit, History } from "../../../port/transport.ts";
import { Backoff } from "../../../support/backoff.ts";
import { sleep } from "../../../support/time.ts";
import type { Fetched, SubscriptionFetcher } from "./fetcher.ts";
import { remember } from "./in-flight.ts";

const FIRST_PAUSE = 4;
const LONGEST_PAUSE_AFTER_FAILURE = 1000;
const REPLAY_POLL_INTERVAL = 1000;

type Feed = "source" | "replays";

interface SubscriptionSetup extends ClaimSetup {
  readonly source: SubscriptionFetcher;
  /** Undefined without records, or while the subscription is missing. */
  replays: SubscriptionFetcher | undefined;
  /** Asked in place of a read of the replays, for as long as there is no fetcher. */
  readonly findReplays: (() => Promise<SubscriptionFetcher | undefined>) | undefined;
  readonly pollInterval: number;
  readonly handlerTime: number;
  report(error: LanebusError): void;
}

/** This instance's share of a group's subscription, and of the replays beside it. */
export class SubscriptionClaim extends BaseClaim implements Claim {
  readonly exclusive = false;
  readonly partition = undefined;
  readonly #setup: SubscriptionSetup;
  readonly #failing = new Set<Feed>();
  /** The server does not say how often an event has failed, so this instance counts what it has seen itself. */
  readonly #attempts = new Map<string, number>();
  #replaysDueAt = 0;

  constructor(setup: SubscriptionSetup) {
    super(setup);
    this.#setup = setup;
  }

  async read(limit: FetchLimit): Promise<readonly Delivery[]> {
    const { findReplays, pollInterval } = this.#setup;
    // Handlers that end during the wait free more capacity.
    const capacity = limit.events + this.#inFlight;
    if (capacity > 1) await endOfTurn();
    const backoff = new Backoff(FIRST_PAUSE, pollInterval);
    while (this.mayRead) {
      const replaying = findReplays !== undefined && performance.now() >= this.#replaysDueAt;
      const deliveries = await this.#pull(replaying ? "replays" : "source", () =>
        Math.max(1, capacity - this.#inFlight),
      );
      if (replaying && !deliveries) this.#replaysDueAt = performance.now() + REPLAY_POLL_INTERVAL;
      if (deliveries?.length) return deliveries;
      if (deliveries || replaying) continue;
      const longest = this.#failing.has("source") ? Math.max(pollInterval, LONGEST_PAUSE_AFTER_FAILURE) : pollInterval;
      await sleep(backoff.next(longest), this.draining);
    }
    return [];
  }

  ack(delivery: Delivery): void {
    const { fetcher, event } = delivery as Fetched;
    this.#attempts.delete(event.key);
    fetcher.inFlight.settle(event, event.action);
    if (performance.now() < event.deadline) return;
    const message = `Event ${event.entry.title} took longer than the subscription's message timeout of ${fetcher.timeout} ms, so another instance may have run it too. Speed the handler up, or raise that timeout on the server.`;
    this.#setup.report(new LanebusError("HANDLER_TIMEOUT", message));
  }

  /** No request extends a timeout, so an event that is short of time for a retry goes back, and is pulled afresh. */
  override held(delivery?: Delivery): boolean {
    if (!super.held()) return false;
    if (!delivery) return true;
    const { fetcher, event } = delivery as Fetched;
    const needed = event.started ? Math.max(fetcher.timeout / 2, this.#setup.handlerTime) : 0;
    event.started = true;
    if (event.deadline - performance.now() >= needed) return true;
    fetcher.inFlight.settle(event, "Retry");
    return false;
  }

  history(delivery: Delivery): History | undefined {
    const attempts = this.#attempts.get((delivery as Fetched).event.key);
    return attempts === undefined ? undefined : { attempts, crashes: 0 };
  }

  recordAttempts(delivery: Delivery, attempts: number): void {
    remember(this.#attempts, (delivery as Fetched).event.key, attempts);
  }

  async close(): Promise<void> {
    const { source, replays } = this.#setup;
    await Promise.all([source.inFlight.close(), replays?.inFlight.close()]);
  }

  get #inFlight(): number {
    const { source, replays } = this.#setup;
    return source.inFlight.size + (replays?.inFlight.size ?? 0);
  }

  async #pull(feed: Feed, count: () => number): Promise<Fetched[] | undefined> {
    const setup = this.#setup;
    const { source, replays, faults } = setup;
    const subject = feed === "source" ? source : this;
    try {
      // Acks go first, so that the server never counts more events with this instance than it has room for.
      if (source.inFlight.hasUnsent) await source.inFlight.send();
      if (replays?.inFlight.hasUnsent) await replays.inFlight.send();
      if (feed === "replays") setup.replays ??= await setup.findReplays?.();
      const deliveries = this.mayRead ? await setup[feed]?.pull(count()) : undefined;
      if (this.#failing.delete(feed)) faults.clear(subject);
      return deliveries;
    } catch (error) {
      this.#failing.add(feed);
      faults.set(subject, asBrokerError(error));
      return undefined;
    }
  }
}
