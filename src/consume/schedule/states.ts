/**
 * - `queued`: behind an earlier event of its key.
 * - `waiting`: held for a `WaitReason`, with no slot.
 * - `ready`: lacks only a slot.
 * - `running`: has a slot, alone or in a batch, or is on its way back to the broker.
 * - `done`: settled, or left to the broker.
 */
export type JobState = "queued" | "waiting" | "ready" | "running" | "done";

/** These follow an attempt, and end after a time. */
export type TimedReason = "retry" | "version" | "crash";

/** Each of the others has a `Throttle`, which says when the wait ends. */
export type WaitReason = TimedReason | "breaker" | "batch" | "rate-limit";

/** Jobs by state, with the waiting ones by reason. */
export type JobCounts = Record<"ready" | "running" | "done" | WaitReason, number>;

export function noJobs(): JobCounts {
  return { ready: 0, running: 0, done: 0, retry: 0, version: 0, crash: 0, breaker: 0, batch: 0, "rate-limit": 0 };
}
