import type { Attempt } from "../consume/execute/attempt.ts";
import type { AttemptTransaction, Transactions } from "../consume/execute/runner.ts";
import type { PublishFn } from "../consume/settings.ts";
import { ConnectionShare } from "../inbox/connection-share.ts";
import { OwnTransaction } from "../inbox/own-transaction.ts";
import type { InboxOwner, OrmAdapter, SagaQuery, SagaStep, StepResult, StoreSession } from "../port/store.ts";
import { gather } from "../support/gather.ts";
import { Fences } from "./fences.ts";
import type { StateCodec } from "./state.ts";
import { type Commit, Step, type StepServices } from "./step.ts";
import type { Timers } from "./timers.ts";

export interface StepsSettings {
  readonly saga: string;
  readonly session: StoreSession;
  /** The saga's option. If it is set, every step has a transaction of its own. */
  readonly inbox: boolean | OrmAdapter | undefined;
  readonly codec: StateCodec;
  readonly timers: Timers;
  readonly timerNames: ReadonlySet<string>;
  readonly publish: PublishFn;
  /** Called when rows have gone into the outbox. */
  nudge(): void;
}

function bytesOf({ step: { state = "", set, publishes } }: Commit): number {
  return [...set, ...publishes.map(({ row }) => row)].reduce((sum, { body }) => sum + body.length, state.length);
}

/** Runs a saga's attempts as steps. Those that are ready at once share a read, and share a commit. */
export class Steps implements Transactions {
  /** The most steps that can run at once. */
  readonly size: number;
  readonly #settings: StepsSettings;
  readonly #services: StepServices;
  readonly #newTransaction: (attempt: Attempt) => OwnTransaction;
  #owner: InboxOwner;

  private constructor(settings: StepsSettings, share: ConnectionShare, orm: OrmAdapter | undefined) {
    const { saga, session, inbox } = settings;
    this.size = inbox ? share.size : Infinity;
    this.#settings = settings;
    this.#owner = { group: saga, incarnation: "" };
    this.#newTransaction = (attempt) => new OwnTransaction(attempt, share, () => session.inbox.begin(this.#owner, orm));
    this.#services = {
      ...settings,
      outbox: session.outbox,
      opensAtOnce: Boolean(inbox),
      fences: new Fences(session.sagas, saga),
      load: gather((queries: SagaQuery[]) => session.sagas.load(this.#owner, queries)),
      commitShared: gather((commits) => this.#commitAll(commits), bytesOf),
      commitIn: async (client, step) => (await session.sagas.commit(this.#owner, [step], client))[0] as StepResult,
    };
  }

  static async open(settings: StepsSettings): Promise<Steps> {
    const orm = typeof settings.inbox === "object" ? settings.inbox : undefined;
    return new Steps(settings, ConnectionShare.of(await settings.session.inbox.capacity(orm)), orm);
  }

  /** The states outlive a reset, so the ids must too, or history that is read again would be applied twice. */
  readonly enter = async (): Promise<void> => {
    this.#owner = await this.#settings.session.inbox.enter(this.#settings.saga, undefined);
  };

  async withConnection(attempt: Attempt, work: (transaction: AttemptTransaction) => Promise<void>): Promise<void> {
    const own = this.#newTransaction(attempt);
    if (this.#services.opensAtOnce) await own.reserve();
    await work(new Step(attempt, own, this.#services));
  }

  /** A step may have lost its partition while it waited for the last commit. */
  async #commitAll(commits: readonly Commit[]): Promise<StepResult[]> {
    const steps: SagaStep[] = commits.flatMap(({ step, isOurs }) => (isOurs() ? step : []));
    const results = steps.length > 0 ? await this.#settings.session.sagas.commit(this.#owner, steps) : [];
    const resultOf = new Map(steps.map((step, index) => [step, results[index]]));
    return commits.map(({ step }) => resultOf.get(step) ?? "stale");
  }
}
