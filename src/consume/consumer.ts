import type { LanebusError } from "../errors.ts";
import type { Claim, Connection, FetchLimit } from "../port/transport.ts";
import { type Awaitable, Condition, isThenable, onAbort } from "../support/async.ts";
import { emptyContext } from "../support/async-context.ts";
import { ChurnSet } from "../support/churn.ts";
import type { Cancel } from "../support/time.ts";
import { ABORT_GRACE, Attempt, type Outcome } from "./execute/attempt.ts";
import { CrashGuard } from "./execute/crash-guard.ts";
import { Decoder } from "./execute/decoder.ts";
import { Runner, type Transactions } from "./execute/runner.ts";
import { watchForSlowHandlers } from "./observe/slow.ts";
import { findStuck, type StuckKeys } from "./observe/stuck.ts";
import { Batching } from "./schedule/batching.ts";
import { Breaker } from "./schedule/breaker.ts";
import type { Job, Jobs } from "./schedule/job.ts";
import { Prefetch, type PrefetchSettings } from "./schedule/prefetch.ts";
import { RateLimit } from "./schedule/rate-limit.ts";
import type { ReadAllowance } from "./schedule/read-budget.ts";
import type { Route } from "./schedule/route.ts";
import { Scheduler, type Step } from "./schedule/scheduler.ts";
import type { ConsumerSettings } from "./settings.ts";
import { shedEarlyVersion } from "./settle/overflow.ts";
import { AWAIT_BROKER, type Counts, type Decision, OutcomePolicy } from "./settle/policy.ts";
import { attemptLimit } from "./settle/retry.ts";

export interface ConsumerStatus extends Counts {
  /** The partitions that this instance owns. */
  partitions: number[];
  running: number;
  /** Events waiting in this instance for a retry, a missing version or the breaker. */
  waiting: number;
  breaker: "closed" | "open";
}

/** One group's work in this instance. It reads jobs into the scheduler, and takes each that gets a slot to its end. */
export class Consumer {
  readonly #settings: ConsumerSettings;
  readonly #connection: Connection;
  readonly #decoder: Decoder;
  readonly #scheduler: Scheduler;
  readonly #prefetch: PrefetchSettings;
  readonly #breaker: Breaker;
  readonly #crashGuard: CrashGuard;
  readonly #runner: Runner;
  readonly #policy: OutcomePolicy;
  readonly #attempts = new ChurnSet<Attempt>();
  readonly #slotFreed = new Condition();
  #cancelSlowCheck: Cancel | undefined;

  constructor(settings: ConsumerSettings, connection: Connection, allowance: ReadAllowance, inbox?: Transactions) {
    const { clock, group, reporter } = settings;
    const crashGuard = new CrashGuard(connection.starts(group), attemptLimit(settings.retry), clock);
    const breaker = new Breaker(clock, (news) => {
      reporter.log("warn", `Group "${group}" ${news}.`);
      if (breaker.isOpen) scheduler.recheck();
      scheduler.wakeRoutes();
    });
    const batching =
      settings.largestBatch > 0 ? new Batching(clock, (job) => breaker.isOpen || crashGuard.suspects(job)) : undefined;
    const rateLimit = settings.rateLimit && new RateLimit(settings.rateLimit, clock);
    const scheduler = new Scheduler({
      ...settings,
      throttles: [breaker, batching, rateLimit].filter((throttle) => throttle !== undefined),
      gather: (first) => batching?.gather(first) ?? [first],
      start: (jobs) => this.#start(jobs),
    });
    const spend =
      rateLimit &&
      ((job: Job): void => {
        rateLimit.spend(job);
        scheduler.dispatch();
      });
    this.#settings = settings;
    this.#connection = connection;
    this.#decoder = new Decoder(settings, connection);
    this.#scheduler = scheduler;
    this.#prefetch = { ...settings, partitions: connection.partitions, scheduler, rateLimit, allowance };
    this.#breaker = breaker;
    this.#crashGuard = crashGuard;
    this.#runner = new Runner(settings, this.#decoder, inbox, spend);
    this.#policy = new OutcomePolicy(settings, connection, breaker);
  }

  get running(): number {
    return this.#scheduler.pool.running;
  }

  set paused(paused: boolean) {
    this.#scheduler.pool.paused = paused;
    this.#scheduler.dispatch();
    this.#slotFreed.notify();
  }

  status(): ConsumerStatus {
    const routes = [...this.#scheduler.routes];
    return {
      ...this.#policy.counts,
      partitions: routes.flatMap(({ claim }) => claim.partition ?? []).sort((a, b) => a - b),
      running: this.running,
      waiting: routes.reduce(
        (sum, { counts }) => sum + counts.retry + counts.version + counts.crash + counts.breaker,
        0,
      ),
      breaker: this.#breaker.isOpen ? "open" : "closed",
    };
  }

  stuck(limit: number): StuckKeys {
    const waiting = this.#scheduler.waiting("retry", "version", "crash", "breaker");
    return findStuck(this.#attempts, waiting, limit, this.#connection.now());
  }

  /** Resolves when a pause has taken full effect, or is over. */
  async idle(): Promise<void> {
    while (this.running > 0 && this.#scheduler.pool.paused) await this.#slotFreed.wait();
  }

  /** Aborts the running handlers, and gives them `grace` to end. */
  interrupt(reason: LanebusError, grace: number, only?: Route): void {
    for (const attempt of [...this.#attempts]) {
      if (!only || attempt.jobs.some(({ route }) => route === only)) attempt.interrupt(reason, grace);
    }
  }

  /** Reads a route until its claim drains, and then waits for its running jobs. */
  readonly consume = async (claim: Claim): Promise<void> => {
    const scheduler = this.#scheduler;
    const prefetch = new Prefetch(claim, this.#prefetch);
    const { route } = prefetch;
    scheduler.open(route);
    this.#cancelSlowCheck ??= watchForSlowHandlers(this.#attempts, this.#settings);
    onAbort(claim.draining, () => scheduler.close(route));
    onAbort(claim.lost, () => {
      scheduler.close(route);
      this.interrupt(claim.lost.reason as LanebusError, ABORT_GRACE, route);
    });
    for (let limit = await prefetch.next(); limit; limit = await prefetch.next()) await this.#read(route, limit);
    const isQuiet = (): boolean => route.counts.running === 0 || claim.lost.aborted;
    if (!isQuiet()) await route.until(isQuiet);
    scheduler.remove(route);
    if (scheduler.routes.size > 0) return;
    this.#cancelSlowCheck?.();
    this.#cancelSlowCheck = undefined;
  };

  /** Apart from the loop, which would keep each read's bodies alive until the next. */
  async #read(route: Route, limit: FetchLimit): Promise<void> {
    const deliveries = await route.claim.read(limit);
    if (route.closed) return;
    route.readAt = performance.now();
    for (const delivery of deliveries) this.#scheduler.add(this.#decoder.jobOf(route, delivery));
    this.#scheduler.dispatch();
  }

  /** Whatever ran before, user code starts with an empty async context. */
  #start(jobs: Jobs): void {
    emptyContext().runInAsyncScope(this.#runStage, this, jobs);
  }

  #runStage(jobs: Jobs): void {
    const job = jobs[0];
    if (job.stage === "dead-letter") this.#follow(jobs, this.#deadLetter(job));
    else if (this.#crashGuard.suspects(job)) this.#follow(jobs, this.#runSuspect(jobs));
    else this.#attempt(jobs, this.#attemptEnded);
  }

  #attempt(jobs: Jobs, onEnd: (attempt: Attempt, outcome: Outcome) => void): void {
    const attempt = new Attempt(jobs, onEnd, this.#settings.clock);
    this.#attempts.add(attempt);
    this.#runner.run(attempt);
  }

  readonly #attemptEnded = (attempt: Attempt, outcome: Outcome): void => {
    this.#attempts.delete(attempt);
    this.#follow(attempt.jobs, this.#policy.decide(attempt, outcome));
  };

  async #runSuspect(jobs: Jobs): Promise<Decision[]> {
    const job = jobs[0];
    const run = (): Promise<[Attempt, Outcome]> =>
      new Promise((resolve) =>
        this.#attempt(jobs, (attempt, outcome) => {
          this.#attempts.delete(attempt);
          resolve([attempt, outcome]);
        }),
      );
    const found = await this.#crashGuard.watch(job, run).catch(() => AWAIT_BROKER);
    if (!Array.isArray(found)) return [found];
    const decisions = await this.#policy.decide(...found);
    if (job.acked) this.#crashGuard.settled(job);
    return decisions;
  }

  async #deadLetter(job: Job): Promise<Decision[]> {
    if (!job.route.claim.held()) return ["done"];
    const decision = await this.#policy.deadLetter(job);
    if (job.acked && job.failure?.reason === "crashed") await this.#crashGuard.forget(job);
    return [decision];
  }

  #follow(jobs: Jobs, decisions: Awaitable<Decision[]>): void {
    if (isThenable(decisions)) void decisions.then((decided) => this.#follow(jobs, decided));
    else if (decisions[0] === "next-stage") this.#start(jobs);
    else {
      this.#scheduler.end(jobs, decisions as Step[]);
      shedEarlyVersion(jobs[0].route, this.#scheduler, this.#policy, this.#settings.broadcast);
      this.#slotFreed.notify();
    }
  }
}
