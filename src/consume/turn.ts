import type { LanebusError } from "../errors.ts";
import type { AbortListener } from "../support/abort-watch.ts";
import { inEmptyContext } from "../support/async-context.ts";
import type { Clock } from "../support/clock.ts";
import type { Cancel } from "../support/time.ts";
import type { Job } from "./job.ts";

export type Outcome =
  | { readonly kind: "handled" | "filtered" | "duplicate" | "expired" | "no-handler" | "interrupted" }
  | { readonly kind: "failed" | "invalid"; readonly error: unknown }
  | { readonly kind: "early"; readonly missing: number };

export const HANDLED: Outcome = { kind: "handled" };
export const DUPLICATE: Outcome = { kind: "duplicate" };
export const INTERRUPTED: Outcome = { kind: "interrupted" };

/** How long an aborted handler keeps its key and its slot. */
export const ABORT_GRACE = 30_000;

/** Watches over one run of a handler or a fallback, and sees that it ends exactly once. */
export class Turn {
  readonly job: Job;
  loggedAsSlow = false;
  /** When it began, by the broker's clock. Set once it has been reported as slow. */
  since: number | undefined;
  readonly #onEnd: (job: Job, outcome: Outcome) => void;
  readonly #clock: Clock;
  #controller: AbortController | undefined;
  #abortListeners: AbortListener[] | undefined;
  /** Once aborted, this is the outcome whatever the handler does: it may have returned early, with work undone. */
  #verdict: Outcome | undefined;
  #abortReason: LanebusError | undefined;
  #ended = false;
  #awaitsAck = false;
  #cancelTimeout: Cancel | undefined;
  #cancelAckWait: Cancel | undefined;
  #cancelGrace: Cancel | undefined;

  constructor(job: Job, onEnd: (job: Job, outcome: Outcome) => void, clock: Clock) {
    this.#clock = clock;
    this.job = job;
    this.#onEnd = onEnd;
  }

  get aborted(): boolean {
    return this.#verdict !== undefined;
  }

  /** Made on demand: most handlers never look, and an AbortController costs more than the rest of a turn. */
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
    this.job.ack();
    if (this.#awaitsAck) this.#end(HANDLED);
  }

  /** Stops the turn through no fault of the event's. */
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
    this.#onEnd(this.job, this.#verdict ?? outcome);
  }
}
