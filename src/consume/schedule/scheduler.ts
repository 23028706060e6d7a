import { ChurnMap } from "../../support/churn.ts";
import type { Clock } from "../../support/clock.ts";
import type { Cancel } from "../../support/time.ts";
import type { Job, Jobs, WaitList } from "./job.ts";
import { Lane } from "./lane.ts";
import { Pool } from "./pool.ts";
import type { Route } from "./route.ts";
import type { JobState, TimedReason, WaitReason } from "./states.ts";
import type { Throttle } from "./throttle.ts";

/** What becomes of a job that gives up its slot. With "again" it goes back to its place, and spends no time there. */
export type Step = "done" | "again" | { readonly wait: TimedReason; readonly ms: number };

interface SchedulerSettings {
  readonly concurrency: number;
  readonly ordered: boolean;
  readonly clock: Clock;
  readonly throttles: readonly Throttle[];
  /** The jobs that share the slot of one that is about to start, itself first. */
  gather(first: Job): Jobs;
  /** Must lead to one call of `end`. */
  start(jobs: Jobs): void;
  /** Called when jobs have stopped running. */
  onSettled(): void;
}

/** Decides when each job runs. It alone changes a job's state, always in `#move`, and a route's counts. */
export class Scheduler {
  readonly routes: Set<Route> = new Set();
  readonly pool: Pool;
  readonly #settings: SchedulerSettings;
  readonly #lanes = new ChurnMap<string, Lane<Job>>();
  readonly #timed: Record<TimedReason, WaitList> = {
    retry: { reason: "retry", jobs: new Set() },
    version: { reason: "version", jobs: new Set() },
    crash: { reason: "crash", jobs: new Set() },
  };
  /** Those, and the throttles' own. */
  readonly #lists = new Set<WaitList>();
  #isDispatching = false;
  #isThrottleEased = false;
  #askThrottlesAt = Infinity;
  #cancelAsking: Cancel | undefined;

  constructor(settings: SchedulerSettings) {
    this.#settings = settings;
    this.pool = new Pool(settings.concurrency, this.dispatch);
  }

  waiting(...reasons: WaitReason[]): Job[] {
    return [...this.#lists].flatMap(({ reason, jobs }) => (reasons.includes(reason) ? [...jobs] : []));
  }

  open(route: Route): void {
    this.routes.add(route);
    // A throttle may hold the route's first read back, and there is no timer while there is no route.
    this.dispatch();
  }

  /** Nothing starts until `dispatch`. */
  add(job: Job): void {
    job.state = "queued";
    hold(job, 1);
    this.#enqueue(job);
  }

  /** Takes jobs that are neither ready nor running out of a lane, unsettled. They may be added again. */
  withdraw(lane: Lane<Job>, jobs: readonly Job[]): void {
    lane.removeAll(jobs);
    if (lane.size === 0) this.#lanes.delete(lane.key);
    for (const job of jobs) {
      this.#move(job, "done");
      job.lane = undefined;
    }
    for (const route of new Set(jobs.map(({ route }) => route))) route.changed();
  }

  /** From now on another claim answers for the job, which goes on as it is. */
  transfer(job: Job, route: Route): void {
    const from = job.route;
    count(job, -1);
    hold(job, -1);
    job.route = route;
    hold(job, 1);
    count(job, 1);
    from.changed();
  }

  laneOf(key: string): Lane<Job> | undefined {
    return this.#lanes.get(key);
  }

  get lanes(): Lane<Job>[] {
    return [...this.#lanes.values()];
  }

  /** Frees the jobs' slot, and takes each one's step. */
  end(jobs: Jobs, steps: readonly Step[]): void {
    this.#release(jobs[0]);
    this.settle(jobs, steps);
  }

  /** The job goes on running, and keeps its key's turn, until `settle`. */
  freeSlot(job: Job): void {
    this.#release(job);
    this.dispatch();
  }

  settle(jobs: Jobs, steps: readonly Step[]): void {
    // All are moved before any lane goes on, since a batch may have several jobs of one lane.
    for (let index = 0; index < jobs.length; index++) this.#take(jobs[index] as Job, steps[index] as Step);
    for (const job of jobs) {
      if (job.lane) this.#advance(job.lane, job.state === "done");
      else if (job.state === "queued") this.#enqueue(job);
      job.route.changed();
    }
    this.dispatch();
    this.#settings.onSettled();
  }

  /** Takes a waiting job out of its lane, for work that needs no slot. Unless `settle` ends it, it rejoins at the back. */
  detach(job: Job): void {
    const { lane } = job;
    lane?.remove(job);
    job.lane = undefined;
    this.#move(job, "running");
    if (lane) this.#advance(lane);
  }

  /** Sends the jobs that have passed a throttle by all of them again, since one has just become stricter. */
  recheck(): void {
    for (const job of [...this.pool.ready.takeAll(), ...this.waiting("rate-limit", "batch")]) {
      this.#move(job, "queued");
      this.#offer(job);
    }
  }

  /** Leaves the route's jobs to the broker, but for the running ones. */
  close(route: Route): void {
    if (!route.closed) {
      route.closed = true;
      const ready = this.pool.ready.takeAll();
      const { lanes } = this;
      const held = [ready, ...[...this.#lists].map(({ jobs }) => [...jobs]), ...lanes.map(({ jobs }) => jobs)].flat();
      for (const job of held) if (job.route === route && job.state !== "running") this.#take(job, "done");
      for (const job of ready) if (job.state === "ready") this.pool.ready.add(job);
      for (const lane of lanes) this.#advance(lane);
      this.dispatch();
    }
    this.wakeRoutes();
  }

  /** For a closed route whose running jobs have ended. With no route left, no timer keeps the process alive. */
  remove(route: Route): void {
    this.routes.delete(route);
    if (this.routes.size > 0) return;
    this.#cancelAsking?.();
    this.#askThrottlesAt = Infinity;
  }

  /** Starts whatever can start. */
  readonly dispatch = (): void => {
    if (this.#isDispatching) return;
    this.#isDispatching = true;
    let askIn = this.#askThrottles();
    for (let job = this.pool.take(); job; job = this.pool.take()) {
      this.#start(job);
      askIn = this.#askThrottles();
    }
    this.#isDispatching = false;
    if (askIn !== Infinity) this.#askThrottlesIn(askIn);
    if (this.pool.hasRunLow() || this.#isThrottleEased) this.wakeRoutes();
    this.#isThrottleEased = false;
  };

  /** Has each route look whether it should read. */
  wakeRoutes(): void {
    for (const route of this.routes) route.changed();
  }

  #start(first: Job): void {
    const jobs = this.#settings.gather(first);
    for (const job of jobs) this.#move(job, "running");
    first.readFrom.slots++;
    first.startedAt = this.pool.takenAt;
    if (jobs.length > 1) this.wakeRoutes();
    this.#settings.start(jobs);
  }

  #release(job: Job): void {
    job.readFrom.slots--;
    this.pool.release(job);
  }

  #take(job: Job, step: Step): void {
    if (job.state === "done") return;
    if (step === "done" || job.route.closed) {
      this.#move(job, "done");
      job.lane?.remove(job);
    } else if (step === "again") this.#move(job, "queued");
    else {
      this.#move(job, "waiting", this.#timed[step.wait], step.ms);
      if (step.wait === "version") job.lane?.setAside(job);
    }
  }

  #enqueue(job: Job): void {
    const key = this.#settings.ordered ? job.event.key : undefined;
    // A late replay has no place in its key's order, so it parks nothing either.
    if (key === undefined || job.failure?.reason === "late-replay") {
      this.#offer(job);
      return;
    }
    job.lane = this.#lanes.get(key);
    if (!job.lane) {
      job.lane = new Lane(key);
      this.#lanes.set(key, job.lane);
    }
    job.lane.jobs.push(job);
    this.#advance(job.lane);
  }

  /** Offers the lane's first job, if none of the lane's is on its way to a slot. */
  #advance(lane: Lane<Job>, isAfterSettling = false): void {
    let first = lane.jobs[0];
    if (first && first.state !== "queued" && first.wait?.cancelTimer === undefined) return;
    // What has just been settled may be the version that an early one waits for.
    // And a job that waits for a retry may have failed only because it came early.
    const ahead = (isAfterSettling && lane.lowestEarly) || (first?.wait && lane.lowerThanFirst);
    if (ahead && (!ahead.wait || ahead.wait.list.reason === "version")) {
      lane.moveToFront(ahead);
      this.#move(ahead, "queued");
      first = ahead;
    }
    if (first?.state === "queued") this.#offer(first);
    else if (lane.size === 0) this.#lanes.delete(lane.key);
  }

  #offer(job: Job, fromThrottle = 0): void {
    const { throttles } = this.#settings;
    for (let index = fromThrottle; index < throttles.length && job.stage === "handler"; index++) {
      const list = (throttles[index] as Throttle).admit(job);
      if (!list) continue;
      this.#move(job, "waiting", list);
      return;
    }
    this.#move(job, "ready");
    this.pool.ready.add(job);
  }

  /** A retry keeps its place. An early version goes behind all that were read, since any may be the missing one. */
  #timeIsUp(job: Job): void {
    const { lane } = job;
    const keepsItsPlace = lane && job.wait?.list.reason !== "version";
    this.#move(job, "queued");
    if (keepsItsPlace) this.#advance(lane);
    else {
      lane?.remove(job);
      this.#enqueue(job);
    }
    this.dispatch();
  }

  /** Lets go what the throttles release, and gives the time until they should be asked again. */
  #askThrottles(): number {
    const { throttles } = this.#settings;
    let askIn = Infinity;
    for (let index = 0; index < throttles.length; index++) {
      const throttle = throttles[index] as Throttle;
      let next = throttle.release();
      for (; typeof next !== "number"; next = throttle.release()) this.#offer(next, index + 1);
      askIn = Math.min(askIn, next);
    }
    return askIn;
  }

  /** The timer is only ever brought forward, since a route may be waiting for it too. */
  #askThrottlesIn(ms: number): void {
    const { clock } = this.#settings;
    const at = clock.elapsed() + ms;
    if (at >= this.#askThrottlesAt || this.routes.size === 0) return;
    this.#cancelAsking?.();
    this.#askThrottlesAt = at;
    this.#cancelAsking = clock.after(ms, () => {
      this.#askThrottlesAt = Infinity;
      this.dispatch();
      this.wakeRoutes();
    });
  }

  #move(job: Job, state: JobState, list?: WaitList, ms?: number): void {
    const { route, wait, state: from } = job;
    const { clock, throttles } = this.#settings;
    count(job, -1);
    job.state = state;
    job.wait = undefined;
    if (wait) {
      wait.list.jobs.delete(job);
      wait.cancelTimer?.();
    } else if (from !== "queued" && state !== "running") {
      for (const throttle of throttles) if (throttle.left?.(job)) this.#isThrottleEased = true;
    }
    if (list) {
      const cancelTimer = ms === undefined ? undefined : clock.after(ms, () => this.#timeIsUp(job));
      const since = clock.elapsed();
      job.wait = { list, since, until: since + (ms ?? Infinity), cancelTimer };
      this.#lists.add(list);
      list.jobs.add(job);
    } else if (state === "done") {
      route.counts.done++;
      hold(job, -1);
    }
    count(job, 1);
  }
}

function hold({ route, size, failedBefore }: Job, change: 1 | -1): void {
  route.jobs += change;
  route.bytes += change * size;
  if (failedBefore) route.failedBefore += change;
}

/** The states are spelt out, since every event passes here and a computed property name is slow. */
function count({ route, state, wait, size }: Job, change: 1 | -1): void {
  if (state === "ready") route.counts.ready += change;
  else if (state === "running") route.counts.running += change;
  else if (wait) route.counts[wait.list.reason] += change;
  if (wait?.list.reason === "version") route.earlyBytes += change * size;
}
