import type { Job, WaitList } from "./job.ts";

/**
 * A reason to hold a job back although it is its key's turn. A job meets the throttles in order, before it is ready.
 * A throttle only decides; the scheduler moves the job, keeps the timer, and takes the job back if its route closes.
 */
export interface Throttle {
  /** The list that the job has to wait in, or undefined to let it by. */
  admit(job: Job): WaitList | undefined;
  /** Asked after every change. A waiting job that may go on, or else the milliseconds until it should be asked again. */
  release(): Job | number;
  /** A job has given up its slot, or its place in line for one. True if that makes room. */
  left?(job: Job): boolean;
}

export function oldestOf({ jobs }: WaitList): Job | undefined {
  return jobs.size === 0 ? undefined : jobs.values().next().value;
}
