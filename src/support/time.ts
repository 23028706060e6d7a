export type Cancel = () => void;

/** Node fires a longer timer at once. */
const LONGEST_TIMER = 2 ** 31 - 1;

function schedule(ms: number, action: () => void, holdsProcess: boolean): Cancel {
  let timer: NodeJS.Timeout;
  const arm = (left: number): void => {
    timer =
      left > LONGEST_TIMER
        ? setTimeout(() => arm(left - LONGEST_TIMER), LONGEST_TIMER)
        : setTimeout(action, Math.max(0, Math.ceil(left)));
    if (!holdsProcess) timer.unref();
  };
  arm(ms);
  return () => clearTimeout(timer);
}

/** A timer of any length. */
export function after(ms: number, action: () => void): Cancel {
  return schedule(ms, action, true);
}

/** A timer for upkeep, which is no reason for the process to stay alive. */
export function afterUnref(ms: number, action: () => void): Cancel {
  return schedule(ms, action, false);
}

/** Resolves after `ms`, or as soon as `stop` aborts. */
export function sleep(ms: number, stop?: AbortSignal, timer: typeof after = after): Promise<void> {
  if (stop?.aborted) return Promise.resolve();
  return new Promise((resolve) => {
    const wake = (): void => {
      cancel();
      stop?.removeEventListener("abort", wake);
      resolve();
    };
    const cancel = timer(ms, wake);
    stop?.addEventListener("abort", wake);
  });
}

/** Runs upkeep after each pause, until `stop` aborts. A failure is left to the next time. */
export async function every(ms: number, stop: AbortSignal, upkeep: () => Promise<unknown>): Promise<void> {
  const pause = (): Promise<void> => sleep(ms, stop, afterUnref);
  for (await pause(); !stop.aborted; await pause()) await upkeep().catch(() => {});
}

/** Waits for `work` to end either way, `ms` at most, and tells whether it did. */
export function endsWithin(ms: number, work: Promise<unknown>): Promise<boolean> {
  return new Promise((resolve) => {
    const cancel = after(ms, () => resolve(false));
    const ended = (): void => {
      cancel();
      resolve(true);
    };
    work.then(ended, ended);
  });
}

/** Epoch milliseconds that a `Date` can hold. */
export function isTime(value: unknown): value is number {
  return typeof value === "number" && Math.abs(value) <= 8.64e15;
}

/** Of those that are known. */
export function earliest(times: readonly (number | undefined)[]): number | undefined {
  const least = times.reduce<number>((first, time) => (isTime(time) ? Math.min(first, time) : first), Infinity);
  return least === Infinity ? undefined : least;
}
