import { setMaxListeners } from "node:events";
import { LanebusError } from "../errors.ts";
import type { Assignment } from "../port/transport.ts";

export function ownershipLost(): LanebusError {
  return new LanebusError(
    "OWNERSHIP_LOST",
    "This instance was cut off from the broker, or frozen, for longer than its lease. The events in hand will be delivered again.",
  );
}

/** An assignment, with the means to end it. */
export class AssignmentController implements Assignment {
  readonly #draining = new AbortController();
  readonly #lost = new AbortController();
  readonly draining: AbortSignal = this.#draining.signal;
  readonly lost: AbortSignal = this.#lost.signal;
  readonly renewal: Assignment["renewal"];
  readonly #checkLease: () => unknown;
  #isLost = false;

  /** `checkLease` calls `lose` if the lease has run out. */
  constructor(checkLease: () => unknown, renewal?: Assignment["renewal"]) {
    this.renewal = renewal;
    this.#checkLease = checkLease;
    // A broadcast group reads every route under one assignment.
    setMaxListeners(0, this.draining, this.lost);
  }

  /** An assignment that ends with `parent`, and can also end alone. Call `detach` when it is over. */
  static within(parent: Assignment): { controller: AssignmentController; detach(): void } {
    const controller = new AssignmentController(() => parent.held(), parent.renewal);
    const follow = (): void => {
      if (parent.lost.aborted) controller.lose(parent.lost.reason as LanebusError);
      else if (parent.draining.aborted) controller.drain();
    };
    const signals = [parent.draining, parent.lost];
    for (const signal of signals) signal.addEventListener("abort", follow);
    follow();
    return {
      controller,
      detach(): void {
        for (const signal of signals) signal.removeEventListener("abort", follow);
      },
    };
  }

  held(): boolean {
    this.#checkLease();
    return !this.#isLost;
  }

  drain(): void {
    this.#draining.abort();
  }

  lose(reason: LanebusError): void {
    this.#isLost = true;
    this.#lost.abort(reason);
    this.#draining.abort();
  }
}

/** Runs several pieces of work as one: when any ends, the others drain. */
export async function taskGroup(
  assignment: Assignment,
  start: (assignment: AssignmentController) => Promise<void>[],
): Promise<void> {
  const { controller, detach } = AssignmentController.within(assignment);
  const results = await Promise.allSettled(start(controller).map((work) => work.finally(() => controller.drain())));
  detach();
  for (const result of results) if (result.status === "rejected") throw result.reason;
}
