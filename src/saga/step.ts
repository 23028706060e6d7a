import { type Attempt, DUPLICATE, HANDLED, INTERRUPTED, type Outcome } from "../consume/execute/attempt.ts";
import type { Scope } from "../consume/execute/context.ts";
import type { AttemptTransaction } from "../consume/execute/runner.ts";
import type { Context, VersionContext } from "../consume/handler.ts";
import type { Job } from "../consume/schedule/job.ts";
import type { PublishFn } from "../consume/settings.ts";
import { PermanentError } from "../errors.ts";
import { timerNameOf } from "../event/names.ts";
import { type OwnTransaction, retryIfUnavailable } from "../inbox/own-transaction.ts";
import { runHandler } from "../inbox/unit-of-work.ts";
import { HeldRows } from "../outbox/held-rows.ts";
import type {
  Fence,
  HandlerTransaction,
  OutboxTable,
  SagaQuery,
  SagaRecord,
  SagaStep,
  StepResult,
  StoredTimer,
  Transaction,
} from "../port/store.ts";
import type { Awaitable } from "../support/async.ts";
import { newToken } from "../support/token.ts";
import { Draft } from "./draft.ts";
import type { Fences } from "./fences.ts";
import type { StateCodec } from "./state.ts";
import type { Timers } from "./timers.ts";

export interface Commit {
  readonly step: SagaStep;
  isOurs(): boolean;
}

/** What a saga's steps share. */
export interface StepServices {
  readonly saga: string;
  readonly outbox: OutboxTable;
  readonly codec: StateCodec;
  readonly timers: Timers;
  readonly timerNames: ReadonlySet<string>;
  readonly fences: Fences;
  readonly publish: PublishFn;
  /** Whether `ctx.tx` is the store's or an ORM's own transaction, and not one that opens at its first query. */
  readonly opensAtOnce: boolean;
  nudge(): void;
  load(query: SagaQuery): Promise<SagaRecord>;
  commitShared(commit: Commit): Promise<StepResult>;
  commitIn(client: Transaction, step: SagaStep): Promise<StepResult>;
}

type Call = (fresh: readonly Job[], scope: Scope) => Awaitable<unknown>;

interface Reading {
  readonly query: SagaQuery;
  readonly record: SagaRecord;
  readonly fence: Fence | undefined;
}

const CLEARED: Outcome = { kind: "filtered" };
const OUTCOMES: Record<StepResult, Outcome> = { committed: HANDLED, duplicate: DUPLICATE, stale: INTERRUPTED };

/** One attempt of a saga: it reads the key, lets the handler change a draft, and commits that if nothing has moved. */
export class Step implements AttemptTransaction {
  readonly #attempt: Attempt;
  readonly #job: Job;
  readonly #own: OwnTransaction;
  readonly #services: StepServices;
  readonly #onDemand: HandlerTransaction = { query: (...args) => this.#query(...args) };
  readonly #held: HeldRows;
  #hasQueried = false;

  constructor(attempt: Attempt, own: OwnTransaction, services: StepServices) {
    this.#attempt = attempt;
    this.#job = attempt.jobs[0];
    this.#own = own;
    this.#services = services;
    this.#held = new HeldRows(services.outbox, this.#onDemand, async () => (await own.open()).client);
    attempt.watchAbort(() => this.#held.close());
  }

  async open(): Promise<VersionContext> {
    if (!this.#services.opensAtOnce) return { tx: this.#onDemand };
    return { tx: (await this.#own.open()).tx as HandlerTransaction };
  }

  async run(_: readonly Job[], call: Call): Promise<Outcome> {
    const { event } = this.#job;
    const { key, id, type } = event;
    if (key === undefined) {
      throw new PermanentError(
        `Saga "${this.#services.saga}" keeps a state for each key, and this "${type}" has none. Give it a key in defineEvent() or publish().`,
      );
    }
    const timer = timerNameOf(type);
    if (timer) await this.#services.timers.stopping(id);
    // A timer needs no record in the inbox, since its step clears it.
    const reading = await this.#read(key, timer ? undefined : event).catch(retryIfUnavailable);
    if (!reading) return INTERRUPTED;
    const { isHandled, timers, state } = reading.record;
    if (isHandled) return DUPLICATE;
    // Of a timer that was given up on, only the dead letter may run, and not the copies that were on their way.
    const mayRun = (stored: StoredTimer): boolean => !stored.isStopped || this.#job.note?.replayed === true;
    if (timer && !timers.some((stored) => stored.id === id && mayRun(stored))) return CLEARED;
    const draft = new Draft(await this.#services.codec.read(key, state), timers, timer);
    try {
      if (await this.#handle(draft, call)) return await this.#commit(reading, draft);
      // Middleware that swallows an error settles the event, but half of a handler's work is never saved.
      if (this.#own.mustRestart || !this.#isOurs()) return INTERRUPTED;
      await this.#services.timers.remove(event).catch(retryIfUnavailable);
      return HANDLED;
    } catch (error) {
      if (this.#own.mustRestart) return INTERRUPTED;
      throw error;
    }
  }

  end(): Promise<void> {
    this.#held.close();
    return this.#own.end();
  }

  /** Undefined if the partition is gone. */
  async #read(key: string, event: SagaQuery["event"]): Promise<Reading | undefined> {
    const { load, fences } = this.#services;
    const { route } = this.#job;
    const { partition } = route.claim;
    const query = { key, partition, event };
    if (partition === undefined) return { query, record: await load(query), fence: undefined };
    for (;;) {
      const seen = fences.latest(partition);
      const record = seen && (await load(query));
      // A handover moves a running job to another route, from which it must not take the fence back.
      if (!this.#isOurs() || this.#job.route !== route) return undefined;
      if (record && record.holder === seen.holder) return { query, record, fence: seen };
      await fences.take(partition, seen);
    }
  }

  /** Tells whether the handler ran to its end. */
  async #handle(draft: Draft, call: Call): Promise<boolean> {
    const { publish, timerNames, opensAtOnce } = this.#services;
    const transaction = opensAtOnce ? await this.#own.open() : undefined;
    if (!this.#isOurs()) return false;
    const tx = (transaction?.tx ?? this.#onDemand) as HandlerTransaction;
    const extend = (ctx: Context): void => draft.attachTo(ctx, timerNames, () => this.#held.checkOpen());
    // Held rows would fall behind those that the handler publishes with the transaction itself as `tx`.
    return runHandler(transaction ?? { client: this.#onDemand }, { tx, publish, extend }, (scope) =>
      call([this.#job], scope),
    );
  }

  async #commit({ query: { key, event }, record, fence }: Reading, draft: Draft): Promise<Outcome> {
    const { codec, timers, nudge } = this.#services;
    this.#held.close();
    if (this.#hasQueried) await this.#held.renewClaims().catch(retryIfUnavailable);
    const publishes = this.#held.take();
    const state = await codec.write(key, draft.state);
    const step: SagaStep = {
      key,
      fence,
      event,
      expected: record.version,
      version: state !== undefined || draft.hasTimers ? newToken() : undefined,
      state,
      clear: draft.cleared,
      set: [...draft.set].map(([name, due]) => timers.create(name, due, this.#job.event)),
      publishes,
    };
    const result = await this.#store(step).catch(retryIfUnavailable);
    if (result === "committed") {
      timers.committed(step.set);
      if (publishes.length > 0 || this.#own.opened) nudge();
    }
    return OUTCOMES[result];
  }

  async #store(step: SagaStep): Promise<StepResult> {
    const { commitShared, commitIn } = this.#services;
    if (!this.#own.opened) return commitShared({ step, isOurs: this.#isOurs });
    const transaction = await this.#own.opened;
    if (transaction.mustRestart || !this.#isOurs()) return "stale";
    const result = await commitIn(transaction.client, step);
    if (result !== "committed") return result;
    if (!this.#isOurs()) return "stale";
    await transaction.commit();
    return result;
  }

  async #query<Row>(text: string, values?: unknown[]): Promise<{ rows: Row[]; rowCount: number | null }> {
    this.#held.checkOpen();
    this.#hasQueried = true;
    return ((await this.#own.open()).tx as HandlerTransaction).query(text, values);
  }

  readonly #isOurs = (): boolean => !this.#attempt.aborted && this.#job.route.claim.held();
}
