import { LanebusError } from "../../errors.ts";
import { explain } from "../../support/describe.ts";
import type { Breaker } from "../breaker.ts";
import type { CrashGuard } from "../crash-guard.ts";
import type { Job } from "../job.ts";
import type { Lanes } from "../lanes.ts";
import { markForRerun } from "../rerun.ts";
import type { Route } from "../route.ts";
import type { Runner } from "../runner.ts";
import type { BatchSettings, ConsumerSettings } from "../settings.ts";
import type { Settler } from "../settler.ts";
import { HANDLED, type Outcome, Turn } from "../turn.ts";
import { Batch } from "./batch.ts";
import { Bin } from "./bin.ts";

interface BatchWiring {
  readonly settings: ConsumerSettings;
  readonly lanes: Lanes;
  readonly breaker: Breaker;
  readonly crashGuard: CrashGuard;
  readonly runner: Runner;
  readonly settler: Settler;
  /** Gives the leader's slot back. */
  release(leader: Job): void;
  /** Starts whatever can start. */
  proceed(): void;
}

/**
 * Stands between the lanes and the breaker, and runs jobs together in one slot. A batch only ever acks. When it fails,
 * its jobs come back in batches of half the size, with no attempt spent. A job that is down to one runs as any other
 * does, so retries, expiry, fallbacks, dead letters and the crash guard know nothing of batches.
 */
export class Batches {
  readonly #wiring: BatchWiring;
  /** By handler, and then by the size of batch. */
  readonly #bins = new Map<BatchSettings, Map<number, Bin>>();
  readonly #allBins: Bin[] = [];
  readonly #reducedSizes = new WeakMap<Job, number>();
  readonly #running = new Map<Job, Batch>();

  constructor(wiring: BatchWiring) {
    this.#wiring = wiring;
  }

  /** Nothing starts until `electLeaders`. */
  readonly offer = (job: Job): void => {
    const size = this.#sizeFor(job);
    if (size === 1) this.#wiring.breaker.offer(job);
    else this.#binFor(job.listener?.batch as BatchSettings, size).add(job);
  };

  electLeaders(): void {
    for (const bin of this.#allBins) {
      const leader = bin.elect();
      if (leader) this.#wiring.breaker.offer(leader);
    }
  }

  /** Call when a job gets a slot. False if it is to run alone. */
  start(leader: Job): boolean {
    const bin = this.#allBins.find((each) => each.leader === leader);
    if (!bin) return false;
    // An open breaker tries one event at a time.
    const jobs = this.#wiring.breaker.isOpen ? [leader] : bin.take(leader);
    bin.leader = undefined;
    this.electLeaders();
    if (jobs.length === 1) return false;
    const batch = new Batch(jobs);
    this.#running.set(leader, batch);
    for (const { route } of jobs) route.batched++;
    for (const route of routesOf(jobs)) route.poke();
    const { runner, settings } = this.#wiring;
    const turn = new Turn(leader, this.#ended, settings.clock);
    leader.turn = turn;
    void runner.performBatch(turn, () => batch.perform(turn, runner));
    return true;
  }

  /** Whether a running job's batch has events of the route. */
  involves(leader: Job, route: Route): boolean {
    return this.jobsWith(leader)?.some((job) => job.route === route) ?? false;
  }

  /** The jobs that share a running job's turn, itself included. */
  jobsWith(leader: Job): readonly Job[] | undefined {
    return this.#running.get(leader)?.jobs;
  }

  /** Takes back the route's jobs that wait for a batch. */
  withdraw(route: Route): Job[] {
    return this.#allBins.flatMap((bin) => bin.withdraw(route));
  }

  /** Turns the slots that a shared route could fill into the events to read: one batch at a time. */
  demand(route: Route, slots: number): number {
    const { largestBatch } = this.#wiring.settings;
    const free = slots - Math.floor(route.gathered / largestBatch);
    return free > 0 ? Math.max(free, largestBatch) : 0;
  }

  #sizeFor(job: Job): number {
    const batch = job.listener?.batch;
    const troubled = job.attempts > 0 || job.setback || this.#wiring.crashGuard.suspects(job);
    if (!batch || troubled || job.stage !== "handler") return 1;
    return this.#reducedSizes.get(job) ?? batch.size;
  }

  #binFor(batch: BatchSettings, size: number): Bin {
    const known = this.#bins.get(batch)?.get(size);
    if (known) return known;
    const bin = new Bin({
      size,
      wait: size === batch.size ? batch.wait : 0,
      clock: this.#wiring.settings.clock,
      fits: (job) => job.listener?.batch === batch && this.#sizeFor(job) === size,
      onDue: this.#wiring.proceed,
    });
    this.#bins.set(batch, (this.#bins.get(batch) ?? new Map<number, Bin>()).set(size, bin));
    this.#allBins.push(bin);
    return bin;
  }

  readonly #ended = (leader: Job, outcome: Outcome): void => {
    const { lanes, settler, release, proceed } = this.#wiring;
    const batch = this.#running.get(leader) as Batch;
    this.#running.delete(leader);
    leader.turn = undefined;
    if (outcome !== HANDLED) batch.called?.forEach(markForRerun);
    if (outcome.kind === "failed") this.#split(batch, outcome.error);
    for (const job of batch.misfits) this.#reducedSizes.set(job, 1);
    // A reduced batch does not wait. Otherwise a run of early or expired events would cost `wait` for each.
    for (const job of batch.leftBehind) {
      if (!this.#reducedSizes.has(job)) this.#reducedSizes.set(job, halfOf(this.#sizeFor(job)));
    }
    if (outcome === HANDLED) for (const [job, result] of batch.outcomes) void settler.settle(job, result);
    const isOver = (job: Job): boolean => job.acked || batch.gone.has(job);
    const heads = batch.jobs.filter((job) => !job.lane || job.lane.active === job);
    for (const job of batch.jobs) {
      job.route.batched--;
      if (job.lane && job.lane.active !== job && isOver(job)) lanes.remove(job);
    }
    release(leader);
    for (const job of heads) {
      if (isOver(job) || job.route.closed) lanes.finish(job);
      else this.offer(job);
    }
    for (const route of routesOf(batch.jobs)) route.poke();
    proceed();
  };

  #split({ called, jobs, outcomes }: Batch, cause: unknown): void {
    const { group, reporter } = this.#wiring.settings;
    const suspects = called ?? jobs;
    // Filtered events and duplicates go along, since a key's run ends where the size changes.
    for (const job of [...suspects, ...outcomes.keys()]) this.#reducedSizes.set(job, halfOf(suspects.length));
    const message = `A batch of ${suspects.length} in group "${group}" failed, and is tried again in parts: ${explain(cause)}`;
    reporter.report("warn", new LanebusError("HANDLER_FAILED", message, { cause }));
  }
}

/** Powers of two keep the bins few. */
function halfOf(size: number): number {
  return 2 ** Math.max(0, Math.ceil(Math.log2(size)) - 1);
}

function routesOf(jobs: readonly Job[]): Set<Route> {
  return new Set(jobs.map(({ route }) => route));
}
