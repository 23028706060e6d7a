import { AsyncLocalStorage } from "node:async_hooks";
import { scheduler } from "node:timers/promises";
import type { Bus, Middleware } from "../index.ts";
import type { Awaitable } from "../support/async.ts";

// Fake timers replace even the exports of node:timers, but leave the scheduler's prototype alone.
const realWait = (Object.getPrototypeOf(scheduler) as typeof scheduler).wait.bind(scheduler);
const realTime = performance.now.bind(performance);

/** One turn of the event loop ends a pool's time slice, and the next shows whether that started anything. */
const IDLE_TURNS = 2;
const TURNS_BEFORE_PAUSING = 50;

/** One call of a handler, however many sleeps it starts. */
interface Call {
  over: boolean;
}

const currentCall = new AsyncLocalStorage<Call>();

/** Tells when a bus on `memory()` has done all that it can without its clock moving. */
export class IdleTracker {
  /** In these groups a handler's turn outlasts its call, until the ack. */
  readonly manualGroups: Set<string> = new Set();
  /** For each sleep on the clock, the way to end it and the call that began it. */
  readonly #sleeps = new Map<() => void, Call>();
  /** Handlers that outlasted someone's patience, and are no longer waited for. */
  #hung = 0;
  /** Publishes, and calls for the data of a tick. */
  #publishing = 0;
  readonly #blocked: () => number;

  /** `blocked` counts the attempts that only wait for another. */
  constructor(blocked: () => number) {
    this.#blocked = blocked;
  }

  /** Goes outermost. */
  readonly middleware: Middleware = {
    publish: async (_, next) => {
      this.#publishing++;
      await next().finally(() => this.#publishing--);
    },
    handle: ({ group }, next) => this.#follow(group, next),
    handleBatch: ({ group }, next) => this.#follow(group, next),
  };

  /** For the user's code that runs outside any handler, and that the clock must wait for. */
  async during<T>(work: () => Awaitable<T>): Promise<T> {
    const call: Call = { over: false };
    this.#publishing++;
    try {
      return await currentCall.run(call, work);
    } finally {
      call.over = true;
      this.#publishing--;
    }
  }

  /** Resolves when `arrange`'s argument is called, or at `wakeAll`. */
  sleep(arrange: (wake: () => void) => void): Promise<void> {
    return new Promise((resolve) => {
      const wake = (): void => {
        this.#sleeps.delete(wake);
        resolve();
      };
      // A filter runs outside any call, yet holds a slot too.
      this.#sleeps.set(wake, currentCall.getStore() ?? { over: false });
      arrange(wake);
    });
  }

  wakeAll(): void {
    for (const wake of this.#sleeps.keys()) wake();
  }

  /** `patience` is the real time to wait while nothing changes. */
  async wait(bus: Bus, patience: number): Promise<void> {
    let last = "";
    let changedAt = realTime();
    for (let sameFor = 0; ; ) {
      await (sameFor < TURNS_BEFORE_PAUSING ? scheduler.yield() : realWait(1));
      const { groups } = bus.health();
      const sleeping = new Set([...this.#sleeps.values()].filter(({ over }) => !over));
      const busy =
        groups.reduce((sum, { running }) => sum + running, this.#publishing) - sleeping.size - this.#blocked();
      const state = JSON.stringify([groups, busy]);
      if (state === last) sameFor++;
      else [last, sameFor, changedAt] = [state, 0, realTime()];
      if (sameFor < IDLE_TURNS) continue;
      if (busy > this.#hung && realTime() - changedAt < patience) continue;
      this.#hung = Math.max(0, busy);
      return;
    }
  }

  async #follow(group: string, next: () => Promise<void>): Promise<void> {
    const call: Call = { over: false };
    try {
      await currentCall.run(call, next);
    } catch (error) {
      call.over = true;
      throw error;
    }
    call.over = !this.manualGroups.has(group);
  }
}
