import { hasCode, type RetryableError } from "../../errors.ts";

export interface RetryOptions {
  /** Tries in all, the first included; may be `Infinity`. Default 20. */
  attempts?: number;
  /** The first wait, which then doubles; default 100. Or a function from the failed attempt to the exact wait. */
  delay?: number | ((attempt: number) => number);
  /** The longest wait. Default 30,000, or `delay` if that is longer. */
  maxDelay?: number;
  /** Picks the errors worth retrying. Default: all. */
  when?: (error: unknown) => boolean;
}

const DEFAULT_ATTEMPTS = 20;
const DEFAULT_DELAY = 100;
const DEFAULT_MAX_DELAY = 30_000;
/** Jitter only lengthens a wait, so a retry never comes sooner than was asked. */
const JITTER = 0.2;

export function attemptLimit(retry: RetryOptions): number {
  return retry.attempts ?? DEFAULT_ATTEMPTS;
}

export function isRetryable(retry: RetryOptions, error: unknown): boolean {
  if (hasCode(error, "PERMANENT")) return false;
  return hasCode(error, "RETRYABLE") || !retry.when || Boolean(retry.when(error));
}

function isWait(value: unknown): value is number {
  return Number.isFinite(value) && (value as number) >= 0;
}

/** The wait that a handler asked for with a `RetryableError`. */
export function askedDelay(error: unknown): number | undefined {
  const delay = hasCode(error, "RETRYABLE") ? (error as RetryableError).delay : undefined;
  return isWait(delay) ? delay : undefined;
}

/** The wait after attempt number `attempt` has failed with `error`. */
export function retryDelay({ delay = DEFAULT_DELAY, maxDelay }: RetryOptions, attempt: number, error: unknown): number {
  const asked = askedDelay(error);
  if (asked !== undefined) return asked;
  if (typeof delay === "function") {
    const wait = delay(attempt);
    if (!isWait(wait)) throw new RangeError(`retry.delay returned ${wait}, which is not a number of milliseconds`);
    return Math.min(wait, maxDelay ?? Infinity);
  }
  const doubled = delay * 2 ** Math.min(attempt - 1, 64);
  return Math.min(doubled * (1 + Math.random() * JITTER), maxDelay ?? Math.max(delay, DEFAULT_MAX_DELAY));
}
