import { setImmediate as endOfTurn } from "node:timers/promises";
import { LanebusError } from "../../../errors.ts";
import { BaseClaim, type ClaimSetup } from "../../../kit/log/consume/base-claim.ts";
import { asBrokerError } from "../../../port/errors.ts";
import type { Claim, Delivery, FetchLimit, History } from "../../../port/transport.ts";
import { Backoff } from "../../../support/backoff.ts";
import { sleep } from "../../../support/time.ts";
import type { Pulled, Puller } from "./puller.ts";
import { remember } from "./receipts.ts";

const FIRST_PAUSE = 4;
const LONGEST_PAUSE_AFTER_FAILURE = 1000;
const REPLAY_POLL_INTERVAL = 1000;

interface SubscriptionSetup extends ClaimSetup {
  readonly source: Puller;
  readonly replays: Puller | undefined;
  readonly pollInterval: number;
  readonly handlerTime: number;
  report(error: LanebusError): void;
}

/** This instance's share of a group's subscription, and of the replays beside it. */
export class SubscriptionClaim extends BaseClaim implements Claim {
  readonly exclusive = false;
  readonly partition = undefined;
  readonly #setup: SubscriptionSetup;
  readonly #failing = new Set<Puller>();
  /** The server does not say how often an event has failed, so this instance counts what it has seen itself. */
  readonly #attempts = new Map<string, number>();
  #replaysDueAt = 0;

  constructor(setup: SubscriptionSetup) {
    super(setup);
    this.#setup = setup;
  }

  async read(room: FetchLimit): Promise<readonly Delivery[]> {
    const { source, replays, pollInterval } = this.#setup;
    // Handlers that end during the wait make more room.
    const capacity = room.events + this.#inHand;
    if (capacity > 1) await endOfTurn();
    const backoff = new Backoff(FIRST_PAUSE, pollInterval);
    while (this.mayRead) {
      const replaying = replays !== undefined && performance.now() >= this.#replaysDueAt;
      const deliveries = await this.#pull(replaying ? replays : source, () => Math.max(1, capacity - this.#inHand));
      if (replaying && !deliveries) this.#replaysDueAt = performance.now() + REPLAY_POLL_INTERVAL;
      if (deliveries?.length) return deliveries;
      if (deliveries || replaying) continue;
      const longest = this.#failing.has(source) ? Math.max(pollInterval, LONGEST_PAUSE_AFTER_FAILURE) : pollInterval;
      await sleep(backoff.next(longest), this.draining);
    }
    return [];
  }

  ack(delivery: Delivery): void {
    const { puller, receipt } = delivery as Pulled;
    this.#attempts.delete(receipt.key);
    puller.receipts.settle(receipt, receipt.verdict);
    if (performance.now() < receipt.deadline) return;
    const message = `Event ${receipt.entry.title} took longer than the subscription's message timeout of ${puller.timeout} ms, so another instance may have run it too. Speed the handler up, or raise that timeout on the server.`;
    this.#setup.report(new LanebusError("HANDLER_TIMEOUT", message));
  }

  /** No request extends a timeout, so an event that is short of time for a retry goes back, and is pulled afresh. */
  override held(delivery?: Delivery): boolean {
    if (!super.held()) return false;
    if (!delivery) return true;
    const { puller, receipt } = delivery as Pulled;
    const needed = receipt.started ? Math.max(puller.timeout / 2, this.#setup.handlerTime) : 0;
    receipt.started = true;
    if (receipt.deadline - performance.now() >= needed) return true;
    puller.receipts.settle(receipt, "Retry");
    return false;
  }

  history(delivery: Delivery): History | undefined {
    const attempts = this.#attempts.get((delivery as Pulled).receipt.key);
    return attempts === undefined ? undefined : { attempts, crashes: 0 };
  }

  recordAttempts(delivery: Delivery, attempts: number): void {
    remember(this.#attempts, (delivery as Pulled).receipt.key, attempts);
  }

  async close(): Promise<void> {
    const { source, replays } = this.#setup;
    await Promise.all([source.receipts.close(), replays?.receipts.close()]);
  }

  get #inHand(): number {
    const { source, replays } = this.#setup;
    return source.receipts.size + (replays?.receipts.size ?? 0);
  }

  async #pull(puller: Puller, count: () => number): Promise<Pulled[] | undefined> {
    const { source, replays, faults } = this.#setup;
    try {
      // Verdicts go first, so that the server never counts more events with this instance than it has room for.
      if (source.receipts.hasUnsent) await source.receipts.send();
      if (replays?.receipts.hasUnsent) await replays.receipts.send();
      const deliveries = this.mayRead ? await puller.pull(count()) : undefined;
      if (this.#failing.delete(puller)) faults.clear(puller);
      return deliveries;
    } catch (error) {
      this.#failing.add(puller);
      faults.set(puller, asBrokerError(error));
      return undefined;
    }
  }
}
