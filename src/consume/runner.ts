import { LanebusError } from "../errors.ts";
import { type EventDefinition, versionOf } from "../event/define.ts";
import { schemaMismatch } from "../event/schema.ts";
import type { Inbox } from "../store/inbox.ts";
import { type Awaitable, andThen, isThenable } from "../support/async.ts";
import { runLayers } from "../support/compose.ts";
import { type BatchContext, type Scope, TurnContext } from "./context.ts";
import type { RateLimit } from "./flow/rate-limit.ts";
import type { Intake } from "./intake.ts";
import type { Job } from "./job.ts";
import { awaitedRerun } from "./rerun.ts";
import type { BatchSettings, ConsumerSettings, Handler, Listener } from "./settings.ts";
import { HANDLED, INTERRUPTED, type Outcome, type Turn } from "./turn.ts";
import { judgeVersion, type PendingVersions } from "./version-gate.ts";

/** Runs the user's code for a turn: schema, filters, version gate, and then the handler or the fallback. */
export class Runner {
  readonly #settings: ConsumerSettings;
  readonly #limit: RateLimit | undefined;
  readonly #intake: Intake;

  constructor(settings: ConsumerSettings, intake: Intake, limit: RateLimit | undefined) {
    this.#settings = settings;
    this.#limit = limit;
    this.#intake = intake;
  }

  perform(turn: Turn): Promise<void> {
    const { inbox } = this.#settings;
    return inbox ? inbox.inSlot(turn, () => this.#perform(turn)) : this.#perform(turn);
  }

  /** With an inbox, a batch too waits for a connection before its time starts. */
  performBatch(turn: Turn, work: () => Promise<void>): Promise<void> {
    return this.#settings.inbox?.inSlot(turn, work) ?? work();
  }

  limitTime(turn: Turn): void {
    const { timeout } = this.#settings;
    if (timeout !== undefined) turn.limitTime(timeout, () => timedOut(timeout));
  }

  /** All that comes before the handler. Undefined lets the job through. */
  screen(job: Job, pending?: PendingVersions): Awaitable<Outcome | undefined> {
    if (job.eventUsed) job.event = this.#intake.read(job.delivery, job.note);
    job.eventUsed = true;
    const { listener } = job;
    if (!listener) return { kind: "no-handler" };
    const checked = listener.definition && this.#validate(job, listener.definition);
    if (job.stage !== "handler") return checked;
    if (isThenable(checked)) return this.#judgeAfter(checked, job, pending);
    if (checked) return checked;
    return this.#settings.filter || listener.filter || listener.gate ? this.#judge(job, pending) : this.#expiry(job);
  }

  /** The jobs have one listener, and have been screened. `onCall` hears which of them the inbox lets through. */
  async handleBatch(turn: Turn, jobs: readonly Job[], onCall?: (jobs: readonly Job[]) => void): Promise<Outcome> {
    const { inbox } = this.#settings;
    const call = (fresh: readonly Job[], scope: Scope): Awaitable<unknown> => {
      onCall?.(fresh);
      return this.#callBatch(turn, fresh, scope);
    };
    if (inbox) return inbox.run(turn, jobs, call);
    await call(jobs, this.#settings);
    return HANDLED;
  }

  /** Never rejects. Steps are awaited only if they return a promise, since each await costs as much as a step. */
  async #perform(turn: Turn): Promise<void> {
    const { job } = turn;
    const { fallback, inbox } = this.#settings;
    let outcome: Outcome | undefined;
    this.limitTime(turn);
    try {
      const screened = this.screen(job);
      outcome = isThenable(screened) ? await screened : screened;
      if (!outcome && !mayStart(turn)) outcome = INTERRUPTED;
      const handler = job.stage === "handler" ? job.listener?.handler : fallback;
      if (!handler) outcome ??= await this.handleBatch(turn, [job]);
      else if (inbox) outcome ??= await this.#callInInbox(inbox, turn, handler);
      else if (!outcome) await this.#call(turn, handler, this.#settings);
    } catch (error) {
      outcome = { kind: "failed", error };
    }
    turn.returned(outcome ?? HANDLED);
  }

  #validate({ event }: Job, definition: EventDefinition): Awaitable<Outcome | undefined> {
    const accept = (data: unknown): Outcome | undefined => {
      event.data = data;
      try {
        event.version ??= versionOf(definition, data);
        return undefined;
      } catch (error) {
        return { kind: "invalid", error };
      }
    };
    if (!definition.schema) return accept(event.data);
    return andThen(definition.schema["~standard"].validate(event.data), (result) =>
      result.issues ? { kind: "invalid", error: schemaMismatch(event.type, result.issues) } : accept(result.value),
    );
  }

  /** Apart from `screen`, where a closure would cost every event an allocation. */
  #judgeAfter(
    checked: PromiseLike<Outcome | undefined>,
    job: Job,
    pending?: PendingVersions,
  ): Awaitable<Outcome | undefined> {
    return checked.then((outcome) => outcome ?? this.#judge(job, pending));
  }

  async #judge(job: Job, pending?: PendingVersions): Promise<Outcome | undefined> {
    const { filter } = this.#settings;
    const { event, tried } = job;
    const listener = job.listener as Listener;
    if (filter && !(await filter(event))) return { kind: "filtered" };
    if (listener.filter && !(await listener.filter(event))) return { kind: "filtered" };
    return (
      this.#expiry(job) ?? (listener.gate && outcomeOf(job, await judgeVersion(listener.gate, event, tried, pending)))
    );
  }

  #expiry(job: Job): Outcome | undefined {
    const ttl = Math.min(job.event.ttl ?? Infinity, this.#settings.ttl ?? Infinity);
    if (ttl === Infinity || job.note?.replayed) return undefined;
    return (this.#intake.lagOf(job) ?? 0) > ttl ? { kind: "expired" } : undefined;
  }

  #callInInbox(inbox: Inbox, turn: Turn, handler: Handler): Promise<Outcome> {
    return inbox.run(turn, [turn.job], (_, scope) => this.#call(turn, watched(handler, scope), scope));
  }

  #call(turn: Turn, handler: Handler, scope: Scope): Awaitable<unknown> {
    const { job } = turn;
    const { ackWait, middleware, reporter } = this.#settings;
    const ctx = new TurnContext(turn, job, this.#settings, this.#intake, scope);
    if (job.stage === "handler") {
      job.tried = "here";
      this.#limit?.spend(job);
      if (ackWait !== undefined) turn.requireAck(ackWait, () => notAcked(ackWait));
      reporter.emit("onEvent", job.event);
    }
    return middleware.length === 0 ? handler(ctx.data, ctx) : runLayers(middleware, ctx, () => handler(ctx.data, ctx));
  }

  #callBatch(turn: Turn, jobs: readonly Job[], scope: Scope): Awaitable<unknown> {
    const { group, batchMiddleware, reporter } = this.#settings;
    const { handler } = (turn.job.listener as Listener).batch as BatchSettings;
    const events = jobs.map((job) => new TurnContext(turn, job, this.#settings, this.#intake, scope));
    const batch: BatchContext = {
      group,
      events,
      tx: scope.tx,
      get signal() {
        return turn.signal;
      },
    };
    this.#limit?.spend(turn.job);
    for (const job of jobs) {
      job.tried = "here";
      reporter.emit("onEvent", job.event);
    }
    const items = events.map(({ data }) => data);
    return runLayers(batchMiddleware, batch, () => watched(handler, scope)(items, batch));
  }
}

function watched<Data, Ctx>(handler: (data: Data, ctx: Ctx) => Awaitable<unknown>, { watch }: Scope): typeof handler {
  return watch ? (data, ctx) => watch(() => handler(data, ctx)) : handler;
}

/** A fallback finishes what a handler began, so it still starts on a route that is only draining. */
function mayStart(turn: Turn): boolean {
  const { route, stage } = turn.job;
  return route.claim.held() && !turn.aborted && (stage === "fallback" || !route.closed);
}

function outcomeOf(job: Job, verdict: Awaited<ReturnType<typeof judgeVersion>>): Outcome | undefined {
  const { reruns } = job.route;
  if (typeof verdict === "object") return { kind: "early", missing: verdict.missing };
  const missing = verdict === "handle" ? awaitedRerun(job) : undefined;
  if (missing !== undefined) return { kind: "early", missing };
  if (verdict === "handle") reruns.passed(job);
  else if (reruns.includes(job)) job.tried = "here";
  else return { kind: verdict };
  return undefined;
}

function timedOut(timeout: number): LanebusError {
  return new LanebusError("HANDLER_TIMEOUT", `The handler ran for over ${timeout} ms. Speed it up, or raise timeout.`);
}

function notAcked(ackWait: number): LanebusError {
  return new LanebusError("ACK_TIMEOUT", `ctx.ack() was not called in ${ackWait} ms. Call it, or raise ackWait.`);
}
