import type { LanebusError } from "../errors.ts";
import type { Claim, Connection, FetchLimit } from "../port/transport.ts";
import { type Awaitable, Condition, isThenable, onAbort } from "../support/async.ts";
import { emptyContext } from "../support/async-context.ts";
import { ChurnSet } from "../support/churn.ts";
import { type Cancel, earliest } from "../support/time.ts";
import { ABORT_GRACE, Attempt, type Outcome } from "./execute/attempt.ts";
import { CrashGuard, PROBATION } from "./execute/crash-guard.ts";
import { Decoder } from "./execute/decoder.ts";
import { Runner, type Transactions } from "./execute/runner.ts";
import { type InHand, listInHand } from "./observe/in-hand.ts";
import { watchForSlowHandlers } from "./observe/slow.ts";
import { findStuck, type StuckKeys } from "./observe/stuck.ts";
import { OwnedRoutes } from "./park/owned-routes.ts";
import type { Parking } from "./park/parking.ts";
import { RunLease } from "./park/run-lease.ts";
import { Batching } from "./schedule/batching.ts";
import { Breakers } from "./schedule/breaker.ts";
import type { Job, Jobs } from "./schedule/job.ts";
import { Prefetch, type PrefetchSettings, windowOf } from "./schedule/prefetch.ts";
import { RateLimit } from "./schedule/rate-limit.ts";
import type { ReadAllowance } from "./schedule/read-budget.ts";
import { Route } from "./schedule/route.ts";
import { Scheduler, type Step } from "./schedule/scheduler.ts";
import type { ConsumerSettings } from "./settings.ts";
import { shedEarlyVersion, shedHeldEvents } from "./settle/overflow.ts";
import { AWAIT_BROKER, type Counts, type Decision, OutcomePolicy } from "./settle/policy.ts";
import { attemptLimit } from "./settle/retry.ts";

export interface ConsumerStatus extends Counts {
  /** The partitions that this instance owns. */
  partitions: number[];
  /** Whether it gets no event with a key, since other instances own all the partitions, or the source. */
  idle: boolean;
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
  readonly #breakers: Breakers;
  readonly #crashGuard: CrashGuard;
  readonly #runner: Runner;
  readonly #policy: OutcomePolicy;
  readonly #owned: OwnedRoutes;
  readonly #attempts = new ChurnSet<Attempt>();
  readonly #slotFreed = new Condition();
  #cancelSlowCheck: Cancel | undefined;

  constructor(settings: ConsumerSettings, connection: Connection, allowance: ReadAllowance, inbox?: Transactions) {
    const { clock, group, reporter } = settings;
    const crashGuard = new CrashGuard(connection.starts(group), attemptLimit(settings.retry), clock);
    const breakers = new Breakers(clock, settings.handlerCount, (pattern, news) => {
      reporter.log("warn", `The handler of "${pattern}" in group "${group}" ${news}.`);
      for (const shelf of this.#owned.shelves) shelf.takeHeld();
      scheduler.recheck();
      scheduler.wakeRoutes();
    });
    const batching =
      settings.largestBatch > 0
        ? new Batching(clock, (job) => breakers.of(job)?.isOpen || crashGuard.suspects(job))
        : undefined;
    const rateLimit = settings.rateLimit && new RateLimit(settings.rateLimit, clock);
    const scheduler = new Scheduler({
      ...settings,
      throttles: [breakers, batching, rateLimit].filter((throttle) => throttle !== undefined),
      gather: (first) => batching?.gather(first) ?? [first],
      start: (jobs) => this.#start(jobs),
      onSettled: this.#slotFreed.notify,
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
    this.#breakers = breakers;
    this.#crashGuard = crashGuard;
    this.#runner = new Runner(settings, this.#decoder, inbox, spend);
    this.#policy = new OutcomePolicy(settings, connection, breakers);
    this.#owned = new OwnedRoutes({
      settings,
      connection,
      scheduler,
      prefetch: this.#prefetch,
      jobEnded: this.#slotFreed,
      read: (...reading) => this.#readAll(...reading),
      interrupt: (reason, route) => this.interrupt(reason, ABORT_GRACE, route),
      breakers,
    });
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
      partitions: [...new Set(routes.flatMap(({ claim }) => claim.partition ?? []))].sort((a, b) => a - b),
      idle: this.#settings.ordered && !this.#settings.broadcast && !routes.some(({ claim }) => claim.exclusive),
      running: this.running,
      waiting: routes.reduce(
        (sum, { counts }) => sum + counts.retry + counts.version + counts.crash + counts.breaker,
        this.#owned.shelves.reduce((sum, { size }) => sum + size, 0),
      ),
      breaker: this.#breakers.isAnyHolding ? "open" : "closed",
    };
  }

  stuck(limit: number): StuckKeys {
    const waiting = this.#scheduler.waiting("retry", "version", "crash", "breaker");
    const { stuck, stuckCount } = findStuck(this.#attempts, waiting, limit, this.#connection.now());
    const shelved = this.#owned.shelves.flatMap((shelf) => shelf.stuck);
    const longest = [...stuck, ...shelved].sort((a, b) => Date.parse(a.since) - Date.parse(b.since)).slice(0, limit);
    return { stuck: longest, stuckCount: stuckCount + shelved.length };
  }

  /** When the oldest event that is running or waiting became due. Each key's later ones are younger. */
  oldest(): number | undefined {
    return earliest([
      this.#policy.requeued.oldest(this.#connection.now()),
      ...this.#jobsInHand().map(({ due }) => due),
    ]);
  }

  inHand(): InHand {
    return listInHand(
      this.#jobsInHand(),
      this.#owned.shelves.flatMap(({ keys }) => keys),
    );
  }

  #jobsInHand(): Job[] {
    const running = [...this.#attempts].flatMap(({ jobs }) => jobs);
    return running.concat(this.#scheduler.waiting("retry", "version", "crash", "breaker", "rate-limit", "batch"));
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

  /** Why healthy events may be waiting. */
  problem(): string | undefined {
    return this.#owned.problem();
  }

  /** For a group that has left for good. Resolves when no handler of it is left to account for. */
  close(): Promise<void> {
    return this.#owned.close();
  }

  /** Reads a route until its claim drains, and then waits until it can be handed on. */
  readonly consume = async (claim: Claim): Promise<void> => {
    const scheduler = this.#scheduler;
    const route = new Route(claim, windowOf(claim, this.#prefetch));
    await (this.#owned.consume(route) ?? this.#readAll(new Prefetch(route, this.#prefetch)));
    while (route.counts.running > 0 && !claim.lost.aborted) await this.#slotFreed.wait();
    scheduler.remove(route);
    if (scheduler.routes.size > 0) return;
    this.#cancelSlowCheck?.();
    this.#cancelSlowCheck = undefined;
  };

  async #readAll(prefetch: Prefetch, admit?: (job: Job) => void, onWait?: () => void): Promise<void> {
    const scheduler = this.#scheduler;
    const { route } = prefetch;
    const { draining, lost } = route.claim;
    scheduler.open(route);
    this.#cancelSlowCheck ??= watchForSlowHandlers(this.#attempts, this.#settings);
    onAbort(draining, () => scheduler.close(route));
    onAbort(lost, () => {
      scheduler.close(route);
      this.interrupt(lost.reason as LanebusError, ABORT_GRACE, route);
      this.#slotFreed.notify();
    });
    for (let limit = await prefetch.next(onWait); limit; limit = await prefetch.next(onWait))
      await this.#read(route, limit, admit);
  }

  /** Apart from the loop, which would keep each read's bodies alive until the next. */
  async #read(route: Route, limit: FetchLimit, admit: ((job: Job) => void) | undefined): Promise<void> {
    const deliveries = await route.claim.read(limit);
    if (route.closed) return;
    route.readAt = performance.now();
    for (const delivery of deliveries) {
      const job = this.#decoder.jobOf(route, delivery);
      if (admit) admit(job);
      else this.#scheduler.add(job);
    }
    this.#scheduler.dispatch();
    this.#shedHeld(route);
  }

  #shedHeld(route: Route): void {
    if (!this.#settings.external) shedHeldEvents(route, this.#scheduler, this.#policy, this.#breakers);
  }

  /** Whatever ran before, user code starts with an empty async context. */
  #start(jobs: Jobs): void {
    emptyContext().runInAsyncScope(this.#runStage, this, jobs);
  }

  #runStage(jobs: Jobs): void {
    const job = jobs[0];
    const parking = job.route.parking as Parking | undefined;
    if (job.stage === "dead-letter" && parking?.parks(job)) {
      // Parking waits for a commit, which many keys can share.
      this.#scheduler.freeSlot(job);
      this.#owned.parked();
      void this.#deadLetter(job, parking).then((steps) => this.#scheduler.settle(jobs, steps));
    } else if (job.stage === "dead-letter") this.#follow(jobs, this.#deadLetter(job));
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
    if (typeof found === "object" && "ms" in found && found.ms === PROBATION) this.#policy.suspected(job, found.ms);
    if (!Array.isArray(found)) return [found];
    const decisions = await this.#policy.decide(...found);
    if (job.acked) this.#crashGuard.settled(job);
    return decisions;
  }

  async #deadLetter(job: Job, parking?: Parking): Promise<Step[]> {
    const { route } = job;
    // Only the route's owner can park the key, so the last try is left to it.
    if (!route.claim.held() || route.claim instanceof RunLease) return ["done"];
    const decision = await this.#policy.deadLetter(job, parking);
    if (decision === "done" && job.failure?.reason === "crashed") await this.#crashGuard.forget(job);
    return [decision];
  }

  #follow(jobs: Jobs, decisions: Awaitable<Decision[]>): void {
    if (isThenable(decisions)) void decisions.then((decided) => this.#follow(jobs, decided));
    else if (decisions[0] === "next-stage") this.#start(jobs);
    else {
      this.#scheduler.end(jobs, decisions as Step[]);
      const job = jobs[0];
      shedEarlyVersion(job.route, this.#scheduler, this.#policy, this.#settings.broadcast);
      this.#shedHeld(job.route);
      if (job.wait) (job.route.parking as Parking | undefined)?.readPast(job);
    }
  }
}
