import { type Attempt, DUPLICATE, HANDLED, INTERRUPTED, type Outcome } from "../consume/execute/attempt.ts";
import type { Scope } from "../consume/execute/context.ts";
import type { Reporter } from "../consume/observe/reporter.ts";
import type { Job } from "../consume/schedule/job.ts";
import type { PublishFn } from "../consume/settings.ts";
import { hasCode, PermanentError, RetryableError } from "../errors.ts";
import { asBrokerError } from "../port/errors.ts";
import type { EventIdentity, InboxOwner, InboxTable } from "../port/store.ts";
import { type Awaitable, onAbort } from "../support/async.ts";
import { afterUnref, sleep } from "../support/time.ts";
import { ConnectionShare } from "./connection-share.ts";
import { Publishes } from "./publishes.ts";

const SHORTEST_SWEEP_INTERVAL = 1000;
const LONGEST_SWEEP_INTERVAL = 60_000;

/** `retry.when` is written for the handler's errors, and must not give up on an event because the database was away. */
function retryIfUnavailable(error: unknown): never {
  throw hasCode(error, "UNAVAILABLE") ? new RetryableError(error.message, { cause: error }) : error;
}

function isOurs(attempt: Attempt, jobs: readonly Job[]): boolean {
  return !attempt.aborted && jobs.every(({ route }) => route.claim.held());
}

function identityOf({ event, delivery, note }: Job): EventIdentity {
  const external = delivery.external ?? note?.external;
  if (!external?.anonymous || event.id !== external.id) return event;
  throw new PermanentError("The message has no id, so the inbox cannot know a repeat. Return one from decode().");
}

/** Runs a group's handlers, each in a transaction that also records the ids of its events. */
export class Inbox {
  readonly #table: InboxTable;
  readonly #publish: PublishFn;
  readonly #share: ConnectionShare;
  #owner: InboxOwner;

  private constructor(table: InboxTable, group: string, publish: PublishFn, share: ConnectionShare) {
    this.#table = table;
    this.#owner = { group, incarnation: "" };
    this.#publish = publish;
    this.#share = share;
  }

  static async open(table: InboxTable, group: string, publish: PublishFn): Promise<Inbox> {
    return new Inbox(table, group, publish, ConnectionShare.of(await table.capacity()));
  }

  /** The most handlers that can run at once. */
  get size(): number {
    return this.#share.size;
  }

  /** Call at each join: a group that was paused may have been deleted and created again meanwhile. */
  readonly enter = async (incarnation: string | undefined): Promise<void> => {
    this.#owner = await this.#table.enter(this.#owner.group, incarnation);
  };

  /** Goes round the whole attempt, so that neither `timeout` nor the version gate's reading starts before its wait ends. */
  async withConnection(attempt: Attempt, work: () => Promise<void>): Promise<void> {
    const giveBack = await this.#share.take();
    // An abort closes the connection, however long the handler goes on.
    onAbort(attempt.signal, giveBack);
    await work().finally(giveBack);
  }

  /** `call` runs the handler, inside any middleware, on the jobs that are not duplicates. */
  async run(
    attempt: Attempt,
    jobs: readonly Job[],
    call: (fresh: readonly Job[], scope: Scope) => Awaitable<unknown>,
  ): Promise<Outcome> {
    const transaction = await this.#table
      .begin(this.#owner, jobs.map(identityOf), attempt.signal)
      .catch(retryIfUnavailable);
    if (!transaction) return DUPLICATE;
    const publishes = new Publishes(this.#publish, transaction.tx);
    let threw = false;
    const watch = async (handler: () => Awaitable<unknown>): Promise<void> => {
      threw = true;
      await handler();
      threw = false;
    };
    try {
      if (!isOurs(attempt, jobs)) return INTERRUPTED;
      const fresh = jobs.filter((_, index) => transaction.recorded.has(index));
      await call(fresh, { tx: transaction.tx, publish: publishes.publish, watch });
      if (!threw) await publishes.written().catch(retryIfUnavailable);
      publishes.close();
      if (transaction.mustRestart || !isOurs(attempt, jobs)) return INTERRUPTED;
      // Middleware that swallows an error settles the event, but half of a handler's work is never saved.
      if (!threw) await transaction.commit().catch(retryIfUnavailable);
      return HANDLED;
    } catch (error) {
      if (transaction.mustRestart) return INTERRUPTED;
      throw error;
    } finally {
      publishes.close();
      await transaction.discard();
    }
  }
}

/** Deletes old ids until `stop` aborts. */
export async function sweepInbox(table: InboxTable, reporter: Reporter, stop: AbortSignal): Promise<void> {
  const interval = Math.min(Math.max(table.retention, SHORTEST_SWEEP_INTERVAL), LONGEST_SWEEP_INTERVAL);
  while (!stop.aborted) {
    const more = await table.sweep().catch((error) => {
      if (!stop.aborted && !hasCode(error, "UNAVAILABLE")) reporter.report("warn", asBrokerError(error));
    });
    if (!more) await sleep(interval, stop, afterUnref);
  }
}
