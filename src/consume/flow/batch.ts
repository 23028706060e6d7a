import { isThenable } from "../../support/async.ts";
import type { Job } from "../job.ts";
import type { Lane } from "../lanes.ts";
import type { Runner } from "../runner.ts";
import { DUPLICATE, HANDLED, INTERRUPTED, type Outcome, type Turn } from "../turn.ts";
import type { PendingVersions } from "../version-gate.ts";

/** One turn for several jobs. It keeps track of how far each of them got. */
export class Batch {
  readonly jobs: readonly Job[];
  /** What becomes of these jobs if the turn succeeds. Of each key, they are the first few. */
  readonly outcomes: Map<Job, Outcome> = new Map();
  /** Those that need more than an ack, such as expired, early or invalid ones. */
  readonly misfits: Job[] = [];
  /** Those that came behind a misfit of their key. */
  readonly leftBehind: Job[] = [];
  /** Those that the broker has taken back. */
  readonly gone: Set<Job> = new Set();
  /** Those that the handler was called with. */
  called: readonly Job[] | undefined;
  readonly #versions: PendingVersions = new Map();

  constructor(jobs: readonly Job[]) {
    this.jobs = jobs;
  }

  /** Never rejects. */
  async perform(turn: Turn, runner: Runner): Promise<void> {
    const stoppedLanes = new Set<Lane | undefined>();
    runner.limitTime(turn);
    for (const job of this.jobs) {
      if (turn.aborted) break;
      if (job.lane && stoppedLanes.has(job.lane)) {
        this.leftBehind.push(job);
        continue;
      }
      const screening = this.#screen(job, runner);
      if (!(isThenable(screening) ? await screening : screening)) stoppedLanes.add(job.lane);
    }
    // A filter may have taken long enough for a route to close.
    for (const job of this.outcomes.keys()) if (!job.route.claim.held() || job.route.closed) this.outcomes.delete(job);
    const passed = this.jobs.filter((job) => this.outcomes.get(job) === HANDLED);
    let outcome = HANDLED;
    try {
      if (passed.length > 0 && !turn.aborted) outcome = await this.#handle(turn, passed, runner);
    } catch (error) {
      outcome = { kind: "failed", error };
    }
    turn.returned(outcome);
  }

  async #handle(turn: Turn, passed: readonly Job[], runner: Runner): Promise<Outcome> {
    const outcome = await runner.handleBatch(turn, passed, (jobs) => {
      this.called = jobs;
    });
    if (outcome === INTERRUPTED) return outcome;
    if (this.called?.length === passed.length) return HANDLED;
    const called = new Set(this.called);
    for (const job of passed) if (!called.has(job)) this.outcomes.set(job, DUPLICATE);
    return HANDLED;
  }

  /** Whether the job's key may go on in this batch. */
  #screen(job: Job, runner: Runner): boolean | PromiseLike<boolean> {
    if (job.route.claim.keeps?.(job.delivery) === false) {
      this.gone.add(job);
      return false;
    }
    const leaveOut = (): boolean => {
      this.misfits.push(job);
      return false;
    };
    const judge = (outcome: Outcome | undefined): boolean => {
      if (outcome && outcome.kind !== "filtered" && outcome.kind !== "duplicate") return leaveOut();
      this.outcomes.set(job, outcome ?? HANDLED);
      return true;
    };
    try {
      const outcome = runner.screen(job, this.#versions);
      return isThenable(outcome) ? outcome.then(judge, leaveOut) : judge(outcome);
    } catch {
      // It meets the same error when it runs alone, where that counts as an attempt.
      return leaveOut();
    }
  }
}
