import type { LanebusError } from "../../errors.ts";
import type { AbortListener } from "../../support/abort-watch.ts";
import { inEmptyContext } from "../../support/async-context.ts";
import type { Clock } from "../../support/clock.ts";
import type { Cancel } from "../../support/time.ts";
import type { Jobs } from "../schedule/job.ts";

/**
 * - `interrupted`: stopped or never started, through no fault of the event's.
 * - `released`: the broker has taken the delivery back.
 * - `skipped`: left out of a batch, because an earlier event of its key was.
 */
export type Outcome =
  | { readonly kind: "handled" | "filtered" | "duplicate" | "expired" | "no-handler" }
  | { readonly kind: "interrupted" | "released" | "skipped" }
  | { readonly kind: "failed" | "invalid"; readonly error: unknown }
  | { readonly kind: "early"; readonly missing: number };

export const HANDLED: Outcome = { kind: "handled" };
export const DUPLICATE: Outcome = { kind: "duplicate" };
export const INTERRUPTED: Outcome = { kind: "interrupted" };

/** Whether all that is left to do is an ack. */
export function isFinished({ kind }: Outcome): boolean {
  return kind === "handled" || kind === "filtered" || kind === "duplicate";
}

/** How long an aborted handler keeps its key and its slot. */
export const ABORT_GRACE = 30_000;

/** One run of a handler or a fallback, for one job or a batch. It ends exactly once, whatever the user's code does. */
export class Attempt {
  readonly jobs: Jobs;
  /** For each job that has been screened: its own outcome, or undefined if it goes to the handler. */
  readonly screened: (Outcome | undefined)[];
  readonly #onEnd: (attempt: Attempt, outcome: Outcome) => void;
  readonly #clock: Clock;
  #controller: AbortController | undefined;
  #abortListeners: AbortListener[] | undefined;
  /** Once aborted, this is the outcome whatever the handler does: it may have returned early, with work undone. */
  #verdict: Outcome | undefined;
  #abortReason: LanebusError | undefined;
  #ended = false;
  #endListener: (() => void) | undefined;
  #awaitsAck = false;
  #cancelTimeout: Cancel | undefined;
  #cancelAckWait: Cancel | undefined;
  #cancelGrace: Cancel | undefined;

  constructor(jobs: Jobs, onEnd: (attempt: Attempt, outcome: Outcome) => void, clock: Clock) {
    this.#clock = clock;
    this.jobs = jobs;
    this.screened = new Array(jobs.length);
    this.#onEnd = onEnd;
  }

  get aborted(): boolean {
    return this.#verdict !== undefined;
  }

  /** Made on demand: most handlers never look, and an AbortController costs more than the rest of an attempt. */
  get signal(): AbortSignal {
    if (!this.#controller) {
      this.#controller = new AbortController();
      if (this.#abortReason) this.#controller.abort(this.#abortReason);
    }
    return this.#controller.signal;
  }

  /** The listener is called before those of `signal`. */
  watchAbort(listener: AbortListener): void {
    if (this.#abortReason) listener(this.#abortReason);
    else if (this.#abortListeners) this.#abortListeners.push(listener);
    else this.#abortListeners = [listener];
  }

  /** An aborted attempt ends after its grace, though the user's code may never return. It takes one listener. */
  watchEnd(listener: () => void): void {
    this.#endListener = listener;
  }

  limitTime(ms: number, timedOut: () => LanebusError): void {
    this.#cancelTimeout = this.#clock.after(ms, () => this.#fail(timedOut()));
  }

  requireAck(ms: number, timedOut: () => LanebusError): void {
    this.#cancelAckWait = this.#clock.after(ms, () => this.#fail(timedOut()));
  }

  ack(): void {
    if (!this.#cancelAckWait || this.#ended || this.aborted) return;
    this.#cancelAckWait();
    this.#cancelAckWait = undefined;
    this.jobs[0].ack();
    if (this.#awaitsAck) this.#end(HANDLED);
  }

  /** Stops the attempt through no fault of the event's. */
  interrupt(reason: LanebusError, grace: number): void {
    this.#abort(reason, INTERRUPTED, grace);
  }

  /** The user's code has returned or thrown. */
  returned(outcome: Outcome): void {
    if (outcome === HANDLED && this.#cancelAckWait && !this.aborted) {
      this.#awaitsAck = true;
      this.#cancelTimeout?.();
    } else this.#end(outcome);
  }

  #fail(error: LanebusError): void {
    if (!this.aborted) this.#abort(error, { kind: "failed", error }, ABORT_GRACE);
  }

  #abort(reason: LanebusError, verdict: Outcome, grace: number): void {
    if (this.#ended) return;
    this.#verdict ??= verdict;
    this.#abortReason ??= reason;
    for (const listener of this.#abortListeners?.splice(0) ?? []) listener(reason);
    inEmptyContext(() => this.#controller?.abort(reason));
    this.#cancelGrace?.();
    if (this.#awaitsAck || grace === 0) this.#end(verdict);
    else this.#cancelGrace = this.#clock.after(grace, () => this.#end(verdict));
  }

  #end(outcome: Outcome): void {
    if (this.#ended) return;
    this.#ended = true;
    this.#cancelTimeout?.();
    this.#cancelAckWait?.();
    this.#cancelGrace?.();
    this.#endListener?.();
    this.#onEnd(this, this.#verdict ?? outcome);
  }
}
