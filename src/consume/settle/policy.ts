import { type ErrorCode, LanebusError } from "../../errors.ts";
import type { Connection } from "../../port/transport.ts";
import { type Awaitable, andThen } from "../../support/async.ts";
import { explain } from "../../support/describe.ts";
import { ageOf } from "../age.ts";
import { type Attempt, DUPLICATE, HANDLED, isFinished, type Outcome } from "../execute/attempt.ts";
import { markForRerun, mayStoreAttempt } from "../execute/reruns.ts";
import type { Failure } from "../handler.ts";
import { label } from "../observe/reporter.ts";
import { Requeued } from "../observe/requeued.ts";
import type { Parking } from "../park/parking.ts";
import { type Breakers, PROBE_INTERVAL } from "../schedule/breaker.ts";
import type { Job } from "../schedule/job.ts";
import type { Step } from "../schedule/scheduler.ts";
import type { ConsumerSettings } from "../settings.ts";
import { Republisher } from "./republisher.ts";
import { askedDelay, attemptLimit, isRetryable, retryDelay } from "./retry.ts";
import { splitBatch } from "./split-batch.ts";
import { NO_HANDLER_WAIT, Unhandled } from "./unhandled.ts";

/** With "next-stage" the job keeps its slot, for the fallback or the dead letter. */
export type Decision = Step | "next-stage";

/** What this instance has done with a group's events since it started. */
export interface Counts {
  handled: number;
  /** Failed attempts. */
  failed: number;
  filtered: number;
  duplicates: number;
  expired: number;
  dead: number;
}

export function noCounts(): Counts {
  return { handled: 0, failed: 0, filtered: 0, duplicates: 0, expired: 0, dead: 0 };
}

const QUEUE_READ_TIME = 250;
export const AWAIT_BROKER: Step = { wait: "retry", ms: 1000 };

/** From the outcome of an attempt to an ack, a retry, the fallback or a dead letter. */
export class OutcomePolicy {
  readonly counts: Counts = noCounts();
  readonly requeued: Requeued = new Requeued();
  readonly #settings: ConsumerSettings;
  readonly #connection: Connection;
  readonly #republisher: Republisher;
  readonly #breakers: Breakers;
  readonly #unknown: Unhandled;

  constructor(settings: ConsumerSettings, connection: Connection, breakers: Breakers) {
    this.#settings = settings;
    this.#connection = connection;
    this.#republisher = new Republisher(settings, connection);
    this.#breakers = breakers;
    this.#unknown = new Unhandled(settings);
  }

  /** A decision for each job. A batch only ever acks: whatever else its jobs need, they get once they run alone. */
  decide(attempt: Attempt, result: Outcome): Awaitable<Decision[]> {
    const { jobs, screened, aborted } = attempt;
    if (jobs.length === 1) return andThen(this.#decide(jobs[0], (!aborted && screened[0]) || result), inList);
    splitBatch(attempt, result, this.#settings);
    const succeeded = result === HANDLED || result === DUPLICATE;
    return jobs.map((job, index) => {
      const outcome = screened[index] ?? result;
      if (outcome.kind === "released") return "done";
      if (succeeded && isFinished(outcome)) return this.#decide(job, outcome) as Decision;
      if (!screened[index]) markForRerun(job);
      return "again";
    });
  }

  /** With `parking`, the letter parks its key. */
  async deadLetter(job: Job, parking?: Parking): Promise<Step> {
    const failure = job.failure as Failure;
    const store = (token?: string): Promise<boolean> => this.#republisher.deadLetter(job, failure, token);
    if (!(await (parking ? parking.park(job, store) : store()))) return AWAIT_BROKER;
    this.counts.dead++;
    this.#settings.reporter.emit("onDeadLetter", job.event, failure);
    const ours = failure.error instanceof LanebusError && !failure.reason.endsWith("failed");
    const code = ours ? (failure.error as LanebusError).code : "HANDLER_FAILED";
    const remedy = parking
      ? `its key "${job.event.key}" is parked, and its later events wait until you replay or drop the letter`
      : "replay it once fixed";
    this.#report("error", code, job, `is now a dead letter (${failure.reason}); ${remedy}`, failure.error);
    return "done";
  }

  /** Shows why a job, and so its key, waits before a start that may be its last. */
  suspected(job: Job, delay: number): void {
    const cause = "The process died, or lost its lease, more than once while it ran this event";
    job.planRetry(cause, this.#connection.now(), delay);
    this.#report("warn", "CRASHED", job, `is a suspect, and waits ${delay} ms`, cause);
  }

  async requeue(job: Job, delay: number, ifRefused: Step): Promise<Step> {
    const now = this.#connection.now();
    if (!(await this.#republisher.requeue(job, delay))) return ifRefused;
    this.requeued.add(job.due ?? now, delay, now);
    return "done";
  }

  #decide(job: Job, outcome: Outcome): Awaitable<Decision> {
    if (job.acked && outcome.kind === "failed") {
      this.#report("error", "HANDLER_FAILED", job, "failed after ctx.ack(), so it is not retried", outcome.error);
    }
    if (job.acked || outcome.kind === "handled") return this.#handled(job);
    // The next owner has the event, and this instance's word on it no longer counts.
    if (job.route.claim.lost.aborted) return "done";
    if (outcome.kind !== "failed") this.#breakers.of(job)?.passedOver(job);
    switch (outcome.kind) {
      case "released":
        return "done";
      case "skipped":
      case "interrupted":
        markForRerun(job);
        return "again";
      case "filtered":
        return this.#drop(job, "filtered");
      case "duplicate":
        return this.#drop(job, "duplicates");
      case "expired":
        return this.#expired(job);
      case "no-handler":
        return this.#unhandled(job);
      case "early":
        return this.#early(job, outcome.missing);
      case "invalid":
        return this.#giveUp(job, "invalid", outcome.error);
      case "failed":
        return job.stage === "handler"
          ? this.#failed(job, outcome.error)
          : this.#giveUp(job, "fallback-failed", outcome.error);
    }
  }

  #handled(job: Job): Decision {
    job.ack();
    if (job.stage === "handler") {
      this.counts.handled++;
      this.#breakers.succeeded(job);
      this.#settings.reporter.emit("onAck", job.event);
    }
    return "done";
  }

  #drop(job: Job, count: keyof Counts): Decision {
    job.ack();
    this.counts[count]++;
    return "done";
  }

  #giveUp(job: Job, reason: Failure["reason"], error: unknown): Decision {
    const toFallback = this.#settings.fallback && (reason === "failed" || reason === "expired");
    job.giveUp(toFallback ? "fallback" : "dead-letter", reason, error);
    this.#breakers.of(job)?.gaveUp(job);
    return "next-stage";
  }

  #expired(job: Job): Decision {
    const { fallback, group, reporter } = this.#settings;
    const message = `${label(job.event, group)} outlived its ttl. To handle such events, raise the ttl or add instances.`;
    const error = new LanebusError("EXPIRED", message);
    this.counts.expired++;
    if (fallback) return this.#giveUp(job, "expired", error);
    job.ack();
    this.#breakers.of(job)?.gaveUp(job);
    reporter.report("warn", error, job.event);
    return "done";
  }

  #failed(job: Job, error: unknown): Awaitable<Decision> {
    const { retry, breaker, reporter } = this.#settings;
    this.counts.failed++;
    reporter.emit("onNack", job.event, error);
    const retryable = this.#ask(job, () => isRetryable(retry, error)) ?? true;
    if (retryable && breaker) this.#breakers.failed(job);
    const excused = retryable && this.#breakers.of(job)?.isOpen;
    const attempt = job.attempts + 1;
    if (!excused) job.spendAttempts(1);
    if (!retryable || (!excused && attempt >= attemptLimit(retry))) {
      if (this.#settings.fallback) this.#report("warn", "HANDLER_FAILED", job, "goes to the fallback", error);
      return this.#giveUp(job, "failed", error);
    }
    const backoff = (): number =>
      this.#ask(job, () => retryDelay(retry, attempt, error)) ?? retryDelay({}, attempt, error);
    const delay = excused ? Math.max(PROBE_INTERVAL, askedDelay(error) ?? 0) : backoff();
    this.#breakers.of(job)?.willRetry(job, delay);
    job.planRetry(error, this.#connection.now(), delay);
    if (mayStoreAttempt(job)) job.route.claim.recordAttempts(job.delivery, Math.max(1, job.attempts));
    this.#report("warn", "HANDLER_FAILED", job, `failed attempt ${attempt}; next in ${Math.round(delay)} ms`, error);
    return this.#later(job, delay);
  }

  /** An event with no place in an order goes back to the broker, so that any instance can take it. */
  #later(job: Job, delay: number): Awaitable<Decision> {
    const here: Step = { wait: "retry", ms: delay };
    return job.lane || job.route.claim.exclusive || this.#settings.external ? here : this.requeue(job, delay, here);
  }

  #unhandled(job: Job): Awaitable<Decision> {
    const { type } = job.event;
    const { external } = this.#settings;
    if (job.delivery.external && !job.listener && !job.route.claim.mustKeep(type)) return this.#drop(job, "filtered");
    const { message, waited } = this.#unknown.meet(job);
    // Without a key, an external event that waits would hold up the whole source.
    if (waited >= NO_HANDLER_WAIT || (external && !external.key)) {
      return this.#giveUp(job, "no-handler", new LanebusError("NO_HANDLER", message));
    }
    const delay = Math.min(Math.max(waited, 250), 10_000, NO_HANDLER_WAIT - waited);
    job.planRetry(message, this.#connection.now(), delay);
    return this.#later(job, delay);
  }

  #early(job: Job, missing: number): Awaitable<Decision> {
    const gapTimeout = job.listener?.gate?.gapTimeout ?? 0;
    const { since } = job.awaitVersion(missing, this.#connection.now());
    const left = gapTimeout - ageOf(this.#connection, since);
    if (left > 0) return { wait: "version", ms: left };
    if ((job.route.parking as Parking | undefined)?.mayHaveMissing(job))
      return { wait: "version", ms: QUEUE_READ_TIME };
    const { key, version } = job.event;
    const remedy = `Publish or replay that version${this.#settings.parkKeys ? "" : ", then replay this one"}.`;
    const message = `Version ${version} of key "${key}" waited ${gapTimeout} ms for the missing version ${missing}. ${remedy}`;
    return this.#giveUp(job, "version-gap", new LanebusError("VERSION_GAP", message));
  }

  /** Calls one of the user's `retry` functions, whose own fault must not decide the event's fate. */
  #ask<T>(job: Job, question: () => T): T | undefined {
    try {
      return question();
    } catch (error) {
      this.#report("error", "HOOK_FAILED", job, "is retried by the defaults, since a retry function threw", error);
      return undefined;
    }
  }

  #report(level: "warn" | "error", code: ErrorCode, job: Job, what: string, cause: unknown): void {
    const { group, reporter } = this.#settings;
    const error = new LanebusError(code, `${label(job.event, group)} ${what}: ${explain(cause)}`, { cause });
    reporter.report(level, error, job.event);
  }
}

function inList(decision: Decision): Decision[] {
  return [decision];
}
