import { LanebusError } from "../../../errors.ts";
import { AssignmentController } from "../../../kit/assignment.ts";
import type { Faults } from "../../../kit/faults.ts";
import type { Assignment, Claim } from "../../../port/transport.ts";
import { onAbort } from "../../../support/async.ts";
import { Backoff } from "../../../support/backoff.ts";
import { sleep } from "../../../support/time.ts";
import { hasReply, Reply, translate } from "../client/errors.ts";
import { withLock } from "../client/lock.ts";
import type { Wire } from "../client/wire.ts";
import type { Lease } from "../membership/lease.ts";
import { Occupancy } from "../membership/occupancy.ts";
import type { Access } from "../state/record-queue.ts";
import { CrashMark, type Starts } from "../state/starts.ts";
import { Attempts } from "./attempts.ts";
import { type QueueClaim, SoleClaim, type Source } from "./claim.ts";
import { ExternalClaim } from "./external-claim.ts";
import type { RescueSetup } from "./rescue.ts";
import { SharedClaim } from "./shared-claim.ts";

const LONGEST_PAUSE = 1000;

export interface ReaderSetup {
  readonly access: Access;
  readonly starts: Starts;
  readonly lease: Lease;
  readonly holdTime: number;
  readonly faults: Faults;
  /** The claims that are open, for counting what they hold. */
  readonly claims: Set<QueueClaim>;
  /** Must be held to read an external queue alone. */
  readonly lock: string;
  /** For an external group. */
  readonly rescue: RescueSetup | undefined;
  isBygone(incarnation: string): boolean;
  consume(claim: Claim): Promise<void>;
  /** Called when one of lanebus's own queues is gone. */
  repair(queue: string): Promise<void>;
}

function asLoss(reason: LanebusError): LanebusError {
  if (reason.code === "OWNERSHIP_LOST" || reason.code === "BUS_STOPPED") return reason;
  const message = `The broker has taken back the events in hand, and will deliver them again. ${reason.message}`;
  return new LanebusError("OWNERSHIP_LOST", message, { cause: reason });
}

/** Keeps one queue consumed for as long as an assignment lasts: a claim for each channel, one after another. */
export class Reader {
  readonly #setup: ReaderSetup;
  readonly #source: Source;
  readonly #attempts: Attempts;
  /** A repair that is cut short can leave the queue there but unbound, which subscribing would not show. */
  #unrepaired = false;

  constructor(setup: ReaderSetup, source: Source) {
    this.#setup = setup;
    this.#source = source;
    this.#attempts = new Attempts(setup.starts, source.queue);
  }

  async run(assignment: Assignment): Promise<void> {
    const { access, faults, lock } = this.#setup;
    const { queue, foreign, prefetch } = this.#source;
    const backoff = new Backoff(50, LONGEST_PAUSE);
    while (!assignment.draining.aborted) {
      const startedAt = performance.now();
      try {
        if (this.#unrepaired) await this.#repair();
        // Only lanebus's own queues are known to have a single active consumer.
        if (!foreign || prefetch === undefined) await this.#claim(assignment);
        else await withLock(access.line, lock, (held) => this.#claim(assignment, held), assignment.draining);
      } catch (thrown) {
        if (assignment.draining.aborted) break;
        const error = translate(thrown);
        if (!hasReply(error, Reply.notFound)) faults.set(this, error);
        else if (foreign) faults.set(this, sourceGone(queue, error));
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

  async #claim(assignment: Assignment, lock?: Wire): Promise<void> {
    const { access, starts, holdTime, faults, claims, isBygone, consume } = this.#setup;
    const source = this.#source;
    const wire = await access.line.open();
    const { controller, detach } = AssignmentController.within(assignment);
    const mark = new CrashMark(starts, source.queue);
    const rescue = source.foreign ? this.#setup.rescue : undefined;
    const Kind = source.prefetch === undefined ? SharedClaim : source.foreign ? ExternalClaim : SoleClaim;
    const place = lock ? this.#setup.lock : source.partition !== undefined && source.queue;
    const occupancy = place ? new Occupancy(access.line, this.#setup.lease, `${place}/held`) : undefined;
    const claim = new Kind({
      source,
      wire,
      controller,
      holdTime,
      mark,
      occupancy,
      rescue,
      isBygone,
      attempts: this.#attempts,
      report: access.report,
    });
    const lose = (): void => controller.lose(asLoss(wire.ended.reason as LanebusError));
    onAbort(wire.ended, lose);
    if (lock) onAbort(lock.ended, () => void wire.close(lock.ended.reason as LanebusError));
    claims.add(claim);
    try {
      await wire.race(claim.start());
      faults.clear(this);
      await consume(claim);
      await claim.finish();
      wire.ended.throwIfAborted();
    } finally {
      detach();
      wire.ended.removeEventListener("abort", lose);
      await occupancy?.leave();
      await wire.close();
      claims.delete(claim);
    }
  }
}

function sourceGone(queue: string, cause: LanebusError): LanebusError {
  const message = `The external queue "${queue}" is gone from the broker. Consuming goes on once its owner declares it again.`;
  return new LanebusError("RESOURCE_LOST", message, { cause });
}
