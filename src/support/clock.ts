import { isRecord, type Rule, rule } from "./options.ts";
import { after, type Cancel } from "./time.ts";

/** The time that delays, retries and time limits go by. */
export interface Clock {
  /** Epoch milliseconds. */
  now(): number;
  /** Milliseconds from any fixed point. It never goes back. */
  elapsed(): number;
  after(ms: number, action: () => void): Cancel;
}

export const systemClock: Clock = { now: () => Date.now(), elapsed: () => performance.now(), after };

/** The system's time less the monotonic clock's. It changes when the system's clock steps. */
export function hostOffset(): number {
  return Date.now() - performance.now();
}

/** The system's clock as it is set now, whatever steps it takes later. */
export function steadyClock(): Clock {
  const offset = hostOffset();
  return { ...systemClock, now: () => Math.round(performance.now() + offset) };
}

export const aClock: Rule = rule(
  "an object with now, elapsed and after functions",
  (value) => isRecord(value) && [value.now, value.elapsed, value.after].every((each) => typeof each === "function"),
);
