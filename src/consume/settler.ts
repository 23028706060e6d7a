import { type ErrorCode, LanebusError } from "../errors.ts";
import type { Awaitable } from "../support/async.ts";
import { explain } from "../support/describe.ts";
import type { Connection } from "../transport/port.ts";
import { type Breaker, PROBE_INTERVAL } from "./breaker.ts";
import type { Failure } from "./failure.ts";
import type { Job } from "./job.ts";
import type { Wait } from "./lanes.ts";
import type { Mover } from "./mover.ts";
import { label } from "./reporter.ts";
import { markForRerun, mayStoreAttempt } from "./rerun.ts";
import { attemptLimit, isRetryable, retryDelay } from "./retry.ts";
import type { ConsumerSettings } from "./settings.ts";
import type { Outcome } from "./turn.ts";

/** What becomes of a job after a turn. `continue` keeps its slot, for its next stage. */
export type Step = "finish" | "continue" | { readonly rest: Wait } | { readonly hold: number };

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

const NO_HANDLER_WAIT = 5 * 60_000;
const MAX_TYPES_REMEMBERED = 1000;
export const BROKER_RETRY_DELAY = 1000;
/** With no lane, nothing announces that a predecessor is done. */
const VERSION_POLL_INTERVAL = 250;

/** The policy: from the outcome of a turn to an ack, a retry, the fallback or a dead letter. */
export class Settler {
  readonly counts: Counts = noCounts();
  readonly #settings: ConsumerSettings;
  readonly #connection: Connection;
  readonly #mover: Mover;
  readonly #breaker: Breaker;
  readonly #unhandledSince = new Map<string, number>();

  constructor(settings: ConsumerSettings, connection: Connection, mover: Mover, breaker: Breaker) {
    this.#settings = settings;
    this.#connection = connection;
    this.#mover = mover;
    this.#breaker = breaker;
  }

  settle(job: Job, outcome: Outcome): Awaitable<Step> {
    if (job.acked && outcome.kind === "failed") {
      this.#report("error", "HANDLER_FAILED", job, "failed after ctx.ack(), so it is not retried", outcome.error);
    }
    if (job.acked || outcome.kind === "handled") return this.#handled(job);
    // The next owner has the event, and this instance's word on it no longer counts.
    if (job.route.claim.lost.aborted) return "finish";
    if (outcome.kind !== "failed") this.#breaker.passedOver(job);
    switch (outcome.kind) {
      case "interrupted":
        markForRerun(job);
        return "finish";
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

  async bury(job: Job): Promise<Step> {
    const failure = job.failure as Failure;
    if (!(await this.#mover.bury(job, failure))) return { rest: BROKER_RETRY_DELAY };
    this.counts.dead++;
    this.#settings.reporter.emit("onDeadLetter", job.event, failure);
    const ours = failure.error instanceof LanebusError && !failure.reason.endsWith("failed");
    const code = ours ? (failure.error as LanebusError).code : "HANDLER_FAILED";
    this.#report("error", code, job, `is now a dead letter (${failure.reason}); replay it once fixed`, failure.error);
    return "finish";
  }

  #handled(job: Job): Step {
    job.ack();
    if (job.stage === "handler") {
      this.counts.handled++;
      this.#breaker.succeeded();
      this.#settings.reporter.emit("onAck", job.event);
    }
    return "finish";
  }

  #drop(job: Job, count: keyof Counts): Step {
    job.ack();
    this.counts[count]++;
    return "finish";
  }

  #giveUp(job: Job, reason: Failure["reason"], error: unknown): Step {
    const toFallback = this.#settings.fallback && (reason === "failed" || reason === "expired");
    job.giveUp(toFallback ? "fallback" : "dead-letter", reason, error);
    this.#breaker.gaveUp(job);
    return "continue";
  }

  #expired(job: Job): Step {
    const { fallback, group, reporter } = this.#settings;
    const message = `${label(job.event, group)} outlived its ttl. To handle such events, raise the ttl or add instances.`;
    const error = new LanebusError("EXPIRED", message);
    this.counts.expired++;
    if (fallback) return this.#giveUp(job, "expired", error);
    job.ack();
    this.#breaker.gaveUp(job);
    reporter.report("warn", error, job.event);
    return "finish";
  }

  #failed(job: Job, error: unknown): Awaitable<Step> {
    const { retry, breaker, reporter } = this.#settings;
    this.counts.failed++;
    reporter.emit("onNack", job.event, error);
    const retryable = this.#ask(job, () => isRetryable(retry, error)) ?? true;
    if (retryable && breaker) this.#breaker.failed(job);
    const excused = retryable && this.#breaker.isOpen;
    const attempt = job.attempts + 1;
    if (!excused) job.attempts = attempt;
    if (!retryable || (!excused && attempt >= attemptLimit(retry))) {
      if (this.#settings.fallback) this.#report("warn", "HANDLER_FAILED", job, "goes to the fallback", error);
      return this.#giveUp(job, "failed", error);
    }
    const backoff = (): number =>
      this.#ask(job, () => retryDelay(retry, attempt, error)) ?? retryDelay({}, attempt, error);
    const delay = excused ? PROBE_INTERVAL : backoff();
    this.#breaker.willRetry(job, delay);
    job.putOff(error, this.#connection.now(), delay);
    if (mayStoreAttempt(job)) job.route.claim.recordAttempts(job.delivery, Math.max(1, job.attempts));
    this.#report("warn", "HANDLER_FAILED", job, `failed attempt ${attempt}; next in ${Math.round(delay)} ms`, error);
    return this.#later(job, delay);
  }

  /** An event with no place in an order goes back to the broker, so that any instance can take it. */
  #later(job: Job, delay: number): Awaitable<Step> {
    if (job.lane || job.route.claim.exclusive || this.#settings.external) return { rest: delay };
    return this.#mover.handBack(job, delay).then((taken) => (taken ? "finish" : { rest: delay }));
  }

  #unhandled(job: Job): Awaitable<Step> {
    const { type } = job.event;
    const { external } = this.#settings;
    if (job.delivery.external && !job.route.claim.mustKeep(type)) return this.#drop(job, "filtered");
    const waited = this.#settings.clock.elapsed() - this.#firstMet(job);
    const message = `No handler here takes "${type}". Deploy one, or unbind the type.`;
    // Without a key, an external event that waits would hold up the whole source.
    if (waited >= NO_HANDLER_WAIT || (external && !external.key)) {
      return this.#giveUp(job, "no-handler", new LanebusError("NO_HANDLER", message));
    }
    const delay = Math.min(Math.max(waited, 250), 10_000, NO_HANDLER_WAIT - waited);
    job.putOff(message, this.#connection.now(), delay);
    return this.#later(job, delay);
  }

  #firstMet(job: Job): number {
    const { type } = job.event;
    const known = this.#unhandledSince.get(type);
    if (known !== undefined) return known;
    if (this.#unhandledSince.size >= MAX_TYPES_REMEMBERED) return -Infinity;
    const now = this.#settings.clock.elapsed();
    this.#unhandledSince.set(type, now);
    const { group, reporter } = this.#settings;
    const message = `${label(job.event, group)} has no handler in this instance. Deploy one within five minutes, or unbind the type.`;
    reporter.report("warn", new LanebusError("NO_HANDLER", message), job.event);
    return now;
  }

  #early(job: Job, missing: number): Awaitable<Step> {
    const gapTimeout = job.listener?.gate?.gapTimeout ?? 0;
    const now = this.#connection.now();
    if (job.gap?.missing !== missing) job.gap = { missing, since: now };
    const left = job.gap.since + gapTimeout - now;
    if (left > 0) return job.lane ? { hold: left } : this.#later(job, Math.min(left, VERSION_POLL_INTERVAL));
    const { key, version } = job.event;
    const message = `Version ${version} of key "${key}" waited ${gapTimeout} ms for the missing version ${missing}. Publish or replay that version, then replay this one.`;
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
