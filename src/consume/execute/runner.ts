import { LanebusError } from "../../errors.ts";
import { type Awaitable, isThenable } from "../../support/async.ts";
import { inEmptyContext } from "../../support/async-context.ts";
import { runLayers } from "../../support/compose.ts";
import type { BatchContext, Handler } from "../handler.ts";
import type { Job } from "../schedule/job.ts";
import type { BatchSettings, ConsumerSettings, Listener } from "../settings.ts";
import { type Attempt, DUPLICATE, HANDLED, INTERRUPTED, isFinished, type Outcome } from "./attempt.ts";
import { JobContext, type Scope } from "./context.ts";
import type { Decoder } from "./decoder.ts";
import { Screening } from "./screening.ts";
import type { GateTransaction, PendingVersions } from "./version-gate.ts";

const SKIPPED: Outcome = { kind: "skipped" };

/** An attempt's transaction, which begins when it is first needed. */
export interface AttemptTransaction extends GateTransaction {
  /** `call` runs the handler, inside any middleware, on the jobs that are not duplicates. */
  run(jobs: readonly Job[], call: (fresh: readonly Job[], scope: Scope) => Awaitable<unknown>): Promise<Outcome>;
  /** Undoes what `run` has not committed. Never rejects. */
  end(): Promise<void>;
}

/** What the inbox does for an attempt. */
export interface Transactions {
  /** Waits for a connection, before the attempt's time starts. */
  withConnection(attempt: Attempt, work: (transaction: AttemptTransaction) => Promise<void>): Promise<void>;
}

/** Runs the user's code for an attempt: it screens each job, and calls the handler or fallback on those that pass. */
export class Runner {
  readonly #settings: ConsumerSettings;
  readonly #decoder: Decoder;
  readonly #screening: Screening;
  readonly #inbox: Transactions | undefined;
  readonly #onCall: ((first: Job) => void) | undefined;

  constructor(settings: ConsumerSettings, decoder: Decoder, inbox?: Transactions, onCall?: (first: Job) => void) {
    this.#settings = settings;
    this.#decoder = decoder;
    this.#screening = new Screening(settings, decoder);
    this.#inbox = inbox;
    this.#onCall = onCall;
  }

  run(attempt: Attempt): void {
    void (this.#inbox ? this.#inbox.withConnection(attempt, (tx) => this.#run(attempt, tx)) : this.#run(attempt));
  }

  /** Never rejects. Steps are awaited only if they return a promise, since each await costs as much as a step. */
  async #run(attempt: Attempt, tx?: AttemptTransaction): Promise<void> {
    const { jobs, screened } = attempt;
    const { timeout } = this.#settings;
    if (timeout !== undefined) attempt.limitTime(timeout, () => timedOut(timeout));
    const versions: PendingVersions | undefined = jobs.length > 1 ? new Map() : undefined;
    let stoppedLane: Job["lane"];
    for (let index = 0; index < jobs.length; index++) {
      const job = jobs[index] as Job;
      let outcome: Outcome | undefined = SKIPPED;
      try {
        if (!attempt.aborted && !(stoppedLane && job.lane === stoppedLane)) {
          const screening = versions
            ? this.#screenApart(job, versions, tx)
            : this.#screening.screen(job, undefined, tx);
          outcome = isThenable(screening) ? await screening : screening;
        }
      } catch (error) {
        outcome = { kind: "failed", error };
      }
      if (outcome && !isFinished(outcome)) stoppedLane = job.lane;
      screened[index] = outcome;
    }
    const passed = this.#passed(attempt);
    let outcome = HANDLED;
    try {
      if (passed.length > 0 && tx) outcome = await this.#callInInbox(tx, attempt, passed);
      else if (passed.length > 0) await this.#call(attempt, passed, this.#settings);
    } catch (error) {
      outcome = { kind: "failed", error };
    }
    if (tx) await tx.end();
    attempt.returned(outcome);
  }

  /** What one event's filter enters must not reach the next of its batch. */
  #screenApart(job: Job, versions: PendingVersions, tx?: GateTransaction): Awaitable<Outcome | undefined> {
    return inEmptyContext(() => this.#screening.screen(job, versions, tx));
  }

  /** Screening may have taken long enough for a route to close. */
  #passed({ jobs, screened, aborted }: Attempt): readonly Job[] {
    for (let index = 0; index < jobs.length; index++) {
      const { route, stage } = jobs[index] as Job;
      // A fallback finishes what a handler began, so it still starts on a route that is only draining.
      if (!route.claim.held() || aborted || (stage !== "fallback" && route.closed)) screened[index] ??= INTERRUPTED;
    }
    return screened.some(Boolean) ? jobs.filter((_, index) => !screened[index]) : jobs;
  }

  #callInInbox(tx: AttemptTransaction, attempt: Attempt, passed: readonly Job[]): Promise<Outcome> {
    return tx.run(passed, (fresh, scope) => {
      const called = new Set(fresh);
      for (const [index, job] of attempt.jobs.entries()) if (!called.has(job)) attempt.screened[index] ??= DUPLICATE;
      return this.#call(attempt, fresh, scope);
    });
  }

  #call(attempt: Attempt, jobs: readonly Job[], scope: Scope): Awaitable<unknown> {
    const { group, ackWait, fallback, middleware, reporter } = this.#settings;
    const first = jobs[0] as Job;
    if (first.stage === "handler") {
      this.#onCall?.(attempt.jobs[0]);
      if (ackWait !== undefined) attempt.requireAck(ackWait, () => notAcked(ackWait));
      for (const job of jobs) {
        job.markTried();
        reporter.emit("onEvent", job.event);
      }
    }
    const single = first.stage === "handler" ? first.listener?.handler : fallback;
    if (!single) return this.#callBatch(attempt, jobs, scope);
    const handler: Handler = watched(single, scope);
    const ctx = new JobContext(attempt, first, group, this.#decoder, scope);
    scope.extend?.(ctx);
    return middleware.length === 0 ? handler(ctx.data, ctx) : runLayers(middleware, ctx, () => handler(ctx.data, ctx));
  }

  #callBatch(attempt: Attempt, jobs: readonly Job[], scope: Scope): Awaitable<unknown> {
    const { group, batchMiddleware } = this.#settings;
    const { handler } = (attempt.jobs[0].listener as Listener).batch as BatchSettings;
    const events = jobs.map((job) => new JobContext(attempt, job, group, this.#decoder, scope));
    const batch: BatchContext = {
      group,
      events,
      tx: scope.tx,
      get signal() {
        return attempt.signal;
      },
    };
    const items = events.map(({ data }) => data);
    return runLayers(batchMiddleware, batch, () => watched(handler, scope)(items, batch));
  }
}

function watched<Data, Ctx>(handler: (data: Data, ctx: Ctx) => Awaitable<unknown>, { watch }: Scope): typeof handler {
  return watch ? (data, ctx) => watch(() => handler(data, ctx)) : handler;
}

function timedOut(timeout: number): LanebusError {
  return new LanebusError("HANDLER_TIMEOUT", `The handler ran for over ${timeout} ms. Speed it up, or raise timeout.`);
}

function notAcked(ackWait: number): LanebusError {
  return new LanebusError("ACK_TIMEOUT", `ctx.ack() was not called in ${ackWait} ms. Call it, or raise ackWait.`);
}
