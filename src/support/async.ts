import { after } from "./time.ts";

export type Awaitable<T> = T | PromiseLike<T>;

export function isThenable<T>(value: Awaitable<T>): value is PromiseLike<T> {
  return typeof (value as PromiseLike<T> | undefined)?.then === "function";
}

/** Goes on in the same tick when `value` is not a promise. */
export function andThen<T, U>(value: Awaitable<T>, next: (value: T) => Awaitable<U>): Awaitable<U> {
  return isThenable(value) ? value.then(next) : next(value);
}

export function ignore(): void {}

export function onAbort(signal: AbortSignal, action: () => void): void {
  if (signal.aborted) action();
  else signal.addEventListener("abort", action, { once: true });
}

/** Lets loops sleep until something that they watch may have changed. */
export class Condition {
  #next: Promise<void> | undefined;
  #notify: () => void = ignore;

  wait(): Promise<void> {
    this.#next ??= new Promise((resolve) => {
      this.#notify = resolve;
    });
    return this.#next;
  }

  /** Is notified by itself after `ms`. A race with a timer would leave a reaction on the condition's promise each time. */
  async waitAtMost(ms: number, timer: typeof after = after): Promise<void> {
    const cancel = ms === Infinity ? ignore : timer(ms, this.notify);
    await this.wait();
    cancel();
  }

  readonly notify = (): void => {
    if (!this.#next) return;
    this.#next = undefined;
    this.#notify();
  };
}

/** Callers that arrive while `work` is under way share its result. */
export function singleFlight<T>(work: () => Promise<T>): () => Promise<T> {
  let flight: Promise<T> | undefined;
  return () => {
    flight ??= work().finally(() => {
      flight = undefined;
    });
    return flight;
  };
}

/** Runs tasks one at a time, in the order given. */
export class Mutex {
  #last: Promise<unknown> = Promise.resolve();

  run<T>(task: () => Awaitable<T>): Promise<T> {
    const result = this.#last.then(task);
    this.#last = result.then(ignore, ignore);
    return result;
  }
}

/** Runs only so many tasks at once, by giving them to that many lines in turn. */
export class Lines {
  readonly #lines: readonly Mutex[];
  #tasks = 0;

  constructor(count: number) {
    this.#lines = Array.from({ length: count }, () => new Mutex());
  }

  run<T>(task: () => Awaitable<T>): Promise<T> {
    return (this.#lines[this.#tasks++ % this.#lines.length] as Mutex).run(task);
  }
}
