import { createHash } from "node:crypto";
import { LanebusError } from "../../errors.ts";
import type { StartCounter } from "../../port/transport.ts";
import { ignore } from "../../support/async.ts";
import type { Clock } from "../../support/clock.ts";
import type { Job, Stage } from "../schedule/job.ts";
import type { Route } from "../schedule/route.ts";
import type { Step } from "../schedule/scheduler.ts";

/** One crash says nothing about the events that were in hand, so they are suspects only from the second. */
const CRASHES_BEFORE_SUSPICION = 2;
/** Counting is slow on a busy broker, so it ends this long after an owned route has settled its first suspect. */
const COUNTING_TIME = 5000;
/** How long a suspect may keep the others waiting. */
const TIME_ALONE = 10_000;
const POLL_INTERVAL = 100;
/** A process that something else keeps killing sooner than this never blames an event. */
export const PROBATION = 60_000;
/** Format 1 keeps other facts in the higher bits of a count. */
const COUNT_MODULUS = 16;

/** The suspect that is running alone. A crash takes the whole process, so there is one for all its groups and buses. */
let alone: { isOverdue: boolean; uncount(): Promise<void> } | undefined;

/**
 * Finds the event that kills the process. A suspect's start is stored before it runs, and erased when it ends. One whose
 * start is still stored may have been a bystander, so it runs apart from the other such events, and gets its last start
 * only once the process has lived a minute without it. After three starts that never ended, it is given up on.
 */
export class CrashGuard {
  readonly #starts: StartCounter;
  readonly #maxStarts: number;
  readonly #clock: Clock;
  /** The stored count of each suspect that has been made to wait. */
  readonly #waiting = new WeakMap<Job, number>();
  readonly #countsUntil = new WeakMap<Route, number>();

  constructor(starts: StartCounter, attemptLimit: number, clock: Clock) {
    this.#starts = starts;
    this.#maxStarts = attemptLimit - CRASHES_BEFORE_SUSPICION >= 3 ? 3 : 2;
    this.#clock = clock;
  }

  /** A crash after the counting has ended follows stored progress, so its culprit is met sooner next time. */
  suspects(job: Job): boolean {
    if (job.crashes < CRASHES_BEFORE_SUSPICION) return false;
    return this.#waiting.has(job) || this.#clock.elapsed() < (this.#countsUntil.get(job.route) ?? Infinity);
  }

  /** Where instances compete, a claim goes on getting the events of new crashes, so its counting never ends. */
  settled({ route }: Job): void {
    if (!route.claim.exclusive || this.#countsUntil.has(route)) return;
    this.#countsUntil.set(route, this.#clock.elapsed() + COUNTING_TIME);
  }

  /** Gives what `run` gave, or what to do with a job that was not run. */
  async watch<Result>(job: Job, run: () => Promise<Result>): Promise<Result | Step | "next-stage"> {
    const { route, stage } = job;
    const id = idOf(job, stage);
    const unfinished = this.#waiting.get(job) ?? (await this.#starts.read(id)) % COUNT_MODULUS;
    if (unfinished >= this.#maxStarts) {
      const crashes = unfinished + CRASHES_BEFORE_SUSPICION;
      const message = `The process died, or blocked until it lost its lease, ${crashes} times with this event in hand. Fix the ${stage}, then replay it.`;
      job.spendAttempts(crashes);
      job.giveUp("dead-letter", "crashed", new LanebusError("CRASHED", message));
      return "next-stage";
    }
    // A start that is never made must not count.
    if (stage === "handler" ? route.closed : !route.claim.held()) return "done";
    if (unfinished === 0) return this.#runCounted(job, id, 1, run);
    const isDueProbation = unfinished === this.#maxStarts - 1 && !this.#waiting.has(job);
    if (isDueProbation || (alone && !alone.isOverdue)) {
      this.#waiting.set(job, unfinished);
      return { wait: "crash", ms: isDueProbation ? PROBATION : POLL_INTERVAL };
    }
    const last = alone;
    const own = { isOverdue: false, uncount: () => this.#starts.write(id, unfinished) };
    const cancel = this.#clock.after(TIME_ALONE, () => {
      own.isOverdue = true;
    });
    alone = own;
    try {
      // The last one runs on beside this one, so a crash would say nothing about it.
      await last?.uncount().catch(ignore);
      return await this.#runCounted(job, id, unfinished + 1, run);
    } finally {
      cancel();
      if (alone === own) alone = undefined;
    }
  }

  /** A count that an outage leaves behind is harmless: it is read only if the event is a suspect again. */
  async forget(job: Job): Promise<void> {
    const stages = ["handler", "fallback"] as const;
    await Promise.allSettled(stages.map((stage) => this.#starts.write(idOf(job, stage), 0)));
  }

  async #runCounted<Result>(job: Job, id: string, count: number, run: () => Promise<Result>): Promise<Result> {
    await this.#starts.write(id, count);
    const result = await run();
    this.#waiting.delete(job);
    // To the rest of the group, a run that blocks the event loop until the lease is gone is a crash too.
    if (job.route.claim.held()) await this.#starts.write(id, 0).catch(ignore);
    return result;
  }
}

/** A fallback has its own count, since the handler's is erased each time that it ends. */
function idOf({ event }: Job, stage: Stage): string {
  const digest = createHash("sha256").update(event.id).digest("hex");
  return stage === "fallback" ? digest.slice(32) : digest.slice(0, 32);
}
