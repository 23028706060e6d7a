import { createHash } from "node:crypto";
import { ignore, Serial } from "../support/async.ts";
import type { Clock } from "../support/clock.ts";
import type { Cancel } from "../support/time.ts";
import type { StartCounter } from "../transport/port.ts";
import type { Job } from "./job.ts";
import type { Route } from "./route.ts";
import { INTERRUPTED, type Outcome } from "./turn.ts";

/** One crash says nothing about the events that were in hand, so they are watched only from the second. */
export const CRASHES_BEFORE_SUSPICION = 2;
/** Watching is slow on a busy broker, so it ends this long after a route has settled its first suspect. */
const LAPSE_TIME = 5000;

/** A stored count is the unfinished starts, plus this for each milestone that one of those runs has passed. */
const MILESTONE = 16;
/** Each later one is twice as far into the run. */
const FIRST_MILESTONE_TIME = 250;
const MAX_MILESTONES = 7;
/** How many times as long as its longest run the process must live without a suspect. */
const PROBATION_FACTOR = 8;

/** A crash takes the whole process, so suspects take turns across all its groups and buses. */
const solitary = new Serial();

/** The end of a run; or, with none, a time to wait first, or the number of crashes that the event has caused. */
export type Finding = Outcome | { readonly rest: number } | { readonly crashes: number };

/**
 * Finds the event that kills the process. A suspect's start is stored before it runs, and erased when it ends. One
 * whose start is still stored was running at a crash, perhaps as a bystander, so next it runs apart from the others.
 * Its last start waits until the process has lived a good while without it: one that dies anyway never gets that far.
 */
export class CrashGuard {
  readonly #starts: StartCounter;
  readonly #maxStarts: number;
  readonly #clock: Clock;
  readonly #putOnProbation = new WeakSet<Job>();
  readonly #lapsesAt = new WeakMap<Route, number>();

  constructor(starts: StartCounter, attemptLimit: number, clock: Clock) {
    this.#starts = starts;
    this.#maxStarts = attemptLimit - CRASHES_BEFORE_SUSPICION >= 3 ? 3 : 2;
    this.#clock = clock;
  }

  /** After a lapse, a crash is not counted. But it follows stored progress, so the culprit is met sooner next time. */
  suspects(job: Job): boolean {
    if (job.crashes < CRASHES_BEFORE_SUSPICION) return false;
    return this.#putOnProbation.has(job) || this.#clock.elapsed() < (this.#lapsesAt.get(job.route) ?? Infinity);
  }

  settled({ route }: Job): void {
    if (!this.#lapsesAt.has(route)) this.#lapsesAt.set(route, this.#clock.elapsed() + LAPSE_TIME);
  }

  async watch(job: Job, run: () => Promise<Outcome>): Promise<Finding> {
    const stored = await this.#starts.read(idOf(job));
    const unfinished = stored % MILESTONE;
    if (unfinished >= this.#maxStarts) return { crashes: unfinished + CRASHES_BEFORE_SUSPICION };
    if (unfinished === this.#maxStarts - 1 && !this.#putOnProbation.has(job)) {
      this.#putOnProbation.add(job);
      return { rest: PROBATION_FACTOR * nextMilestoneTime(stored) };
    }
    const watched = (): Promise<Outcome> => this.#runCounted(job, stored + 1, run);
    return unfinished === 0 ? watched() : solitary.run(watched);
  }

  /** A count that an outage leaves behind is harmless: it is read only if the event is a suspect again. */
  forget(job: Job): Promise<void> {
    return this.#starts.write(idOf(job), 0).catch(ignore);
  }

  async #runCounted(job: Job, count: number, run: () => Promise<Outcome>): Promise<Outcome> {
    const { claim } = job.route;
    // It may have waited for its turn, and a start that is never made must not count.
    if (job.route.closed) return INTERRUPTED;
    await this.#starts.write(idOf(job), count);
    const writes = new Serial();
    let cancel: Cancel = ignore;
    const markAfter = (ms: number, marked: number): void => {
      if (marked >= (MAX_MILESTONES + 1) * MILESTONE) return;
      cancel = this.#clock.after(ms, () => {
        if (!claim.held()) return;
        writes.run(() => this.#starts.write(idOf(job), marked)).catch(ignore);
        markAfter(nextMilestoneTime(marked) / 2, marked + MILESTONE);
      });
    };
    markAfter(nextMilestoneTime(count), count + MILESTONE);
    const outcome = await run();
    cancel();
    // To the rest of the group, a run that blocks the event loop until the lease is gone is a crash too.
    if (claim.held()) await writes.run(() => this.forget(job));
    return outcome;
  }
}

/** No run so far has lasted this long, unless it passed the last milestone. */
function nextMilestoneTime(count: number): number {
  return FIRST_MILESTONE_TIME * 2 ** Math.floor(count / MILESTONE);
}

function idOf({ event }: Job): string {
  return createHash("sha256").update(event.id).digest("hex").slice(0, 32);
}
