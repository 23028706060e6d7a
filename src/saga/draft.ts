import type { Context } from "../consume/handler.ts";
import { checkName } from "../event/names.ts";
import type { HandlerTransaction, NewTimer, StoredTimer } from "../port/store.ts";
import { aDate, checkValue, durationFrom, either, invalidOption } from "../support/options.ts";

interface Changes<State> {
  /** Undefined for a new key. Assign to it, or change it in place. Assigning undefined clears the key's timers too. */
  state: State | undefined;
  /** Has the `onTimer` handler of this name run after a delay in milliseconds, or at a time. Replaces one that is set. */
  setTimer(name: string, when: number | Date): void;
  /** The timer will not run, even if it is due already. */
  clearTimer(name: string): void;
}

/** What a saga's handlers get. All that they do through it commits together. */
export interface SagaContext<State = unknown, Data = unknown, Tx = HandlerTransaction>
  extends Context<Data, Tx>,
    Changes<State> {
  readonly key: string;
  /** The step's transaction. A step that uses it has a connection and a commit to itself. */
  readonly tx: Tx;
}

const aTime = either(durationFrom(0), aDate);

/** A key's state and timers, as one attempt has changed them. */
export class Draft {
  state: unknown;
  /** The timers that this attempt has set. */
  readonly set = new Map<string, NewTimer["due"]>();
  readonly #stored: readonly string[];
  /** The stored ones that still stand. */
  readonly #kept: Set<string>;

  constructor(state: unknown, timers: readonly StoredTimer[], running: string | undefined) {
    this.state = state;
    this.#stored = timers.map(({ name }) => name);
    this.#kept = new Set(this.#stored.filter((name) => name !== running));
  }

  get cleared(): string[] {
    return this.#stored.filter((name) => !this.#kept.has(name));
  }

  get hasTimers(): boolean {
    return this.#kept.size + this.set.size > 0;
  }

  /** `known` names the timers that have a handler. */
  attachTo(ctx: Context, known: ReadonlySet<string>, checkOpen: () => void): void {
    const clearTimer: Changes<unknown>["clearTimer"] = (name) => {
      checkOpen();
      checkName("timer name", name);
      this.#kept.delete(name);
      this.set.delete(name);
    };
    const setTimer: Changes<unknown>["setTimer"] = (name, when) => {
      checkName("timer name", name);
      if (!known.has(name)) throw invalidOption(`Saga "${ctx.group}" has no timer "${name}". Add onTimer("${name}").`);
      checkValue(`The time of timer "${name}"`, when, aTime);
      clearTimer(name);
      this.set.set(name, typeof when === "number" ? { after: when } : { at: Math.max(0, when.getTime()) });
    };
    Object.defineProperty(Object.assign(ctx, { setTimer, clearTimer }), "state", {
      enumerable: true,
      get: () => this.state,
      set: (state: unknown) => {
        checkOpen();
        this.state = state;
        if (state !== undefined) return;
        this.#kept.clear();
        this.set.clear();
      },
    });
  }
}
