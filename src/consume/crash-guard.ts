import { createHash } from "node:crypto";
import { Bell, ignore, Serial } from "../support/async.ts";
import type { Clock } from "../support/clock.ts";
import type { Cancel } from "../support/time.ts";
import type { StartCounter } from "../transport/port.ts";
import type { Job } from "./job.ts";
import type { Wait } from "./lanes.ts";
import type { Route } from "./route.ts";
import { INTERRUPTED, type Outcome } from "./turn.ts";

/** One crash says nothing about the events that were in hand, so they are watched only from the second. */
const CRASHES_BEFORE_SUSPICION = 2;
/** Watching is slow on a busy broker, so it ends this long after a route has settled its first suspect. */
const LAPSE_TIME = 5000;

/** A stored count is the unfinished starts, plus this for each milestone that one of those runs has passed. */
const MILESTONE = 16;
/** Each later one is twice as far into the run. */
const FIRST_MILESTONE_TIME = 250;
/** How many times as long as its longest run the process must live without a suspect. */
const PROBATION_FACTOR = 8;
const LONGEST_PROBATION = 256_000;

/** A crash takes the whole process, so suspects take turns across all its groups and buses. Set during such a turn. */
let solitary: Promise<void> | undefined;

/** The end of a run; or, with none, what to wait for first, or the number of crashes that the event has caused. */
export type Finding = Outcome | { readonly rest: Wait } | { readonly crashes: number };

/**
 * Finds the event that kills the process. A suspect's start is stored before it runs, and erased when it ends. One
 * whose start is still stored was running at a crash, perhaps as a bystander, so next it runs apart from the others.
 * Once it has run for twice as long as ever before, the others may start, and so that start no longer counts.
 * Its last start waits until the process has lived a good while without it: one that dies anyway never gets that far.
 */
export class CrashGuard {
  readonly #starts: StartCounter;
  readonly #maxStarts: number;
  readonly #clock: Clock;
  /** The stored count of each suspect that has been made to wait. */
  readonly #waiting = new WeakMap<Job, number>();
  readonly #lapsesAt = new WeakMap<Route, number>();

  constructor(starts: StartCounter, attemptLimit: number, clock: Clock) {
    this.#starts = starts;
    this.#maxStarts = attemptLimit - CRASHES_BEFORE_SUSPICION >= 3 ? 3 : 2;
    this.#clock = clock;
  }

  /** After a lapse, a crash is not counted. But it follows stored progress, so the culprit is met sooner next time. */
  suspects(job: Job): boolean {
    if (job.crashes < CRASHES_BEFORE_SUSPICION) return false;
    return this.#waiting.has(job) || this.#clock.elapsed() < (this.#lapsesAt.get(job.route) ?? Infinity);
  }

  settled({ route }: Job): void {
    if (!this.#lapsesAt.has(route)) this.#lapsesAt.set(route, this.#clock.elapsed() + LAPSE_TIME);
  }

  async watch(job: Job, run: () => Promise<Outcome>): Promise<Finding> {
    const stored = this.#waiting.get(job) ?? (await this.#starts.read(idOf(job, job.stage)));
    const unfinished = stored % MILESTONE;
    if (unfinished >= this.#maxStarts) return { crashes: unfinished + CRASHES_BEFORE_SUSPICION };
    // A start that is never made must not count.
    if (job.stage === "handler" ? job.route.closed : !job.route.claim.held()) return INTERRUPTED;
    if (unfinished === 0) return this.#runCounted(job, stored + 1, run);
    const isDueProbation = unfinished === this.#maxStarts - 1 && !this.#waiting.has(job);
    const rest = isDueProbation ? Math.min(PROBATION_FACTOR * nextMilestoneTime(stored), LONGEST_PROBATION) : solitary;
    if (rest !== undefined) {
      this.#waiting.set(job, stored);
      return { rest };
    }
    const letOthersStart = takeSolitaryTurn();
    return this.#runCounted(job, stored + 1, run, letOthersStart).finally(letOthersStart);
  }

  /** A count that an outage leaves behind is harmless: it is read only if the event is a suspect again. */
  async forget(job: Job): Promise<void> {
    await Promise.allSettled([
      this.#starts.write(idOf(job, "handler"), 0),
      this.#starts.write(idOf(job, "fallback"), 0),
    ]);
  }

  async #runCounted(
    job: Job,
    count: number,
    run: () => Promise<Outcome>,
    letOthersStart?: () => void,
  ): Promise<Outcome> {
    const { claim } = job.route;
    const id = idOf(job, job.stage);
    const writes = new Serial();
    const store = (value: number): Promise<void> => writes.run(() => this.#starts.write(id, value));
    await store(count);
    let cancel: Cancel = ignore;
    const markAfter = (ms: number, marked: number): void => {
      cancel = this.#clock.after(ms, () => {
        if (!claim.held()) return;
        if (letOthersStart && marked >= count + 2 * MILESTONE) store(marked - 1).then(letOthersStart, ignore);
        else store(marked).catch(ignore);
        markAfter(nextMilestoneTime(marked) / 2, marked + MILESTONE);
      });
    };
    markAfter(nextMilestoneTime(count), count + MILESTONE);
    const outcome = await run();
    cancel();
    this.#waiting.delete(job);
    // To the rest of the group, a run that blocks the event loop until the lease is gone is a crash too.
    if (claim.held()) await store(0).catch(ignore);
    return outcome;
  }
}

/** Gives the way to end the turn, which may be called more than once. */
function takeSolitaryTurn(): () => void {
  const ended = new Bell();
  const turn = ended.wait();
  solitary = turn;
  return () => {
    if (solitary === turn) solitary = undefined;
    ended.ring();
  };
}

/** No run so far has lasted this long. */
function nextMilestoneTime(count: number): number {
  return FIRST_MILESTONE_TIME * 2 ** Math.floor(count / MILESTONE);
}

/** A fallback has its own count, since the handler's is erased each time that it ends. */
function idOf({ event }: Job, stage: Job["stage"]): string {
  const digest = createHash("sha256").update(event.id).digest("hex");
  return stage === "fallback" ? digest.slice(32) : digest.slice(0, 32);
}
