import { LanebusError } from "../../../errors.ts";
import { AssignmentController } from "../../../kit/assignment.ts";
import type { Faults } from "../../../kit/faults.ts";
import type { Assignment, Claim } from "../../../port/transport.ts";
import { onAbort } from "../../../support/async.ts";
import { Backoff } from "../../../support/backoff.ts";
import { sleep } from "../../../support/time.ts";
import { hasReply, Reply, translate } from "../client/errors.ts";
import { withLock } from "../client/lock.ts";
import type { ManagedChannel } from "../client/managed-channel.ts";
import { ExternalClaim } from "../external/claim.ts";
import { sourceGone } from "../external/source.ts";
import { OwnershipFence } from "../membership/ownership-fence.ts";
import { AttemptCounts } from "./attempts.ts";
import { type ChannelClaim, type GroupSetup, type QueueSpec, SingleActiveClaim } from "./claim.ts";
import { SharedClaim } from "./shared-claim.ts";

const LONGEST_PAUSE = 1000;

export interface QueueConsumerSetup extends GroupSetup {
  readonly faults: Faults;
  /** The claims that are open, for counting what they hold. */
  readonly claims: Set<ChannelClaim>;
  consume(claim: Claim): Promise<void>;
}

function asLoss(reason: LanebusError): LanebusError {
  if (reason.code === "OWNERSHIP_LOST" || reason.code === "BUS_STOPPED") return reason;
  const message = `The broker has taken back the events in hand, and will deliver them again. ${reason.message}`;
  return new LanebusError("OWNERSHIP_LOST", message, { cause: reason });
}

/** Keeps one queue consumed for as long as an assignment lasts: a claim for each channel, one after another. */
export class QueueConsumer {
  readonly #setup: QueueConsumerSetup;
  readonly #source: QueueSpec;
  readonly #attempts: AttemptCounts;
  /** Must be held to read an external queue alone. */
  readonly #lock: string;
  /** A repair that is cut short can leave the queue there but unbound, which subscribing would not show. */
  #unrepaired = false;

  constructor(setup: QueueConsumerSetup, source: QueueSpec) {
    this.#setup = setup;
    this.#source = source;
    this.#attempts = new AttemptCounts(setup.services.counters, source.queue);
    this.#lock = setup.services.names.ofGroup(setup.spec.name, "reader");
  }

  async run(assignment: Assignment): Promise<void> {
    const { services, faults } = this.#setup;
    const { queue, external, prefetch } = this.#source;
    const backoff = new Backoff(50, LONGEST_PAUSE);
    while (!assignment.draining.aborted) {
      const startedAt = performance.now();
      try {
        if (this.#unrepaired) await this.#repair();
        // Only lanebus's own queues are known to have a single active consumer.
        if (!external || prefetch === undefined) await this.#claim(assignment);
        else
          await withLock(services.connection, this.#lock, (held) => this.#claim(assignment, held), assignment.draining);
      } catch (thrown) {
        if (assignment.draining.aborted) break;
        const error = translate(thrown);
        if (!hasReply(error, Reply.notFound)) faults.set(this, error);
        else if (external) faults.set(this, sourceGone(queue, error));
        else await this.#repair().catch((failure: unknown) => faults.set(this, translate(failure)));
        if (performance.now() - startedAt > LONGEST_PAUSE) backoff.reset();
        await sleep(backoff.next(), assignment.draining);
      }
    }
    faults.clear(this);
  }

  async #repair(): Promise<void> {
    this.#unrepaired = true;
    await this.#setup.repair(this.#source.queue);
    this.#unrepaired = false;
  }

  async #claim(assignment: Assignment, lock?: ManagedChannel): Promise<void> {
    const { services, faults, claims, consume } = this.#setup;
    const source = this.#source;
    const channel = await services.connection.open();
    const { controller, detach } = AssignmentController.within(assignment);
    const Kind = source.prefetch === undefined ? SharedClaim : source.external ? ExternalClaim : SingleActiveClaim;
    const place = lock ? this.#lock : source.partition !== undefined && source.queue;
    const fence = place ? new OwnershipFence(services, `${place}/held`) : undefined;
    const claim = new Kind({ ...this.#setup, source, channel, controller, fence, attempts: this.#attempts });
    const lose = (): void => controller.lose(asLoss(channel.ended.reason as LanebusError));
    onAbort(channel.ended, lose);
    if (lock) onAbort(lock.ended, () => void channel.close(lock.ended.reason as LanebusError));
    claims.add(claim);
    try {
      await channel.race(claim.start());
      faults.clear(this);
      await Promise.all([
        consume(claim),
        source.beside && new QueueConsumer(this.#setup, source.beside).run(controller),
      ]);
      await claim.finish();
      channel.ended.throwIfAborted();
    } finally {
      detach();
      channel.ended.removeEventListener("abort", lose);
      await fence?.leave();
      await channel.close();
      claims.delete(claim);
    }
  }
}
