import { type Attempt, DUPLICATE, HANDLED, INTERRUPTED, type Outcome } from "../consume/execute/attempt.ts";
import type { Scope } from "../consume/execute/context.ts";
import type { AttemptTransaction } from "../consume/execute/runner.ts";
import type { VersionContext } from "../consume/handler.ts";
import type { Job } from "../consume/schedule/job.ts";
import type { PublishFn } from "../consume/settings.ts";
import { PermanentError } from "../errors.ts";
import type { EventIdentity, HandlerTransaction, InboxTransaction } from "../port/store.ts";
import type { Awaitable } from "../support/async.ts";
import { type OwnTransaction, retryIfUnavailable } from "./own-transaction.ts";
import { Publishes } from "./publishes.ts";

function identityOf({ event, delivery, note }: Job): EventIdentity {
  const external = delivery.external ?? note?.external;
  if (!external?.anonymous || event.id !== external.id) return event;
  throw new PermanentError("The message has no id, so the inbox cannot know a repeat. Return one from decode().");
}

/** The engine only passes it on. Its type is known to the group that was defined with it. */
function txOf({ tx }: InboxTransaction): HandlerTransaction {
  return tx as HandlerTransaction;
}

/** Makes `call` with a scope whose publishes go into the transaction. Tells whether the handler ran to its end. */
export async function runHandler(
  transaction: Pick<InboxTransaction, "client" | "within">,
  scope: Omit<Scope, "watch"> & { readonly tx: HandlerTransaction },
  call: (scope: Scope) => Awaitable<unknown>,
): Promise<boolean> {
  const publishes = new Publishes(scope.publish, { tx: scope.tx, client: transaction.client });
  let threw = false;
  const watch = async (handler: () => Awaitable<unknown>): Promise<void> => {
    threw = true;
    await handler();
    threw = false;
  };
  try {
    const handle = (): Awaitable<unknown> => call({ ...scope, publish: publishes.publish, watch });
    await (transaction.within ? transaction.within(handle) : handle());
    if (!threw) await publishes.written().catch(retryIfUnavailable);
    return !threw;
  } finally {
    publishes.close();
  }
}

/** What one attempt commits together: the record of its events, its handler's writes, and its publishes. */
export class UnitOfWork implements AttemptTransaction {
  readonly #attempt: Attempt;
  readonly #own: OwnTransaction;
  readonly #publish: PublishFn;

  constructor(attempt: Attempt, own: OwnTransaction, publish: PublishFn) {
    this.#attempt = attempt;
    this.#own = own;
    this.#publish = publish;
  }

  /** Records nothing yet, since the version gate may hold some of a batch back. */
  async open(): Promise<VersionContext> {
    return { tx: txOf(await this.#own.open()) };
  }

  async run(jobs: readonly Job[], call: (fresh: readonly Job[], scope: Scope) => Awaitable<unknown>): Promise<Outcome> {
    const identities = jobs.map(identityOf);
    const transaction = await this.#own.begin();
    const recorded = await transaction.record(identities).catch(retryIfUnavailable);
    if (recorded.size === 0) return DUPLICATE;
    try {
      if (!this.#isOurs(jobs)) return INTERRUPTED;
      const fresh = jobs.filter((_, index) => recorded.has(index));
      const scope = { tx: txOf(transaction), publish: this.#publish };
      const hasRun = await runHandler(transaction, scope, (inner) => call(fresh, inner));
      if (transaction.mustRestart || !this.#isOurs(jobs)) return INTERRUPTED;
      // Middleware that swallows an error settles the event, but half of a handler's work is never saved.
      if (hasRun) await transaction.commit().catch(retryIfUnavailable);
      return HANDLED;
    } catch (error) {
      if (transaction.mustRestart) return INTERRUPTED;
      throw error;
    }
  }

  end(): Promise<void> {
    return this.#own.end();
  }

  #isOurs(jobs: readonly Job[]): boolean {
    return !this.#attempt.aborted && jobs.every(({ route }) => route.claim.held());
  }
}
