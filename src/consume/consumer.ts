import { LanebusError } from "../errors.ts";
import { type Awaitable, Bell, isThenable, onAbort } from "../support/async.ts";
import { emptyContext, inEmptyContext } from "../support/async-context.ts";
import { type Cancel, sleep } from "../support/time.ts";
import type { Claim, Connection, Room } from "../transport/port.ts";
import { BREAKER_NEWS, Breaker, type BreakerChange } from "./breaker.ts";
import { CrashGuard } from "./crash-guard.ts";
import { demandForOwned, demandForShared } from "./demand.ts";
import type { Batches, RateLimit } from "./flow/index.ts";
import { Intake } from "./intake.ts";
import type { Job } from "./job.ts";
import { Lanes } from "./lanes.ts";
import { Mover } from "./mover.ts";
import { sendOverflowAway, takeOverflow } from "./overflow.ts";
import { Pool } from "./pool.ts";
import { attemptLimit } from "./retry.ts";
import { Route, windowOf } from "./route.ts";
import { Runner } from "./runner.ts";
import type { ConsumerSettings } from "./settings.ts";
import { BROKER_RETRY_DELAY, type Counts, Settler, type Step } from "./settler.ts";
import { watchForSlowHandlers } from "./slow-watch.ts";
import { findStuck, type StuckKeys } from "./stuck.ts";
import { ABORT_GRACE, type Outcome, Turn } from "./turn.ts";

export interface ConsumerStatus extends Counts {
  /** The partitions that this instance owns. */
  partitions: number[];
  running: number;
  /** Events waiting in this instance for a retry, a missing version or the breaker. */
  waiting: number;
  breaker: "closed" | "open";
}

/** One group's work in this instance: it reads claims into lanes, and walks each job through its stages. */
export class Consumer {
  readonly #settings: ConsumerSettings;
  readonly #connection: Connection;
  readonly #routes = new Set<Route>();
  readonly #released = new Bell();
  readonly #intake: Intake;
  readonly #pool: Pool;
  readonly #breaker: Breaker;
  readonly #lanes: Lanes;
  readonly #runner: Runner;
  readonly #mover: Mover;
  readonly #settler: Settler;
  readonly #crashGuard: CrashGuard;
  readonly #limit: RateLimit | undefined;
  readonly #batches: Batches | undefined;
  #cancelSlowCheck: Cancel | undefined;

  constructor(settings: ConsumerSettings, connection: Connection) {
    this.#settings = settings;
    this.#connection = connection;
    this.#intake = new Intake(settings, connection);
    const { clock, flow, rateLimit } = settings;
    this.#limit = flow && rateLimit && new flow.RateLimit(rateLimit, clock, this.#reconsider);
    this.#pool = new Pool(settings.concurrency, this.#start, this.#pokeRoutes, this.#limit);
    this.#breaker = new Breaker(this.#pool, (change) => this.#breakerChanged(change), clock);
    this.#lanes = new Lanes((job) => (this.#batches ?? this.#breaker).offer(job), this.#proceed, clock);
    this.#runner = new Runner(settings, this.#intake, this.#limit);
    this.#mover = new Mover(settings, connection);
    this.#settler = new Settler(settings, connection, this.#mover, this.#breaker);
    this.#crashGuard = new CrashGuard(connection.starts(settings.group), attemptLimit(settings.retry), clock);
    if (!flow || settings.largestBatch === 0) return;
    const parts = { lanes: this.#lanes, breaker: this.#breaker, runner: this.#runner, settler: this.#settler };
    this.#batches = new flow.Batches({
      ...parts,
      settings,
      crashGuard: this.#crashGuard,
      release: this.#release,
      proceed: this.#proceed,
    });
  }

  get running(): number {
    return this.#pool.running.size;
  }

  set paused(paused: boolean) {
    this.#pool.paused = paused;
    this.#released.ring();
  }

  status(): ConsumerStatus {
    const routes = [...this.#routes];
    return {
      ...this.#settler.counts,
      partitions: routes.flatMap(({ claim }) => claim.partition ?? []).sort((a, b) => a - b),
      running: this.running,
      waiting: routes.reduce((sum, route) => sum + route.waiting.size, this.#breaker.parked),
      breaker: this.#breaker.isOpen ? "open" : "closed",
    };
  }

  stuck(limit: number): StuckKeys {
    const waiting = [...this.#routes].flatMap((route) => [...route.waiting]);
    const jobs = [...this.#pool.running, ...waiting, ...this.#breaker.failing];
    return findStuck(jobs, this.#batches, limit, this.#connection.now());
  }

  /** Resolves when a pause has taken full effect, or is over. */
  async idle(): Promise<void> {
    while (this.running > 0 && this.#pool.paused) await this.#released.wait();
  }

  /** Aborts the running handlers, and gives them `grace` to end. */
  interrupt(reason: LanebusError, grace: number, only?: Route): void {
    for (const job of [...this.#pool.running]) {
      if (!only || job.route === only || this.#batches?.involves(job, only)) job.turn?.interrupt(reason, grace);
    }
  }

  readonly consume = async (claim: Claim): Promise<void> => {
    const { concurrency, largestBatch, readAllowance } = this.#settings;
    const { partitions } = this.#connection;
    const share = Math.ceil((concurrency * (largestBatch || 1)) / (claim.partition === undefined ? 1 : partitions));
    const route = new Route(claim, windowOf(claim, partitions, concurrency), share, readAllowance, this.#demand);
    this.#routes.add(route);
    this.#cancelSlowCheck ??= watchForSlowHandlers(this.#pool.running, this.#settings);
    onAbort(claim.draining, () => this.#close(route));
    onAbort(claim.lost, () => {
      this.#close(route);
      this.interrupt(claim.lost.reason as LanebusError, ABORT_GRACE, route);
    });
    for (let room = await route.nextRoom(); room; room = await route.nextRoom()) await this.#read(route, room);
    await route.quiet();
    this.#routes.delete(route);
    if (this.#routes.size > 0) return;
    this.#limit?.rest();
    this.#cancelSlowCheck?.();
    this.#cancelSlowCheck = undefined;
  };

  /** Apart from the loop, which would keep each read's bodies alive until the next. */
  async #read(route: Route, room: Room): Promise<void> {
    const deliveries = await route.claim.read(room);
    if (route.closed) return;
    for (const delivery of deliveries) this.#enqueue(this.#intake.admit(route, delivery));
    this.#proceed();
  }

  readonly #demand = (route: Route): number => {
    if (route.claim.exclusive) return demandForOwned(route, this.#pool, this.#routes.size);
    const { concurrency, external, largestBatch } = this.#settings;
    const room = external && !external.key ? concurrency * (largestBatch || 1) - route.jobs : undefined;
    let slots = room ?? demandForShared(route, this.#pool, concurrency);
    if (this.#limit) slots = Math.min(slots, this.#limit.demand(route, this.#pool.waiting));
    return this.#batches ? Math.min(this.#batches.demand(route, slots), room ?? Infinity) : slots;
  };

  readonly #pokeRoutes = (): void => {
    for (const route of this.#routes) route.poke();
  };

  /** Starts whatever can start. */
  readonly #proceed = (): void => {
    this.#batches?.electLeaders();
    this.#pool.fill();
  };

  readonly #reconsider = (): void => {
    this.#proceed();
    this.#pokeRoutes();
  };

  #enqueue(job: Job): void {
    this.#lanes.add(job, this.#settings.ordered ? job.event.key : undefined);
  }

  #close(route: Route): void {
    if (!route.closed) {
      route.closed = true;
      this.#lanes.evict(route);
      const unstarted = [...this.#pool.withdraw((job) => job.route === route), ...this.#breaker.withdraw(route)];
      for (const job of [...unstarted, ...(this.#batches?.withdraw(route) ?? [])]) this.#lanes.finish(job);
      this.#reconsider();
    }
    route.poke();
  }

  readonly #start = (job: Job): void => {
    if (!inEmptyContext(() => this.#batches?.start(job))) this.#run(job);
  };

  readonly #release = (job: Job): void => {
    this.#pool.release(job);
    if (this.#limit?.refund(job)) this.#pokeRoutes();
    this.#released.ring();
  };

  #run(job: Job): void {
    emptyContext().runInAsyncScope(this.#runStage, this, job);
  }

  #runStage(job: Job): void {
    if (!job.route.claim.held()) this.#take(job, "finish");
    else if (job.stage === "dead-letter") this.#follow(job, this.#bury(job));
    else if (job.stage === "handler" && job.route.claim.keeps?.(job.delivery) === false) this.#take(job, "finish");
    else if (this.#crashGuard.suspects(job)) this.#follow(job, this.#runSuspect(job));
    else this.#startTurn(job, this.#turnEnded);
  }

  #startTurn(job: Job, onEnd: (job: Job, outcome: Outcome) => void): void {
    job.turn = new Turn(job, onEnd, this.#settings.clock);
    void this.#runner.perform(job.turn);
  }

  readonly #turnEnded = (job: Job, outcome: Outcome): void => {
    job.turn = undefined;
    this.#follow(job, this.#settler.settle(job, outcome));
  };

  async #runSuspect(job: Job): Promise<Step> {
    const turn = (): Promise<Outcome> => new Promise((end) => this.#startTurn(job, (_, outcome) => end(outcome)));
    const found = await this.#crashGuard.watch(job, turn).catch(() => ({ rest: BROKER_RETRY_DELAY }));
    job.turn = undefined;
    if ("rest" in found) return found;
    if ("kind" in found) {
      const step = await this.#settler.settle(job, found);
      // Where instances compete, a claim goes on getting the events of new crashes.
      if (job.acked && job.route.claim.exclusive) this.#crashGuard.settled(job);
      return step;
    }
    job.attempts += found.crashes;
    const message = `The process died, or blocked until it lost its lease, ${found.crashes} times with this event in hand. Fix the ${job.stage}, then replay it.`;
    job.giveUp("dead-letter", "crashed", new LanebusError("CRASHED", message));
    return "continue";
  }

  async #bury(job: Job): Promise<Step> {
    const step = await this.#settler.bury(job);
    if (job.acked && job.failure?.reason === "crashed") await this.#crashGuard.forget(job);
    return step;
  }

  #follow(job: Job, step: Awaitable<Step>): void {
    if (isThenable(step)) void step.then((settled) => this.#take(job, settled));
    else this.#take(job, step);
  }

  #take(job: Job, step: Step): void {
    const { route, lane } = job;
    if (step === "continue") {
      this.#run(job);
      return;
    }
    this.#release(job);
    if (step === "finish" || route.closed) this.#lanes.finish(job);
    else if ("rest" in step) this.#lanes.rest(job, step.rest);
    else if (lane) {
      this.#lanes.hold(job, lane, step.hold);
      void this.#shedEarlyVersions(route);
    }
    route.poke();
    this.#proceed();
  }

  async #shedEarlyVersions(route: Route): Promise<void> {
    const job = takeOverflow(route, this.#lanes);
    if (!job) return;
    route.running++;
    const gone = await sendOverflowAway(job, this.#mover, this.#settings.broadcast);
    if (!gone && job.stage === "handler") await sleep(BROKER_RETRY_DELAY, route.claim.draining);
    route.running--;
    route.remove(job);
    if (!gone && !route.closed) this.#enqueue(job);
    route.poke();
    this.#proceed();
  }

  #breakerChanged(change: BreakerChange): void {
    const { group, reporter } = this.#settings;
    reporter.log("warn", `Group "${group}" ${BREAKER_NEWS[change]}.`);
    this.#pokeRoutes();
  }
}
